"""A compiled graph's calling convention: how its inputs and outputs differ from those of Dynamo's graph.

The passes before autograd fill it in, and the run time follows it at every call.
"""

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.sizes import Size


class BoundaryShard(NamedTuple):
    """How a tensor is sharded between graphs. It says nothing of the length, so guards need not."""

    dim: int
    outer: Size = 1

    def length(self, x: Tensor) -> Size:
        return x.shape[self.dim] // self.outer

    def shard(self, length: Size, ranks: int) -> Shard:
        """Between graphs, a sequence always has the zigzag layout of its own length."""
        return Shard(self.dim, Layout.zigzag(length, ranks), self.outer)


class TokenDims(NamedTuple):
    """Where a tensor has its rows and its tokens."""

    batch: int
    sequence: int

    def shape(self, shape: Sequence[Size], rows: Size, length: Size) -> list[Size]:
        """`shape` with those two sizes."""
        return [{self.batch: rows, self.sequence: length}.get(dim, size) for dim, size in enumerate(shape)]


class Form(enum.Enum):
    """What the graph is passed for one of Dynamo's inputs."""

    PLAIN = "the input itself"
    MATERIALIZED = "the full tensor that one of our subclasses stands for"
    SHARD = "this rank's shard"
    CACHE = "an empty tensor, while attention finds the cache itself by the input's number"
    FORMULA = "a mask's shape alone, with the operands of its formula as extra inputs"


class Input(NamedTuple):
    name: str
    form: Form = Form.PLAIN
    is_state: bool = False  # a parameter or a buffer
    is_written: bool = False
    escapes: bool = False  # it is written to, or an output views it

    @property
    def is_written_shard(self) -> bool:
        return self.is_written and self.form is Form.SHARD


class ExtraInput(NamedTuple):
    """It follows Dynamo's inputs, and is taken from the one numbered `source`."""

    source: int
    operand: int | None  # of a mask's formula. None stands for a shard's global length


class ShardOutput(NamedTuple):
    dim: int
    sizes: int  # the output whose first sizes are the global length and `outer`
    #: Whether `outer` may differ from call to call. Later graphs then take the dimension as one sequence.
    is_outer_symbolic: bool
    #: Whether attention has read it as keys or values, in inference.
    is_cache: bool = False
    is_written: bool = False


class MaskOutput(NamedTuple):
    """The graph returns an empty tensor of the mask's dtype and shape, with a last dimension of 0."""

    formula: str
    operands: Sequence[int]  # outputs


class UnaryOp(NamedTuple):
    """A function or a method's name, with its arguments after the tensor."""

    target: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def __call__(self, x: Tensor) -> Any:
        if isinstance(self.target, str):
            return getattr(x, self.target)(*self.args, **self.kwargs)
        return self.target(x, *self.args, **self.kwargs)


class ViewOutput(NamedTuple):
    """Eager ops make it from the input, or else the output, numbered `base`."""

    base: int
    is_of_input: bool
    ops: Sequence[UnaryOp]


class LogitsOutput(NamedTuple):
    """The graph returns the hidden states from which the logits follow."""

    weights: Sequence[int]  # the inputs that are the linear layer's weight and bias
    tail: Sequence[UnaryOp]
    example: Tensor  # fake logits


@dataclass
class CallingConvention:
    #: Dynamo's outputs come first. Only the tables below refer to the others.
    output_count: int
    inputs: list[Input] = field(default_factory=list)
    extra_inputs: list[ExtraInput] = field(default_factory=list)
    #: The plain inputs that are caches written in place, with the dimension along which the call shards each.
    to_shard: dict[int, int] = field(default_factory=dict)
    #: For each input of the form CACHE, whether the graph adds tokens to it.
    caches: dict[int, bool] = field(default_factory=dict)
    #: The outputs that hold a cache's new tokens and stand for all of it, each with the number of its input.
    grown: dict[int, int] = field(default_factory=dict)
    #: The inputs of whose gradients each rank gets P times its share, to be averaged over the group.
    averaged: list[int] = field(default_factory=list)
    shards: dict[int, ShardOutput] = field(default_factory=dict)
    masks: dict[int, MaskOutput] = field(default_factory=dict)
    logits: dict[int, LogitsOutput] = field(default_factory=dict)
    views: dict[int, ViewOutput] = field(default_factory=dict)
    #: Of the outputs whose sequence axis a later graph may name. See `runtime.provenance`.
    output_keys: dict[int, str] = field(default_factory=dict)

    def with_views(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        def made(view: ViewOutput) -> Tensor:
            return functools.reduce(lambda x, op: op(x), view.ops, (inputs if view.is_of_input else outputs)[view.base])

        return [made(self.views[number]) if number in self.views else x for number, x in enumerate(outputs)]

    @property
    def takes_shards(self) -> bool:
        return any(x.form in (Form.SHARD, Form.CACHE) for x in self.inputs)

    @property
    def is_dynamos(self) -> bool:
        """Whether the graph can be called just as Dynamo calls it."""
        changes_outputs = self.shards or self.masks or self.logits or self.views or self.output_keys
        return all(x.form is Form.PLAIN for x in self.inputs) and not changes_outputs
