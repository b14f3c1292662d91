"""Hands a graph to AOTAutograd and Inductor, with our passes on the joint graph between them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.fx import Graph, GraphModule

from cp_compile import torch_internals as internals

JointPass = Callable[[Graph], None]


@functools.cache
def source_hash() -> str:
    """Our own code is part of every cache key, since it decides what a graph compiles to."""
    package = Path(__file__).parent
    files = sorted({*package.rglob("*.py"), *(package / "passes").rglob("*.py")})
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class _InductorPass(internals.CustomGraphPass):
    """Ours, and then the user's own."""

    def __init__(self, run: JointPass, key: str, theirs: Any) -> None:
        self._run, self._key = run, key
        self._theirs = list(theirs) if isinstance(theirs, list | tuple) else [theirs] if theirs else []

    def __call__(self, graph: Graph) -> None:
        for run in (self._run, *self._theirs):
            run(graph)

    def uuid(self) -> Any:
        keys = [run.uuid() if isinstance(run, internals.CustomGraphPass) else None for run in self._theirs]
        return None if None in keys else (source_hash(), self._key, *keys)


def is_set(option: str, options: dict[str, Any]) -> bool:
    """Whether a flag of Inductor is on, in `options` or else in its config."""
    return bool(options.get(option, operator.attrgetter(option)(internals.inductor_config)))


def with_inductor(
    module: GraphModule, inputs: Sequence[Any], run: JointPass, key: str, options: dict[str, Any]
) -> Callable[..., Any]:
    """`key` must name all that `run` depends on: the ranks of a machine share Inductor's disk cache."""
    inputs = list(map(internals.under_its_final_name, inputs))
    theirs = options.get("joint_custom_pre_pass", internals.inductor_config.joint_custom_pre_pass)
    ours = {"joint_custom_pre_pass": _InductorPass(run, key, theirs), "use_joint_graph_passes": True}
    with internals.recomputing_cheap_values():
        return internals.compile_fx(module, inputs, config_patches=options | ours)  # type: ignore[return-value]


def without_inductor(module: GraphModule, inputs: Sequence[Any], run: JointPass) -> Callable[..., Any]:
    """The same graphs that Inductor would get, run op by op."""

    def prepared(joint: GraphModule) -> GraphModule:
        run(joint.graph)
        joint.recompile()
        return joint

    compile_graph = internals.aot_autograd(
        fw_compiler=lambda graph, _: internals.make_boxed_func(graph),
        bw_compiler=lambda graph, _: internals.make_boxed_func(functools.partial(_for_each_gradient, graph)),
        inference_compiler=lambda graph, _: internals.make_boxed_func(prepared(graph)),
        partition_fn=lambda joint, inputs, **kwargs: internals.min_cut_rematerialization_partition(
            prepared(joint), inputs, compiler="inductor", **kwargs
        ),
        decompositions=internals.select_decomp_table(),
        keep_inference_input_mutations=True,
    )
    with internals.enable_python_dispatcher(), internals.recomputing_cheap_values():
        return compile_graph(module, inputs)


def _for_each_gradient(backward: GraphModule, *args: Any) -> Sequence[Any]:
    """Under ``is_grads_batched``, a backward graph runs once for each upstream gradient."""
    plain = list(map(internals.unbatched, args))
    counts = [len(x) for x, given in zip(plain, args) if x is not given]
    if not counts:
        return backward(*args)
    runs = [backward(*(x if x is given else x[i] for x, given in zip(plain, args))) for i in range(counts[0])]
    return [None if grads[0] is None else internals.batched(torch.stack(grads)) for grads in zip(*runs)]


class _Seen(BaseException):
    pass


def inspect(module: GraphModule, inputs: Sequence[Any], look: JointPass) -> None:
    """Trace as far as the joint graph, show it to `look`, and stop."""

    def stop(graph: Graph) -> NoReturn:
        look(graph)
        raise _Seen

    with contextlib.suppress(_Seen), internals.ignoring_checkpoints_without_backward():
        without_inductor(module, inputs, stop)
