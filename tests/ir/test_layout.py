import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cp_compile.ir.layout import Layout, Shard

seeded = settings(derandomize=True, deadline=None, max_examples=200)


def owners(layout):
    return [owner for owner, start, stop in layout.runs() for _ in range(start, stop)]


@seeded
@given(st.integers(0, 300), st.integers(1, 9))
def test_zigzag_deals_out_every_token_evenly(length, ranks):
    layout = Layout.zigzag(length, ranks)
    positions = [Shard(0, layout).positions(rank, torch.device("cpu")) for rank in range(ranks)]
    assert torch.cat(positions).sort().values.tolist() == list(range(length))
    sizes = [layout.size(rank) for rank in range(ranks)]
    assert sizes == list(map(len, positions))
    assert max(sizes) - min(sizes) <= 1
    assert Layout.decode(layout.encode()) == layout


def test_zigzag_balances_causal_work():
    work = [int((Shard(0, Layout.zigzag(8191, 8)).positions(rank, torch.device("cpu")) + 1).sum()) for rank in range(8)]
    assert max(work) < 1.01 * min(work)


@seeded
@given(st.integers(1, 100), st.integers(1, 5), st.data())
def test_cutting_and_joining_move_nothing(length, ranks, data):
    layout = Layout.zigzag(length, ranks)
    start = data.draw(st.integers(0, length))
    stop = data.draw(st.integers(start, length))
    assert owners(layout.cut(start, stop)) == owners(layout)[start:stop]
    assert Layout.join([layout.cut(0, start), layout.cut(start, stop), layout.cut(stop, length)]) == layout
