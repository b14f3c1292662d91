"""Evens out a list of rows among the ranks, for work that treats each row alone."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cp_compile.comm import collectives
from cp_compile.comm.group import Group

#: Rows stay where they are unless the busiest rank has this many times the mean.
_IMBALANCE = 1.05


class Loan:
    """Ranks with more rows than the mean lend their last ones to those with fewer. Every rank must make one."""

    def __init__(self, group: Group, count: int) -> None:
        self._group = group
        counts = np.array(collectives.all_gather_numbers(group, [count])()[0] if group.size > 1 else [count])
        share = math.ceil(counts.mean())
        surplus = (counts - share).clip(0) * (counts.max() > _IMBALANCE * share + 1)
        room = (share - counts).clip(0)
        ends = np.minimum(surplus.cumsum()[:, None], room.cumsum())
        starts = np.maximum((surplus.cumsum() - surplus)[:, None], room.cumsum() - room)
        #: By lender and borrower.
        self._moved = (ends - starts).clip(0)

    def lend(self, matrices: Sequence[Tensor]) -> list[Tensor]:
        """The rows that this rank is to work on."""
        return self._move(matrices, self._moved)

    def take_back(self, matrices: Sequence[Tensor]) -> list[Tensor]:
        """From results for those, the results for its own."""
        return self._move(matrices, self._moved.T)

    def _move(self, matrices: Sequence[Tensor], moved: np.ndarray) -> list[Tensor]:
        if not (moved.any() and matrices):
            return list(matrices)
        sent, expected = moved[self._group.rank], moved[:, self._group.rank]
        kept, widths = len(matrices[0]) - int(sent.sum()), [x.shape[1] * x.element_size() for x in matrices]
        records = torch.cat([_dense(x[kept:]).view(torch.uint8) for x in matrices], 1)
        sizes = ((counts * sum(widths)).tolist() for counts in (sent, expected))
        arrived = collectives.exchange_bytes(self._group, records.flatten(), *sizes)()
        fields = arrived.view(int(expected.sum()), sum(widths)).split(widths, 1)
        return [torch.cat([x[:kept], _dense(field).view(x.dtype)]) for x, field in zip(matrices, fields)]


def _dense(x: Tensor) -> Tensor:
    """A copy that can be viewed as another type, whatever its sizes."""
    return x.new_empty(x.shape).copy_(x)
