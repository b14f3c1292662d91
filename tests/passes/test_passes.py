"""What each pass does to a small graph. Run with EXPECTTEST_ACCEPT=1 to take new output."""

import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from cp_compile import ops
from cp_compile.attention import ops as attention_ops
from cp_compile.comm.group import Group
from cp_compile.compat.inductor import select_decomp_table
from cp_compile.ir import expr
from cp_compile.ir.convention import BoundaryShard
from cp_compile.ir.layout import Shard
from cp_compile.ir.spec import Machine, Spec
from cp_compile.options import Settings
from cp_compile.passes import pipeline
from cp_compile.passes.capture import capture
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import is_tensor, name_of, value
from cp_compile.passes.sharding import boundaries

GROUP, MACHINE = Group("cp", 0, 2), Machine(2, *[1.0] * 5)
SCORE = expr.var("score", torch.float32)


def text(graph, note=lambda node: ""):
    """A line for each node that the output needs: its op, the nodes it reads and its shape."""
    needed = {graph.output_node()}
    for node in reversed(graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    numbers, lines = {}, []
    for node in filter(needed.__contains__, graph.nodes):
        numbers[node], args = f"%{len(numbers)}", []
        torch.fx.map_arg((node.args, node.kwargs), lambda x: args.append(numbers[x]))  # noqa: B023
        if node.target is attention_ops.attention:
            args.append(repr(Spec.from_text(node.args[6]).score))
        shape = list(value(node).shape) if is_tensor(node) else ""
        name = name_of(node).removeprefix("cp_compile::") or node.op
        lines.append(f"{numbers[node]} = {name}({', '.join(args)}) {shape} {note(node)}".rstrip())
    return "\n".join(lines) + "\n"


def dynamo_graph(function, *args):
    graphs = []
    torch.compile(function, backend=lambda module, _: graphs.append(module) or module.forward, dynamic=False)(*args)
    return graphs[0]


def captured(function, *args):
    module = dynamo_graph(function, *args)
    job = Job(module, [], Settings(), GROUP)
    capture(module.graph, job)
    assert job.is_parallel
    return text(module.graph)


def attend(x, mask=None):
    score = SCORE
    if mask is not None:
        score = expr.apply(
            "where", expr.load(0, [expr.B, expr.const(0), expr.Q, expr.KV], torch.bool), SCORE, -torch.inf
        )
    spec = Spec(score, 1.0, 0.0, "ring", "auto", MACHINE, ()).to_text()
    return attention_ops.attention(x, x, x, [] if mask is None else [mask], [], None, spec, *attention_ops.UNSHARDED)[0]


def after(name, function, *args):
    module = make_fx(function, select_decomp_table(), tracing_mode="fake")(*args)
    graph, job = module.graph, Job(module, [], Settings(), GROUP)
    pipeline.run_after_autograd(graph, job, until=getattr(pipeline, name))

    def placement(node: Node):
        found = job.sharding.placement(node) if name == "propagate" and is_tensor(node) else None
        if isinstance(found, Shard):
            return f"shard dim {found.dim}, outer {found.outer}, runs end at {found.layout.stops}"
        return found or ""

    return text(graph, placement)


X, W = torch.ones(2, 1, 9, 4), torch.ones(4, 4)


def test_capture_undoes_repeated_heads():
    def program(q, k):
        k = k[:, :, None].expand(2, 1, 3, 9, 4).reshape(2, 3, 9, 4)
        return F.scaled_dot_product_attention(q, k, k, is_causal=True)

    assert_expected_inline(
        captured(program, torch.ones(2, 3, 9, 4), X),
        """\
%0 = placeholder() [2, 1, 9, 4]
%1 = placeholder() [2, 3, 9, 4]
%2 = getitem(%0) [2, 1, 1, 9, 4]
%3 = squeeze(%2) [2, 1, 9, 4]
%4 = permute(%3) [2, 1, 9, 4]
%5 = squeeze(%2) [2, 1, 9, 4]
%6 = permute(%5) [2, 1, 9, 4]
%7 = attention(%1, %4, %6, where((kv <= q), score, -inf))
%8 = getitem(%7) [2, 3, 9, 4]
%9 = permute(%8) [2, 3, 9, 4]
%10 = clone(%9) [2, 3, 9, 4]
%11 = permute(%10) [2, 3, 9, 4]
%12 = output(%11)
""",
    )


def test_capture_fuses_hand_written_attention():
    def program(x, mask):
        return ((x @ x.transpose(2, 3) / 2).tanh() + mask).softmax(-1) @ x

    assert_expected_inline(
        captured(program, X, torch.zeros(9, 9)),
        """\
%0 = placeholder() [2, 1, 9, 4]
%1 = placeholder() [9, 9]
%2 = transpose(%0) [2, 1, 4, 9]
%3 = permute(%2) [2, 1, 9, 4]
%4 = attention(%0, %3, %0, %1, (tanh((score / 2.0)) + t0[q, kv]))
%5 = getitem(%4) [2, 1, 9, 4]
%6 = output(%5)
""",
    )


def test_boundaries_mark_shards_in_and_out():
    job = Job(dynamo_graph(lambda x: x.sin(), X), [], Settings(), GROUP, sharded_outputs={0: BoundaryShard(2)})
    graph = job.module.graph
    boundaries.take_shard(graph, graph.find_nodes(op="placeholder")[0], BoundaryShard(2), GROUP)
    boundaries.return_shards(graph, job)
    assert job.convention.shards == {0: (2, 1, False, False, False)}
    assert_expected_inline(
        text(graph),
        """\
%0 = placeholder() [2, 1, 9, 4]
%1 = from_local(%0) [2, 1, 9, 4]
%2 = sin(%1) [2, 1, 9, 4]
%3 = to_local(%2)
%4 = empty() [9, 1, 0]
%5 = output(%3, %4)
""",
    )


def masked_twice(x, padding):
    index = torch.arange(9)
    mask = (index <= index[:, None]) & padding[:, None, None]
    return attend(attend(x, mask), mask)


def test_lift_masks_leaves_a_predicate_and_its_vectors():
    assert_expected_inline(
        after("lift_masks", masked_twice, X, torch.ones(2, 9, dtype=torch.bool)),
        """\
%0 = placeholder() [2, 1, 9, 4]
%1 = placeholder() [2, 9]
%2 = attention(%0, %0, %0, %1, where(((kv <= q) & t0[b, kv]), score, -inf))
%3 = getitem(%2) [2, 1, 9, 4]
%4 = attention(%3, %3, %3, %1, where(((kv <= q) & t0[b, kv]), score, -inf))
%5 = getitem(%4) [2, 1, 9, 4]
%6 = output(%5)
""",
    )


def test_share_digests_names_a_mask_once():
    assert_expected_inline(
        after("share_digests", masked_twice, X, torch.ones(2, 9, dtype=torch.bool)),
        """\
%0 = placeholder() [2, 1, 9, 4]
%1 = placeholder() [2, 9]
%2 = digest(%1, %1)
%3 = getitem(%2) [1]
%4 = getitem(%2) [2, 9]
%5 = iota() [4]
%6 = add(%5) [4]
%7 = add(%5) [4]
%8 = lt(%5) [4]
%9 = where(%8, %6, %7) [4]
%10 = _unsafe_index(%0, %9) [2, 1, 4, 4]
%11 = attention(%10, %10, %10, %1, %3, %4, where(((kv <= q) & t0[b, kv]), score, -inf))
%12 = getitem(%11) [2, 1, 4, 4]
%13 = attention(%12, %12, %12, %1, %3, %4, where(((kv <= q) & t0[b, kv]), score, -inf))
%14 = getitem(%13) [2, 1, 4, 4]
%15 = gather(%14)
%16 = getitem(%15) [2, 1, 9, 4]
%17 = output(%16)
""",
    )


def test_canonicalize_forgets_global_strides():
    def program(x):
        return attend(x).new_empty_strided([2, 9], [1, 2])

    assert_expected_inline(
        after("canonicalize", program, X),
        """\
%0 = empty() [9, 2]
%1 = permute(%0) [2, 9]
%2 = output(%1)
""",
    )


def test_random_numbers_follow_global_indices():
    def program(x):
        return attend(x) * torch.rand(9, 4)

    assert_expected_inline(
        after("index_random_numbers", program, X),
        """\
%0 = placeholder() [2, 1, 9, 4]
%1 = attention(%0, %0, %0, score)
%2 = getitem(%1) [2, 1, 9, 4]
%3 = randint() []
%4 = iota() [9]
%5 = bitwise_or(%4) [9]
%6 = view(%5) [9, 1]
%7 = iota() [4]
%8 = bitwise_or(%7) [4]
%9 = mul(%6) [9, 1]
%10 = add(%9, %8) [9, 4]
%11 = uniform(%3, %10) [9, 4]
%12 = mul(%2, %11) [2, 1, 9, 4]
%13 = output(%12)
""",
    )


def loss(x, weight):
    return attend(x @ weight)[:, :, :-1].sum()


def test_propagate_spreads_the_axis_both_ways():
    assert_expected_inline(
        after("propagate", loss, X, W),
        """\
%0 = placeholder() [2, 1, 9, 4]
%1 = placeholder() [4, 4]
%2 = view(%0) [18, 4] shard dim 0, outer 2, runs end at (2, 7, 9)
%3 = mm(%2, %1) [18, 4] shard dim 0, outer 2, runs end at (2, 7, 9)
%4 = view(%3) [2, 1, 9, 4] shard dim 2, outer 1, runs end at (2, 7, 9)
%5 = attention(%4, %4, %4, score)
%6 = getitem(%5) [2, 1, 9, 4] shard dim 2, outer 1, runs end at (2, 7, 9)
%7 = slice(%6) [2, 1, 8, 4] shard dim 2, outer 1, runs end at (2, 7, 8)
%8 = sum(%7) [] Partial(op='sum')
%9 = output(%8)
""",
    )


def test_partition_gives_local_shapes_and_collectives():
    assert_expected_inline(
        after("partition", loss, X, W),
        """\
%0 = placeholder() [2, 1, 9, 4]
%1 = placeholder() [4, 4]
%2 = iota() [4]
%3 = add(%2) [4]
%4 = add(%2) [4]
%5 = lt(%2) [4]
%6 = where(%5, %3, %4) [4]
%7 = _unsafe_index(%0, %6) [2, 1, 4, 4]
%8 = view(%7) [8, 4]
%9 = mm(%8, %1) [8, 4]
%10 = view(%9) [2, 1, 4, 4]
%11 = attention(%10, %10, %10, score)
%12 = getitem(%11) [2, 1, 4, 4]
%13 = slice(%12) [2, 1, 3, 4]
%14 = sum(%13) []
%15 = all_reduce(%14)
%16 = getitem(%15) []
%17 = output(%16)
""",
    )


def statistics(x):
    out = ops.from_local(x, 2, 1, 9, 2, 0)
    return out.sum(2), out.amax(2), out.sum([0, 2])


def test_bucket_reductions_joins_sums():
    assert_expected_inline(
        after("bucket_reductions", statistics, X[:, :, :4]),
        """\
%0 = placeholder() [2, 1, 4, 4]
%1 = sum(%0) [2, 1, 4]
%2 = amax(%0) [2, 1, 4]
%3 = all_reduce(%2)
%4 = getitem(%3) [2, 1, 4]
%5 = sum(%0) [1, 4]
%6 = all_reduce(%1, %5)
%7 = getitem(%6) [2, 1, 4]
%8 = getitem(%6) [1, 4]
%9 = output(%7, %4, %8)
""",
    )


def test_chain_collectives_passes_a_token():
    assert_expected_inline(
        after("chain_collectives", statistics, X[:, :, :4]),
        """\
%0 = placeholder() [2, 1, 4, 4]
%1 = sum(%0) [2, 1, 4]
%2 = amax(%0) [2, 1, 4]
%3 = all_reduce(%2)
%4 = getitem(%3) [2, 1, 4]
%5 = sum(%0) [1, 4]
%6 = getitem(%3) [1]
%7 = all_reduce(%1, %5, %6)
%8 = getitem(%7) [2, 1, 4]
%9 = getitem(%7) [1, 4]
%10 = output(%8, %4, %9)
""",
    )
