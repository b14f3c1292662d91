"""Every sharding rule, against real shards."""

import functools
import operator

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from cp_compile import ops
from cp_compile.comm.group import Group
from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.placement import Partial
from cp_compile.passes.nodes import packet, results_of, tensor_operands, value
from cp_compile.passes.sharding.builder import EagerBuilder
from cp_compile.passes.sharding.decisions import Sharding
from cp_compile.passes.sharding.partition import local_node
from cp_compile.passes.sharding.rule import RULES, Offer
from cp_compile.passes.sharding.rules import rule_for

aten, prims = torch.ops.aten, torch.ops.prims
N, RANKS = 13, 3
torch.manual_seed(0)
# Equal sizes on purpose: a rule that went by size would confuse these dimensions.
X, Y, M, V, ROW = (torch.randn(shape) for shape in [(N, N, N), (N, N, N), (N, N), (N,), (N, 1, N)])
INDEX, INDEX2, INDEX3 = (torch.randint(N, (N,) * ndim) for ndim in (1, 2, 3))
PERMUTATIONS, OFFSETS = X.argsort(1), torch.tensor([3, 3, N], dtype=torch.int32)

DEFINITE = X @ X.mT / 99 + torch.eye(N)


def poolings(count):
    """Each with its backward op."""
    x, two = torch.randn(N, N, *[4] * count), [2] * count
    pooled, index = getattr(aten, f"adaptive_max_pool{count}d")(x, two)
    average, largest = (two, two, [0] * count, False, True, None), (two, two, [0] * count, [1] * count, False)
    for name, forward, backward in [
        ("avg_pool{}d", average, average),
        ("_adaptive_avg_pool{}d", [two], []),
        ("max_pool{}d_with_indices", largest, [*largest, index]),
        ("adaptive_max_pool{}d", [two], [index]),
    ]:
        yield getattr(aten, name.format(count)).default, x, *forward
        yield getattr(aten, f"{name.format(count)}_backward").default, pooled, x, *backward


