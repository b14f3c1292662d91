"""What a sharded tensor shares with its aliases: its shard, where that came from, and any full copy."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from cp_compile.comm.checksum import checksums
from cp_compile.comm.group import Group
from cp_compile.ir.convention import BoundaryShard
from cp_compile.ir.layout import Shard
from cp_compile.ir.sizes import unexpanded

#: Plain operands that a lineage keeps alive. More are replaced by their checksums.
_MOST_OPERANDS = 32


class Lineage(NamedTuple):
    """The eager ops that made a shard. They communicate nothing, so the ranks compare them when they next do."""

    history: int = 0  # a hash. It is 0 for a graph's own output
    operands: tuple[Tensor, ...] = ()  # the plain tensors that went in

    @staticmethod
    def after(op: int, sources: Sequence[AnyContents], plain: Iterable[Tensor] = ()) -> Lineage:
        """Of the result of the op with that fingerprint."""
        history = op
        operands: dict[int, Tensor] = {}
        for contents in sources:
            lineage = contents.lineage
            history = hash((history, zlib.crc32(contents.identity.encode()), lineage.history))
            operands.update((id(x), x) for x in lineage.operands)
        lineage = Lineage(history, (*operands.values(), *map(Tensor.detach, plain)))
        if len(lineage.operands) > _MOST_OPERANDS:
            return Lineage(hash((history, *(int(checksums([x])) for x in lineage._readable_operands()))))
        return lineage

    def compared(self) -> Lineage:
        """Once the ranks have agreed on it, it need keep nothing alive."""
        return Lineage(self.history)

    def facts(self, name: str = "") -> dict[tuple[Any, ...], Any]:
        """For an `Agreement`."""
        tensors = {("operand", "of an eager op", name, i): x for i, x in enumerate(self._readable_operands())}
        return {("operand", "of an eager op", name): self.history, **tensors} if self.history else {}

    def _readable_operands(self) -> list[Tensor]:
        """Each without its broadcasts. FSDP2 may have freed some."""
        return [unexpanded(x) for x in self.operands if x.untyped_storage().nbytes()]


@dataclass(eq=False)
class Room:
    """A buffer whose first `used` entries along `dim` never change, so that any number of shards may view them."""

    buffer: Tensor
    dim: int
    used: int

    def follows(self, local: Tensor, count: int) -> bool:
        """Whether there are `count` free entries right behind `local`."""
        start = self.used - local.shape[self.dim]
        if start < 0 or self.used + count > self.buffer.shape[self.dim]:
            return False
        return local.is_set_to(self.buffer.narrow(self.dim, start, self.used - start))


@dataclass(eq=False)
class Contents:
    data: Tensor  # this rank's shard, or the full tensor once `is_materialized`
    boundary: BoundaryShard
    group: Group
    identity: str  # of the graph's output that it comes from. It is the same on all ranks
    timeout: float | None  # of a gather that nobody asked for. None leaves it to the watchdog
    is_materialized: bool = False
    gathered: Tensor | None = None
    lent: int | None = None
    #: None stands for the layout that `boundary` has between graphs.
    shard: Shard | None = None
    lineage: Lineage = Lineage()
    #: Whether a view holds a full copy of its own, which a write to the shard would leave stale.
    has_gathered_view: bool = False
    #: Whether `data` is a copy that no graph has saved, in the tensor's own order of dimensions.
    is_writable: bool = False
    #: Whether eager ops take it as a plain tensor, since no other rank has a part of it.
    is_whole: bool = False
    #: Whether it holds keys or values for later calls. Its shard's size and strides then change from rank to rank.
    is_cache: bool = False
    #: Of a cache, the buffer that `data` views.
    room: Room | None = None

    @property
    def like(self) -> Tensor:
        return self.data

    @property
    def stored(self) -> Tensor:
        """What Dynamo sees of it."""
        return self.data

    def flatten(self) -> tuple[list[str], Any]:
        """For Dynamo. The metadata holds no length, so one graph serves all. It ends with a subclass's own."""
        return ["_stored"], (self.boundary, self.group, self.is_materialized, None)

    def free_copy(self) -> Contents | None:
        """A copy that costs nothing, as of a value that is yet to be computed."""
        return None

    @staticmethod
    def derived(source: AnyContents, data: Tensor, shard: Shard, lineage: Lineage) -> Contents:
        """For what an eager op has computed from `source`."""
        boundary = BoundaryShard(shard.dim, shard.outer)
        contents = Contents(data, boundary, source.group, source.identity, source.timeout, shard=shard, lineage=lineage)
        contents.is_cache = source.is_cache
        return contents


class View(NamedTuple):
    """One result of a view op, as a function of its operand."""

    op: int  # a fingerprint
    of_full: Callable[[Tensor], Tensor]
    #: Both are None if the ranks each hold all of the view, as they do of one token.
    of_local: Callable[[Tensor], Tensor] | None
    shard: Shard | None


class ViewContents:
    """Those of a view. It reads through to its `base`, a sharded tensor, whatever becomes of that."""

    is_whole = False
    stored: Any = Contents.stored
    flatten: Any = Contents.flatten

    def __init__(self, base: Any, view: View, like: Tensor) -> None:
        self.base, self._view, self.like, self.shard = base, view, like, view.shard
        self._of: AnyContents = base._contents
        self.group, self.identity, self.timeout = self._of.group, self._of.identity, self._of.timeout
        self.is_cache = self._of.is_cache
        self.boundary = BoundaryShard(view.shard.dim, view.shard.outer) if view.shard else BoundaryShard(0)
        self._gathered: Tensor | None = None
        self._local: tuple[Tensor, Tensor] | None = None  # the base's shard, and its view

    @property
    def is_materialized(self) -> bool:
        return self.shard is None or self._of.is_materialized

    @property
    def lineage(self) -> Lineage:
        return Lineage.after(self._view.op, [self._of])

    @property
    def gathered(self) -> Tensor | None:
        source = self._of.data if self._of.is_materialized else self._of.gathered
        return self._gathered if source is None else self._view.of_full(source)

    @gathered.setter
    def gathered(self, full_tensor: Tensor | None) -> None:
        self._gathered = full_tensor
        self.base._root()._contents.has_gathered_view = True

    @property
    def data(self) -> Any:
        if self._view.of_local is None or self._of.is_materialized:
            return self.gathered
        source = self._of.data
        if self._local is None or self._local[0] is not source:
            self._local = source, self._view.of_local(source)
        return self._local[1]


AnyContents = Contents | ViewContents
