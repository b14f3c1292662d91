"""Seeded random programs with graph breaks, writes and several outputs, over calls whose sizes change.

Two fixed ones always run. CP_COMPILE_PROGRAMS adds so many more, and a failure among those is shrunk.
"""

import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from oracle import assert_close, attend, cp, recording, results
from ranks import group

WIDTH = 8
PROGRAMS = int(os.environ.get("CP_COMPILE_PROGRAMS", "0"))


def broken(h):
    torch._dynamo.graph_break()
    return h


def written(h):
    h = h * 1
    h[:, 1:-1, :3] *= 2
    return h


def in_chunks(h):
    padded = F.pad(h, (0, 0, 0, -h.shape[1] % 4))
    return padded.unflatten(1, (-1, 4)).softmax(2).flatten(1, 2)[:, : h.shape[1]]


def documents(h, ids):
    document = (ids == 0).cumsum(1)
    return F.scaled_dot_product_attention(h, h, h, document[:, :, None] == document[:, None])


#: From activations ``(batch, length, WIDTH)``, a weight and token ids, to activations of the same shape.
STEPS = {
    "attention": lambda h, w, ids: attend(h),
    "causal": lambda h, w, ids: F.scaled_dot_product_attention(h, h, h, is_causal=True),
    "documents": lambda h, w, ids: documents(h, ids),
    "linear": lambda h, w, ids: (h @ w).tanh(),
    "flat linear": lambda h, w, ids: (h.flatten(0, 1) @ w).view(h.shape),
    "norm": lambda h, w, ids: F.layer_norm(h, (WIDTH,), w[0]),
    "centred": lambda h, w, ids: h - h.mean(1, keepdim=True),
    "look-up": lambda h, w, ids: h + w[ids],
    "picked": lambda h, w, ids: h * h.gather(-1, ids[..., None]),
    "flat labels": lambda h, w, ids: h + F.cross_entropy(h.flatten(0, 1), ids.flatten()),
    "shifted": lambda h, w, ids: F.pad(h[:, :-1], (0, 0, 1, 0)) + h,
    "joined": lambda h, w, ids: torch.cat([h[:, 3:], h[:, :3]], 1),
    "scan": lambda h, w, ids: h.cumsum(1) / 4,
    "reversed": lambda h, w, ids: h.flip(1) + h,
    "last token": lambda h, w, ids: h + h[:, -1, None],
    "chunks": lambda h, w, ids: in_chunks(h),
    "write": lambda h, w, ids: written(h),
    "break": lambda h, w, ids: broken(h),
    "branch": lambda h, w, ids: h.sin() if h.sum() > 0 else h.cos(),
    "number": lambda h, w, ids: h * int(ids.max()) / WIDTH,
}


def _run(names, shapes):
    source = "".join(f"    h = STEPS[{name!r}](h, w, ids)\n" for name in names)  # a loop would hide its breaks
    scope = {"STEPS": STEPS, "attend": attend, "__name__": __name__}
    exec(f"def program(x, w, ids):\n    h = first = attend(x @ w)\n{source}    return h, first * h, h.var()", scope)
    compiled = cp(scope["program"], fullgraph=False, strict=False)
    for batch, length in shapes:
        x, w = torch.randn(batch, length, WIDTH).double(), torch.randn(WIDTH, WIDTH).double() / 3
        inputs = x.requires_grad_(), w.requires_grad_(), torch.randint(WIDTH, (batch, length))
        with recording() as record:
            actual = results(compiled, inputs)
        assert_close(actual, results(scope["program"], inputs), 1e-9)
        assert record.attention[0].call.group.size == group().size()


@pytest.mark.slow
@settings(
    max_examples=max(PROGRAMS, 1),
    phases=list(Phase) if PROGRAMS else [Phase.explicit],
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    names=st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=6),
    shapes=st.lists(st.tuples(st.integers(1, 3), st.integers(16, 60)), min_size=2, max_size=3, unique=True),
)
@example(names=["flat linear", "shifted", "write", "picked"], shapes=[(1, 26), (1, 37)])
@example(names=["chunks", "number", "linear", "reversed", "documents", "centred"], shapes=[(3, 19), (1, 42)])
def test_a_random_program_matches_one_device(pool, names, shapes):
    pool.run(2, _run, names, shapes)