EXAMPLES = [
    (aten.add.Tensor, X, ROW),
    (aten.where.self, M > 0, X, V),
    (aten.copy.default, X, ROW),
    (aten.copy.default, X, V),
    (aten.expand.default, ROW, [N, N, N, -1]),
    *((op, X) for op in (aten.alias.default, aten.detach.default, aten.clone.default, aten._to_copy.default)),
    (aten._conj.default, torch.complex(X, Y)),
    (aten.full.default, [N, N], 2.0),
    (aten.fill.Scalar, X, 2.0),
    (aten.zero.default, X),
    (aten.full_like.default, X, 2.0),
    (aten.empty_like.default, X),
    (aten.logsumexp.default, X, [1]),
    *((op.default, X, Y, 1, X.dtype) for op in (aten._softmax_backward_data, aten._log_softmax_backward_data)),
    (aten.slice.Tensor, X.flatten(0, 1), 0, 5, 40),
    (aten.split.Tensor, X.flatten(0, 1), 50),
    (aten.empty.memory_format, [N, N]),
    (aten.empty_permuted.default, [N, N], [1, 0]),
    *((op, X.abs(), V) for op in (aten.floor_divide.default, aten.complex.default, aten.polar.default)),
    (prims.convert_element_type.default, X, torch.float64),
    (prims.device_put.default, X, torch.device("cpu")),
    (ops.uniform, torch.tensor(7), INDEX3),
    (aten.permute.default, X, [2, 0, -2]),
    (aten.view.dtype, X.double(), torch.int32),
    (aten.view_as_real.default, torch.complex(X, Y)),
    (aten.view_as_complex.default, torch.randn(N, N, 2)),
    (aten.view.default, X, [N * N, N]),
    (aten._unsafe_view.default, X, [N, -1]),
    (aten.squeeze.dims, ROW, [0, 1]),
    (aten.unsqueeze.default, M, 1),
    (aten.mm.default, M, M.T),
    (aten.bmm.default, X, Y),
    (aten.addmm.default, V, M, M.T),
    (aten.baddbmm.default, ROW, X, Y),
    (aten.mv.default, M, V),
    (aten.dot.default, V, V + 1),
    *(
        (op, X, [0, -1], keep)
        for op in (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default)
        for keep in (False, True)
    ),
    *((op, X) for op in (aten.sum.default, aten.mean.default, aten.max.default, aten.min.default)),
    *((op, X, 1) for op in (aten.prod.dim_int, aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim)),
    *((op, X, [1]) for op in (aten.amin.default, aten.var.correction, aten.var_mean.correction)),
    (aten.any.dim, X > 1.5, 1),
    *((op, X, 1) for op in (aten.cumsum.default, aten.cumprod.default, aten.logcumsumexp.default)),
    *((op, X, 1) for op in (aten.cummax.default, aten.cummin.default, aten.sort.default, aten.unbind.int)),
    (aten.topk.default, X, 2),
    *((op, X, 1, False) for op in (aten._softmax.default, aten._log_softmax.default)),
    (aten.gather.default, X, 1, INDEX3[:, :4]),
    (aten.gather.default, X, 1, INDEX3[:12, :4]),
    (aten.scatter.src, X, 1, PERMUTATIONS, Y),
    (aten.scatter_add.default, X, 1, INDEX3, Y),
    (aten.histc.default, X, 5, -1, 1),
    (aten.scatter_reduce.two, X, 1, INDEX3, Y, "amax"),
    *((op, X, [1]) for op in (prims.rev.default, aten.flip.default)),
    (aten.constant_pad_nd.default, X, [2, 1, 0, 0, -1, 0], 3.0),
    (aten.repeat.default, M, [2, 1, 2]),
    *((aten.select.int, X, 1, index) for index in (0, 5, -1)),
    (aten.select_scatter.default, X, M, 1, 2),
    (aten.embedding.default, M, INDEX2),
    (aten.index.Tensor, X, [None, INDEX2]),
    (aten.index.Tensor, X, [INDEX[:, None], None, INDEX]),
    (aten._unsafe_index.Tensor, X, [INDEX, INDEX2]),
    (aten.index_put.default, M, [INDEX2], X, True),
    (aten._unsafe_index_put.default, X, [None, V.argsort()], ROW, False),
    (aten._unsafe_masked_index_put_accumulate.default, M, ROW > 0, [INDEX2], X),
    (aten.searchsorted.Tensor, V.sort().values, M),
    (aten.bucketize.Tensor, M, V.sort().values),
    *(
        (aten.slice.Tensor, X, 1, *bounds)
        for bounds in [(0, -1), (1, 2**63 - 1), (-1, None), (3, 5), (0, N), (0, N, 2)]
    ),
    (aten.split.Tensor, X, 5, 1),
    (aten.split_with_sizes.default, X, [1, 12], -1),
    (aten.slice_scatter.default, X, Y[:, 1:], 1, 1),
    (aten.slice_scatter.default, X, Y, 1),
    (aten.view.default, X.flatten(0, 1), [N, N, N]),
    (aten.convolution.default, X, Y[..., :3], V, [2], [1], [1], False, [0], 1),
    (aten.convolution_backward.default, X, Y, X[..., :3], [N], [1], [1], [1], False, [0], 1, [True] * 3),
    (aten._grouped_mm.default, torch.randn(N, 16), torch.randn(3, 16, 4), OFFSETS),
    (aten._grouped_mm.default, torch.randn(N, 4).T, torch.randn(N, 8), OFFSETS),
    (aten.cat.default, [X, ROW, Y], 1),
    (aten.repeat.default, M, [2, 3, 1]),
    (aten.unfold.default, X, 1, 4, 3),
    (aten.kthvalue.default, X, 3, 1),
    (aten.median.dim, X, 0),
    (aten._fft_r2c.default, X, [1], 0, True),
    (aten._fft_c2c.default, X + Y * 1j, [0, 2], 0, True),
    (aten._fft_c2r.default, X + Y * 1j, [2], 2, 24),
    (functools.partial(aten.linalg_solve_triangular.default, upper=False), DEFINITE[:1], Y),
    (aten._linalg_solve_ex.default, DEFINITE, Y),
    (aten.cholesky_solve.default, Y, DEFINITE),
    *((op.default, DEFINITE) for op in (aten.linalg_cholesky_ex, aten.linalg_inv_ex, aten.linalg_qr)),
    *(
        (op.default, DEFINITE.double())
        for op in (aten._linalg_eigh, aten._linalg_svd, aten._linalg_det, aten._linalg_slogdet)
    ),
    (aten.linalg_matrix_exp.default, DEFINITE),
    *(example for count in (2, 3) for example in poolings(count)),
]


