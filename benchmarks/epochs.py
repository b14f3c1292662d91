"""Takes a model through some steps on all ranks, and compares each with one device."""

import copy
import math
from typing import NamedTuple

import harness
import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves, tree_map_only

import cp_compile

#: The rows and the length of each batch.
TRAINING, EVALUATION, IN_BFLOAT16 = [(4, 181), (3, 150), (2, 167)], (3, 131), (2, 142)
MOST_ERROR = 1e-5


class Outcome(NamedTuple):
    error: float  # the largest in float32, relative to one device
    #: Where that is over `MOST_ERROR`: the error against float64, as a multiple of one device's own.
    rounding: float
    bfloat16_error: float  # against float32, as a multiple of one device's own
    share: float  # of the FLOPs that were sharded, in the step where it is least
    replicated: list  # the costliest of the other lines in that step
    graphs: int


def step(model, batch):
    """The first output's values, or the loss, and all gradients. A model with no loss gets a mean square."""
    first = next(x for x in tree_leaves(model(**batch)) if isinstance(x, torch.Tensor))
    loss = first if first.ndim == 0 else (first.float() - 0.5).square().mean()
    parameters = [x for x in model.parameters() if x.requires_grad and torch.is_grad_enabled()]
    grads = torch.autograd.grad(loss, parameters, materialize_grads=True) if parameters else []
    return [cp_compile.full(first).detach()] + ([torch.cat([x.flatten() for x in grads])] if grads else [])


def _copy_in_float64(model):
    model = copy.deepcopy(model).double()
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")  # the grouped product has no float64
    return model


def _in_float64(x):
    return x.double() if x.is_floating_point() else x


def in_float64(build):
    """The same model and batches, in which two scores of a top-k seldom tie by rounding."""
    model, make_batch = build()
    return _copy_in_float64(model), lambda *size: tree_map_only(torch.Tensor, _in_float64, make_batch(*size))


def epoch(build, group, compiler="eager", sizes=TRAINING, evaluates=True):
    """Training steps of these sizes; then, if it `evaluates`, an evaluation and a step under autocast."""
    torch.manual_seed(0)
    torch.compiler.reset()
    counters.clear()
    model, make_batch = build()
    model.eval()  # no dropout, so that the results can be compared
    compiled = torch.compile(model, backend="cp", options={"compiler": compiler, "mesh": group})
    optimizer, errors, roundings, measurements = torch.optim.SGD(model.parameters(), 0.01), [], [], []

    def measured_step(batch):
        with cp_compile.measure() as measurement:
            measurements.append(measurement)
            return step(compiled, batch)

    def outcome(bfloat16_error):
        worst = min(measurements, key=lambda x: x.sharded_share)
        error, graphs = float(torch.tensor(errors).max()), counters["stats"]["unique_graphs"]
        rounding, lines = max(roundings, default=math.nan), worst.flops.describe_lines(3)
        return Outcome(error, rounding, bfloat16_error, worst.sharded_share, lines, graphs)

    for size in sizes:
        batch = make_batch(*size)
        found = measured_step(batch)
        errors.append(harness.error(found, expected := step(model, batch)))
        if errors[-1] > MOST_ERROR:
            exact = step(_copy_in_float64(model), tree_map_only(torch.Tensor, _in_float64, batch))
            roundings.append(harness.error(found, exact) / harness.error(expected, exact))
        trained = [x for x in model.parameters() if x.requires_grad]
        for x, grad in zip(trained, found[1].split([x.numel() for x in trained])):
            x.grad = grad.view_as(x)
        optimizer.step()
    if not evaluates:
        return outcome(math.nan)
    with torch.no_grad():
        batch = make_batch(*EVALUATION)
        errors.append(harness.error(measured_step(batch), step(model, batch)))
    batch = make_batch(*IN_BFLOAT16)
    exact = step(model, batch)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (harness.error(x, exact) for x in (measured_step(batch), step(model, batch)))
    return outcome(ours / theirs)
