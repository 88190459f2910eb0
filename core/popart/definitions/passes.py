"""Patterns, which rewrite locally, and transforms, which rewrite the whole graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from popart.ir.graph import Graph
    from popart.ir.nodes import Node, Value
    from popart.passes.patterns import Rewriter
    from popart.plan import Plan

PatternFunction: TypeAlias = Callable[["Node", "Rewriter"], "Value | Sequence[Value] | None"]
TransformFunction: TypeAlias = Callable[["Graph", "Plan"], None]


@dataclass(frozen=True)
class Pattern:
    name: str
    roots: tuple[str, ...]
    function: PatternFunction
    default: bool


def pattern(
    name: str, *, root: str | Sequence[str], default: bool = True
) -> Callable[[PatternFunction], Pattern]:
    """Define a rewrite of nodes whose op type is in `root`.

    The function returns the values that replace the node's outputs, or None to leave it alone.
    The driver carries over placement and anchored names, and removes dead nodes.
    """
    roots = (root,) if isinstance(root, str) else tuple(root)
    return lambda function: Pattern(name, roots, function, default)


@dataclass(frozen=True)
class Transform:
    name: str
    function: TransformFunction
    after: tuple[str, ...] = ()
    before: tuple[str, ...] = ()
    options: tuple[str, ...] = ()


def transform(
    name: str, *, after: Sequence[str] = (), before: Sequence[str] = (), options: Sequence[str] = ()
) -> Callable[[TransformFunction], Transform]:
    """Define a pass that edits the graph in place.

    `after` and `before` name other transforms, or core's own passes: Objective, ForwardPatterns,
    Autodiff, Optimizer, Patterns and Prune. `options` are the session options that it serves.
    """
    return lambda function: Transform(name, function, tuple(after), tuple(before), tuple(options))