def placed(whole, placement, rank):
    if isinstance(placement, Partial):
        return whole if rank == 0 else torch.zeros_like(whole)
    return placement.take(whole, rank) if placement else whole


def offers(node):
    for is_result, tensors in ((False, map(value, tensor_operands(node))), (True, results_of(node))):
        for slot, x in enumerate(tensors):
            for dim, size in enumerate(x.shape):
                if size >= 4 * RANKS:
                    yield Offer(Shard(dim, Layout.zigzag(size, RANKS)), slot, is_result)
                if size == N * N:
                    yield Offer(Shard(dim, Layout.zigzag(N, RANKS), outer=N), slot, is_result)
                    yield Offer(Shard(dim, Layout.zigzag(N, RANKS).scaled(N)), slot, is_result)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: str(getattr(example[0], "func", example[0])))
def test_rule_gives_each_rank_its_part(example):
    op, *args = example
    op, kwargs = (op.func, op.keywords) if isinstance(op, functools.partial) else (op, {})
    leaves, spec = torch.utils._pytree.tree_flatten(args)
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]

    def call(*given):
        given = iter(given)
        return op(*spec.unflatten([next(given) if isinstance(x, torch.Tensor) else x for x in leaves]), **kwargs)

    graph = make_fx(call)(*[x.clone() for x in tensors]).graph
    node = next(node for node in graph.nodes if node.op == "call_function")
    expected, accepted = torch.utils._pytree.tree_leaves(op(*args, **kwargs)), 0
    for offer in offers(node):
        strategies = [rule_for(node).follow(node, offer, Sharding(Group("", rank, RANKS))) for rank in range(RANKS)]
        if strategies[0] is None or strategies[0].communicates:  # test_sequence_ops.py runs those on real ranks
            continue
        accepted += 1
        results = []
        for rank, strategy in enumerate(strategies):
            operands = [placed(x, placement, rank) for x, placement in zip(tensors, strategy.operands, strict=True)]
            results.append(
                torch.utils._pytree.tree_leaves(
                    local_node(EagerBuilder(Group("", rank, RANKS)), node, strategy, operands, rank)
                )
            )
        for whole, placement, parts in zip(expected, strategies[0].results, zip(*results)):
            if isinstance(placement, Partial):
                combine = {"sum": operator.add, "prod": operator.mul, "max": torch.maximum, "min": torch.minimum}[
                    placement.op
                ]
                torch.testing.assert_close(functools.reduce(combine, parts), whole, atol=1e-4, rtol=1e-5)
            for rank, part in enumerate(parts if isinstance(placement, Shard) else ()):
                assert part.shape == placement.take(whole, rank).shape
                if "empty" not in str(op):
                    torch.testing.assert_close(part, placement.take(whole, rank))
    assert accepted


def test_every_rule_has_an_example():
    covered = {key for op, *_ in EXAMPLES for x in [getattr(op, "func", op)] for key in (x, x.overloadpacket)}
    covered |= {*ops.OFFLOADS, *ops.RELOADS}  # they come in pairs, and test_memory_plans.py runs them
    # A rule by name is for another library's op, or for a subgraph.
    assert not {op for op, rule in RULES.items() if rule.follow and not isinstance(op, str)} - covered


def test_an_op_that_writes_to_its_operand_has_no_rule():
    """A graph's input must end up whole, so ``copy_`` gets whole operands, however they broadcast."""
    graph = make_fx(lambda x, y: x.copy_(y))(X.clone(), ROW).graph
    (node,) = [node for node in graph.nodes if packet(node) is aten.copy_]
    assert rule_for(node).follow is None
