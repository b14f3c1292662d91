"""Names the sequence in a graph that has no attention, by what its other ops mean."""

from torch.fx import Graph, Node

from cp_compile import ops
from cp_compile.attention.decoding import decode
from cp_compile.attention.ops import attention
from cp_compile.passes.builder import Builder
from cp_compile.passes.capture.site import is_plain
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import all_nodes, downstream, name_of, value
from cp_compile.passes.reports import first_heavy_node
from cp_compile.recurrence.ops import recurrence

#: The dimensions of each op's result that may be a sequence, the likeliest first.
#: A convolution as large as its input embeds patches, which lie along the batch.
_DIMS = {"embedding": (-2,), "conv1d": (-1, 0), "conv2d": (-2, -1, 0), "conv3d": (-2, -1, 0)}
_DIMS |= {f"conv_transpose{count}d": _DIMS[f"conv{count}d"] for count in (1, 2, 3)}
#: Ops that run along a dimension of their operand, with the position of the argument that says which.
_ALONG = {"cumsum": 1, "cumprod": 1, "logcumsumexp": 1, "fft_fft": 2, "fft_rfft": 2}


def name_sequence(graph: Graph, job: Job) -> None:
    """At each op that has a long one, unless it follows another such op. Any choice gives the right result."""
    if _is_named(job) or not first_heavy_node(job.module):
        return
    reached: set[Node] = set()
    for node in list(graph.nodes):
        for x, dim in _candidates(node):
            if node not in reached and is_plain(x) and value(x).ndim > 1 and job.sharding.is_long(value(x).shape[dim]):
                reached |= downstream(graph, [node])
                readers = list(node.users) if x is node else [node]
                with Builder(graph).before(node.next if x is node else node, node) as build:
                    named = build(ops.sequence_axis, x, dim % value(x).ndim)
                for reader in readers:
                    reader.replace_input_with(x, named)
    job.is_parallel |= bool(reached)


def _is_named(job: Job) -> bool:
    """Attention over a few entries, such as a token's earlier layers, names none."""
    nodes = all_nodes(job.module)
    lengths = [value(x).shape[2] for node in nodes if node.target is attention for x in node.args[:2]]
    has_marker = any(node.target in (ops.from_local, ops.sequence_axis, recurrence, decode) for node in nodes)
    return has_marker or any(map(job.sharding.is_long, lengths))


def _candidates(node: Node) -> list[tuple[Node, int]]:
    name = name_of(node)
    if name in _ALONG and node.args:
        dim = node.args[_ALONG[name]] if len(node.args) > _ALONG[name] else node.kwargs.get("dim", -1)
        return [(node.args[0], dim)] if isinstance(dim, int) else []
    if name == "topk" and node.args:  # a choice for each token
        return [(node.args[0], -2)]
    return [(node, dim) for dim in _DIMS.get(name, ())]
