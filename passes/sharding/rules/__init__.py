"""The sharding rules, by family of ops. Importing a family enters its rules in the table."""

import dataclasses

import torch
from torch.fx import Node

from cp_compile.compat.tensors import OpOverload, schema_of
from cp_compile.passes.nodes import packet
from cp_compile.passes.sharding.rule import RULES, Rule
from cp_compile.passes.sharding.rules import (
    attention,
    batched,
    convolutions,
    cuts,
    indexing,
    lookups,
    markers,
    opaque,
    pointwise,
    products,
    recurrences,
    reductions,
    tiled,
    views,
)

__all__ = [
    "attention",
    "batched",
    "convolutions",
    "cuts",
    "indexing",
    "lookups",
    "markers",
    "opaque",
    "products",
    "recurrences",
    "reductions",
    "tiled",
    "views",
]


def rule_for(node: Node) -> Rule:
    op = node.target
    if not isinstance(op, OpOverload):
        return Rule()
    found = RULES.get(op.name()) or RULES.get(op) or RULES.get(packet(node)) or Rule()
    if schema_of(op).is_mutable or torch.Tag.nondeterministic_seeded in op.tags:
        return dataclasses.replace(found, follow=None)
    if found.follow is None and torch.Tag.pointwise in op.tags:
        return dataclasses.replace(found, follow=pointwise.pointwise)
    return found
