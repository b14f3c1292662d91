"""Hands a graph to AOTAutograd and Inductor, with our passes on the joint graph between them."""

import contextlib
import functools
import hashlib
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.fx import Graph, GraphModule

from cp_compile import errors
from cp_compile.compat.aot import (
    aot_autograd,
    ignoring_checkpoints_without_backward,
    make_boxed_func,
    min_cut_rematerialization_partition,
    recomputing_cheap_values,
)
from cp_compile.compat.autograd import batched, unbatched
from cp_compile.compat.inductor import CustomGraphPass, compile_fx, inductor_config, select_decomp_table
from cp_compile.compat.sizes import under_its_final_name
from cp_compile.compat.tensors import enable_python_dispatcher
from cp_compile.passes.nodes import all_nodes, name_of

JointPass = Callable[[Graph], None]


@functools.cache
def source_hash() -> str:
    """Our own code is part of every cache key, since it decides what a graph compiles to."""
    package = Path(errors.__file__).parent  # `passes` may be a link
    files = sorted({*package.rglob("*.py"), *(package / "passes").rglob("*.py")})
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class _InductorPass(CustomGraphPass):
    """Ours, and then the user's own."""

    def __init__(self, run: JointPass, key: str, theirs: Any) -> None:
        self._run, self._key = run, key
        self._theirs = list(theirs) if isinstance(theirs, list | tuple) else [theirs] if theirs else []

    def __call__(self, graph: Graph) -> None:
        for run in (self._run, *self._theirs):
            run(graph)

    def uuid(self) -> Any:
        keys = [run.uuid() if isinstance(run, CustomGraphPass) else None for run in self._theirs]
        return None if None in keys else (source_hash(), self._key, *keys)


def is_set(option: str, options: dict[str, Any]) -> bool:
    """Whether a flag of Inductor is on, in `options` or else in its config."""
    return bool(options.get(option, operator.attrgetter(option)(inductor_config)))


def _layout_options(module: GraphModule) -> dict[str, Any]:
    """After any convolution, Inductor stores tensors of four dimensions with their channels last.

    In a model of sequences, the second dimension may be the tokens, and Inductor fails if that is symbolic.
    """
    names = set(map(name_of, all_nodes(module)))
    return {"layout_optimization": False} if "conv1d" in names and "conv2d" not in names else {}


def with_inductor(
    module: GraphModule, inputs: Sequence[Any], run: JointPass, key: str, options: dict[str, Any]
) -> Callable[..., Any]:
    """`key` must name all that `run` depends on: the ranks of a machine share Inductor's disk cache."""
    inputs = list(map(under_its_final_name, inputs))
    theirs = options.get("joint_custom_pre_pass", inductor_config.joint_custom_pre_pass)
    ours = {"joint_custom_pre_pass": _InductorPass(run, key, theirs), "use_joint_graph_passes": True}
    with recomputing_cheap_values():
        return compile_fx(module, inputs, config_patches=_layout_options(module) | options | ours)  # type: ignore[return-value]


def without_inductor(module: GraphModule, inputs: Sequence[Any], run: JointPass) -> Callable[..., Any]:
    """The same graphs that Inductor would get, run op by op."""

    def prepared(joint: GraphModule) -> GraphModule:
        run(joint.graph)
        joint.recompile()
        return joint

    compile_graph = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph),
        bw_compiler=lambda graph, _: make_boxed_func(functools.partial(_for_each_gradient, graph)),
        inference_compiler=lambda graph, _: make_boxed_func(prepared(graph)),
        partition_fn=lambda joint, inputs, **kwargs: min_cut_rematerialization_partition(
            prepared(joint), inputs, compiler="inductor", **kwargs
        ),
        decompositions=select_decomp_table(),
        keep_inference_input_mutations=True,
    )
    with enable_python_dispatcher(), recomputing_cheap_values():
        return compile_graph(module, inputs)


def _for_each_gradient(backward: GraphModule, *args: Any) -> Sequence[Any]:
    """Under ``is_grads_batched``, a backward graph runs once for each upstream gradient."""
    plain = list(map(unbatched, args))
    counts = [len(x) for x, given in zip(plain, args) if x is not given]
    if not counts:
        return backward(*args)
    runs = [backward(*(x if x is given else x[i] for x, given in zip(plain, args))) for i in range(counts[0])]
    return [None if grads[0] is None else batched(torch.stack(grads)) for grads in zip(*runs)]


class _Seen(BaseException):
    pass


def inspect(module: GraphModule, inputs: Sequence[Any], look: JointPass) -> None:
    """Trace as far as the joint graph, show it to `look`, and stop."""

    def stop(graph: Graph) -> NoReturn:
        look(graph)
        raise _Seen

    with contextlib.suppress(_Seen), ignoring_checkpoints_without_backward():
        without_inductor(module, inputs, stop)
