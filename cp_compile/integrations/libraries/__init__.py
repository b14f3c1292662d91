"""Other libraries' kernels, which would hide the sequence from us. Dynamo traces a stand-in in the place of each.

Nothing here imports a library. Its modules are searched once the program has loaded them, and Dynamo meets one.
"""

import re
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from cp_compile.comm.state import process_state
from cp_compile.compat.substitution import whenever_traced
from cp_compile.integrations.libraries import flash, liger, recurrences
from cp_compile.integrations.libraries.substitution import Function, substitute, substitutions

#: For the modules whose names match, what finds their kernels, each with its stand-in.
_FINDERS: dict[str, Callable[[ModuleType], Iterable[tuple[Any, Function]]]] = {
    r"(flash_attn(_3)?\.)?flash_attn_interface|flash_attn\.cute\.interface": flash.of_flash_attn,
    r"transformers\.modeling_flash_attention_utils": flash.of_transformers,
    r"transformers\.models\.\w+\.modeling_\w+": recurrences.of_transformers,
    r"(fla\.ops|mamba_ssm\.ops|causal_conv1d)\..*": recurrences.of_kernels,
    r"liger_kernel\..*": liger.of_liger,
}
_LIBRARIES = (
    *("transformers", "flash_attn", "flash_attn_3", "flash_attn_interface"),
    *("fla", "mamba_ssm", "causal_conv1d", "liger_kernel"),
)


class _Searched(set[str]):
    """The names of the modules that have been searched."""

    #: How many modules were loaded at the time.
    loaded = 0


def _search_new_modules() -> None:
    searched = process_state.part(_Searched)
    if searched.loaded == len(sys.modules):
        return
    searched.loaded = len(sys.modules)
    for name in sorted(
        name for name in sys.modules.keys() - searched if name.startswith(_LIBRARIES) and sys.modules[name]
    ):
        searched.add(name)
        for find in (find for pattern, find in _FINDERS.items() if re.fullmatch(pattern, name)):
            for kernel, stand_in in list(find(sys.modules[name])):
                if kernel not in substitutions.numbers:  # a user's own rule comes first
                    substitute(kernel, stand_in)


for _library in _LIBRARIES:
    whenever_traced(_library, _search_new_modules)
