"""Clipping by norm, which ties the updates of several weights together."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import reduce

from popart import names
from popart.array import sqrt
from popart.definitions.optimizer import ClipNorm
from popart.errors import not_found
from popart.ir.graph import Graph
from popart.ir.nodes import Value
from popart.tensor_type import FLOAT64, TensorType


@dataclass(eq=False)
class ClipGroup:
    """`norm` stands in for the group's norm until every weight has added its square."""

    max_norm: float
    norm: Value = field(default_factory=lambda: Value(names.GLOBAL_NORM, TensorType((), FLOAT64)))
    squares: list[Value] = field(default_factory=list)

    def finish(self, graph: Graph) -> None:
        if self.squares and (last := self.squares[-1].producer):
            norm = graph.apply(
                "GlobalNorm",
                lambda *squares: sqrt(reduce(operator.add, squares)),
                self.squares,
                outputs=[names.GLOBAL_NORM],
                placement=last.placement,
            )
            graph.replace(self.norm, norm)


def clip_groups(settings: Sequence[ClipNorm], weights: Collection[str]) -> dict[str, ClipGroup]:
    """The group of each weight that is in one."""
    groups = {}
    for each in settings:
        group = ClipGroup(each.max_norm)
        for name in weights if each.weights is None else each.weights:
            if name not in weights:
                raise not_found("weight to clip", name, weights)
            groups[name] = group
    return groups
