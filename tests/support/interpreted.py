"""What Triton's interpreter lacks to run the kernels of Liger and of flash-linear-attention on a CPU."""

import contextlib
import sys
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import Autotuner, interpreter


class _LoopIndex(int):
    def to(self, dtype):
        return self


def _argument(x, convert=interpreter._implicit_cvt):
    """It would leave a float a Python number."""
    if not isinstance(x, float):
        return convert(x)
    return tl.tensor(interpreter.TensorHandle(np.array([x], np.float32), tl.float32), tl.float32)


def _masked_load(builder, pointers, mask, *args, load=interpreter.InterpreterBuilder.create_masked_load):
    """A scalar comparison is broadcast as an integer, which it then refuses as a mask."""
    return load(builder, pointers, interpreter.TensorHandle(mask.data.astype(bool), tl.int1), *args)


_LIBDEVICE = {"rsqrt": lambda x: 1 / tl.sqrt(x), "tanh": lambda x: 2 / (1 + tl.exp(-2 * x)) - 1}


@contextlib.contextmanager
def kernels_of(package):
    """The package must have been imported. Its kernels are not tuned, since timing them needs a GPU."""
    with contextlib.ExitStack() as stack:
        for module in [x for name, x in sys.modules.items() if name.startswith(f"{package}.ops.")]:
            names = {name: function for name, function in _LIBDEVICE.items() if hasattr(module, name)}
            names |= {"range": lambda *args: map(_LoopIndex, range(*args))} if hasattr(module, "triton") else {}
            for name, function in names.items():
                stack.enter_context(mock.patch.object(module, name, function, create=True))
        stack.enter_context(mock.patch.object(interpreter, "_implicit_cvt", _argument))
        stack.enter_context(mock.patch.object(interpreter.InterpreterBuilder, "create_masked_load", _masked_load))
        stack.enter_context(mock.patch.object(Autotuner, "_bench", lambda *_, **__: [1.0] * 3))
        stack.enter_context(mock.patch.object(Autotuner, "check_disk_cache", lambda self, key, configs, bench: bench()))
        yield
