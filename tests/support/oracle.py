"""Runs a program eagerly on one device and compiled on the ranks, and compares everything."""

import contextlib
import os
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import group
from torch.utils._pytree import tree_leaves, tree_map_only

import cp_compile
from cp_compile.attention import engine
from cp_compile.backend import backend
from cp_compile.comm import collectives
from cp_compile.compat.sizes import hint
from cp_compile.passes import pipeline


@dataclass
class Record:
    """What one rank did."""

    attention: list = field(default_factory=list)  # the plan of each forward call
    graphs: list = field(default_factory=list)  # each partitioned joint graph
    bytes_sent: int = 0
    attention_bytes: int = 0
    bytes_reduced: int = 0

    def shapes(self):
        """Of the tensors that the last graph computes."""
        values = tree_leaves([node.meta.get("val") for node in self.graphs[-1].nodes if node.op != "placeholder"])
        return [tuple(map(hint, x.shape)) for x in values if isinstance(x, torch.Tensor)]

    def assert_no_square(self, length):
        """No tensor has two dimensions as long as a shard. Other sizes must be shorter than one."""
        shard = length // group().size() - 1
        squares = {shape for shape in self.shapes() if sum(size >= shard for size in shape) > 1}
        assert not squares, squares


@contextlib.contextmanager
def recording():
    record, forward, run, exchange = (
        Record(),
        engine.Attention.forward,
        pipeline.run_after_autograd,
        dist.all_to_all_single,
    )

    backward, start_sum, connect = engine.Attention.backward, collectives.start_sum, collectives.connect

    def noting(method):
        def noted(self, *args):
            record.attention += [self.plan] if method is forward else []
            before, result = record.bytes_sent, method(self, *args)
            record.attention_bytes += record.bytes_sent - before
            return result

        return noted

    def note_reduction(group, x):
        record.bytes_reduced += x.nbytes
        return start_sum(group, x)

    def note_graph(graph, job, until=None):
        run(graph, job, until)
        record.graphs += [] if until else [graph]

    def note_exchange(incoming, outgoing, expected, sent, process_group, **kwargs):
        record.bytes_sent += sum(sent) - sent[process_group.rank()]
        return exchange(incoming, outgoing, expected, sent, process_group, **kwargs)

    def connect_unseen(*args):
        before = record.bytes_sent, record.bytes_reduced
        connect(*args)
        record.bytes_sent, record.bytes_reduced = before

    with (
        mock.patch.object(collectives, "connect", connect_unseen),
        mock.patch.object(engine.Attention, "forward", noting(forward)),
        mock.patch.object(engine.Attention, "backward", noting(backward)),
        mock.patch.object(collectives, "start_sum", note_reduction),
        mock.patch.object(pipeline, "run_after_autograd", note_graph),
        mock.patch.object(dist, "all_to_all_single", note_exchange),
    ):
        yield record


def cp(program, fullgraph=True, dynamic=None, **options):
    """Strict, and by default without Inductor, whose C++ builds would make the suite too slow.

    Set CP_COMPILE_COMPILER=inductor to run any test through it.
    """
    options = {"strict": True, "compiler": os.environ.get("CP_COMPILE_COMPILER", "eager")} | options
    return torch.compile(program, backend=backend, fullgraph=fullgraph, dynamic=dynamic, options=options)


def results(program, args, kwargs=None, parameters=()):
    """The outputs, and the gradients of inputs and parameters under a random upstream gradient."""
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), (args, kwargs or {})
    )
    outputs = [x for x in tree_leaves(program(*args, **kwargs)) if isinstance(x, torch.Tensor)]
    found = {f"output {i}": cp_compile.full(x).detach() for i, x in enumerate(outputs)}
    leaves = {f"input {i}": x for i, x in enumerate(tree_leaves((args, kwargs))) if isinstance(x, torch.Tensor)}
    leaves = {name: x for name, x in (leaves | dict(parameters)).items() if x.requires_grad}
    if outputs := [x for x in outputs if x.requires_grad]:
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.randn(x.shape, generator=generator).to(x.device, x.dtype) for x in outputs]
        grads = torch.autograd.grad(outputs, list(leaves.values()), upstream, materialize_grads=True)
        found |= {f"gradient of {name}": grad for name, grad in zip(leaves, grads)}
    return found


def relative_error(actual, expected, floor=0.0):
    return float((actual.double() - expected.double()).norm() / max(expected.double().norm(), floor, 1e-30))


def assert_close(actual, expected, tolerance=1e-5, floor=0.0):
    """Errors are relative to each tensor's norm, or to `floor` if the norm is less."""
    assert actual.keys() == expected.keys()
    # A gradient that is zero in exact arithmetic, such as a key bias's, is noise on the scale of the others.
    gradients = [float(x.double().norm()) for name, x in expected.items() if name.startswith("gradient")]
    for name, x in expected.items():
        assert type(actual[name]) is torch.Tensor and (actual[name].shape, actual[name].dtype) == (x.shape, x.dtype), (
            name
        )
        is_noise = name.startswith("gradient") and x.double().norm() < 1e-6 * max(gradients)
        error = relative_error(actual[name], x, max(gradients) if is_noise else floor)
        assert error <= tolerance, f"{name} is off by {error:.2g}"


def assert_as_exact(actual, on_one_device, exact):
    """At most twice as far from `exact` as one device is in the same precision, or as one rounding takes it."""
    assert actual.keys() == exact.keys()
    for name, x in exact.items():
        allowed = 2 * max(relative_error(on_one_device[name], x), torch.finfo(torch.bfloat16).eps / 4)
        error = relative_error(actual[name], x)
        assert error <= allowed, f"{name} is off by {error:.2g}, and one device by {allowed / 2:.2g}"


def check(program, *args, kwargs=None, reference=None, tolerance=1e-5, sharded=True, **options):
    """Asserts that the compiled program matches the eager one and, if `sharded`, that attention was sharded."""
    parameters = dict(program.named_parameters()) if isinstance(program, torch.nn.Module) else {}
    expected = results(reference or program, args, kwargs, parameters)
    with recording() as record:
        actual = results(cp(program, **options), args, kwargs, parameters)
    assert_close(actual, expected, tolerance)
    if sharded:
        assert record.attention, "no attention was captured"
        assert all(plan.call.group.size == group().size() for plan in record.attention), "attention ran replicated"
    return record


def attend(x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x)


def qkv(length, batch=2, heads=4, kv_heads=None, width=8, v_width=None, kv_length=None, dtype=torch.float32):
    kv = batch, kv_heads or heads, kv_length or length
    shapes = (batch, heads, length, width), (*kv, width), (*kv, v_width or width)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def slow(*values):
    """A case that ``make test`` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)


def exhaustive(*values):
    """A case that only ``make test-exhaustive`` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)
