"""A result that comes in pieces, from kernels and from other ranks."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cp_compile.kernels import copies
from cp_compile.kernels.wire import Field, Payload, Piece

#: Terms that wait before one kernel combines them. More would save memory traffic, and cost memory.
PENDING = 4


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def tokens_major(shape: Sequence[int], field: Field, device: torch.device) -> Tensor:
    """An empty ``(B, H, S, ...)`` tensor stored as ``(B, S, H, ...)``, as projections want it.

    One with a single number for each row is contiguous, as flash kernels want their lse.
    """
    batch, heads, tokens = shape[:3]
    if not field.shape:
        return torch.empty((batch, heads, tokens), dtype=field.dtype, device=device)
    return torch.empty((batch, tokens, heads, *field.shape), dtype=field.dtype, device=device).transpose(1, 2)


def _is_tokens_major(x: Tensor) -> bool:
    return (x if x.ndim == 3 else x.transpose(1, 2)).is_contiguous()


class Accumulator:
    """The sum of its terms, with the batch, heads and rows of `like`. If it `merges`, they are attention's out and lse.

    A single piece that covers everything is the result, with no copy. Terms are combined in at least float32.
    A kernel that works in place rounds once for each visit, so a total that `is_long` stays in float32 for it.
    """

    def __init__(self, like: Tensor, fields: tuple[Field, ...], merges: bool = False, is_long: bool = False) -> None:
        self.shape, self.device = like.shape[:3], like.device
        self.fields, self.merges, self._is_long = fields, merges, is_long
        self._pieces: list[Piece] = []
        self._payloads: list[Payload] = []
        self._filled_heads = 0

    @staticmethod
    def attention(q: Tensor, width: int, is_long: bool = False) -> Accumulator:
        return Accumulator(q, (Field((width,), q.dtype), Field((), statistics_dtype(q.dtype))), True, is_long)

    @staticmethod
    def gradients(*tensors: Tensor, is_long: bool = False) -> Accumulator:
        return Accumulator(tensors[0], tuple(map(Field.of, tensors)), False, is_long)

    @staticmethod
    def starting_from(x: Tensor) -> Accumulator:
        total = Accumulator.gradients(x)
        total.add(Piece([x]))
        return total

    def add(self, term: Piece | Payload) -> None:
        """The total takes over the term's memory, and may write to it."""
        if isinstance(term, Payload) and not len(term.packing.runs):
            return
        if len(self._pieces) + len(self._payloads) == PENDING:
            self._fold(is_wide=True, any_layout=True)
        if isinstance(term, Piece):
            self._pieces.append(term)
        else:
            self._payloads.append(term)

    def take_heads(self, heads: slice, part: Accumulator) -> None:
        """Move in the total of some heads. Heads come in order, and those that come again are added up."""
        if part.shape == self.shape and not self._filled_heads:
            self._pieces, self._payloads = part._pieces, part._payloads
        elif part.shape == self.shape:
            self.add(Piece(part.current()))
        else:
            if not self._pieces:
                self._pieces = [Piece([tokens_major(self.shape, field, self.device) for field in self.fields])]
            write = Tensor.add_ if heads.start < self._filled_heads else Tensor.copy_
            for whole, x in zip(self._pieces[0].tensors, part.current()):
                write(whole[:, heads], x)
        self._filled_heads = heads.stop
        part._pieces, part._payloads = [], []

    def in_place(self) -> tuple[Sequence[Tensor], bool]:
        """The tensors that a kernel adds its term to, and whether they hold anything. If not, it must fill them."""
        if self._pieces or self._payloads:
            return self._fold(self._is_long, any_layout=False), True
        tensors = [tokens_major(self.shape, field, self.device) for field in self._fields(self._is_long)]
        self._pieces = [Piece(tensors)]
        return tensors, False

    def current(self) -> Sequence[Tensor]:
        """The tensors, in whichever float type and layout costs least."""
        return (self._is_settled() and self._covering()) or self._fold(is_wide=False, any_layout=True)

    def result(self) -> Sequence[Tensor]:
        """The tensors, of the types in `fields` and as `tokens_major` lays them out."""
        return self._fold(is_wide=False, any_layout=False)

    def _fields(self, is_wide: bool) -> Sequence[Field]:
        return [Field(shape, statistics_dtype(dtype)) for shape, dtype in self.fields] if is_wide else self.fields

    def _is_settled(self) -> bool:
        return len(self._pieces) == 1 and not self._payloads

    def _covering(self) -> Sequence[Tensor]:
        """The first piece, if it covers everything."""
        first = self._pieces[0].tensors if self._pieces else ()
        return first if first and first[0].shape[:3] == self.shape else ()

    def _fold(self, is_wide: bool, any_layout: bool) -> Sequence[Tensor]:
        covering, targets = self._covering(), []
        is_done = bool(covering) and self._is_settled()
        for number, field in enumerate(self._fields(is_wide)):
            is_reused = bool(covering) and covering[number].dtype == field.dtype
            is_reused = is_reused and (any_layout or _is_tokens_major(covering[number]))
            targets.append(covering[number] if is_reused else tokens_major(self.shape, field, self.device))
            is_done &= is_reused
        if not is_done:
            copies.combine(targets, self._pieces, self._payloads, self.merges)
        self._pieces, self._payloads = [Piece(targets)], []
        return targets
