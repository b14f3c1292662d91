"""The three products of attention where each query has a list of keys. Each costs what is listed."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from cp_compile.compat.tensors import products_with_rows


class KeyLists:
    """`index` has a row for each query, with -1 in the places that are not used. Their weights must be zero."""

    def __init__(self, index: Tensor, keys: int) -> None:
        self.index, self.is_unused, self._keys = index.clamp_min(0).contiguous(), index < 0, keys

    def products(self, by_query: Tensor, by_key: Tensor) -> Tensor:
        """For each entry of the lists."""
        return products_with_rows(by_query, by_key, self.index)

    def sum_by_query(self, weights: Tensor, by_key: Tensor) -> Tensor:
        return F.embedding_bag(self.index, by_key, mode="sum", per_sample_weights=weights)

    def sum_by_key(self, weights: Tensor, by_query: Tensor) -> Tensor:
        order, queries, starts = self._transposed
        weights = weights.flatten().index_select(0, order)
        return F.embedding_bag(queries, by_query, starts, mode="sum", per_sample_weights=weights)

    @functools.cached_property
    def _transposed(self) -> tuple[Tensor, Tensor, Tensor]:
        """The entries in the order of their keys, the query of each, and where each key's begin."""
        keys, order = self.index.flatten().sort(stable=True)
        starts = torch.searchsorted(keys, torch.arange(self._keys, dtype=keys.dtype, device=keys.device))
        return order, order // self.index.shape[1], starts
