"""Applies patterns, and folds constants, until nothing changes."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from popart.definitions.op import AnyOp
from popart.definitions.passes import Pattern
from popart.errors import PopartError, blame, not_found
from popart.ir.graph import Graph
from popart.ir.nodes import Node, Value
from popart.registry import registry
from popart.tensor_type import NDArray

EXCLUDED_PATTERNS = "__exclude_patterns"

# Patterns that undo each other would never stop; no honest set needs this many for each node.
_REWRITES_PER_NODE = 100


class Rewriter:
    """A pattern's only way to edit the graph. What it adds is placed like the matched node."""

    def __init__(self, graph: Graph, node: Node) -> None:
        self.graph = graph
        self._node = node
        self.added: list[Node] = []
        self.renamed: list[Value] = []

    def add(self, op: AnyOp | str, inputs: Sequence[Value | None], **attrs: Any) -> Value:
        """Add a node, and return its first output."""
        matched = self._node
        node = self.graph.add_node(
            op, inputs, attrs, name=matched.name, placement=matched.placement
        )
        node.annotations = dict(matched.annotations)
        self.added.append(node)
        self.renamed += node.outputs
        return node.outputs[0]

    def constant(self, data: NDArray) -> Value:
        return self.graph.add_constant(data)

    def taking_name(self, value: Value) -> Value:
        """Let an existing node's output take the name of the one it replaces, as new ones do."""
        if value.producer is not None and not value.roots:
            self.renamed.append(value)
        return value


def select_patterns(names: Collection[str] | None) -> list[Pattern]:
    known = registry.patterns()
    for name in set(names or ()) - known.keys():
        raise not_found("pattern", name, known)
    return [
        each for each in known.values() if (each.default if names is None else each.name in names)
    ]


def apply_patterns(graph: Graph, patterns: Iterable[Pattern]) -> None:
    by_root = defaultdict(list)
    for pattern in patterns:
        for root in pattern.roots:
            by_root[root].append(pattern)
    pending = deque(graph.nodes)
    budget = _REWRITES_PER_NODE * (len(pending) + 1)
    while pending:
        node = pending.popleft()
        if node not in graph or node.exchange:
            continue
        consumers = [consumer for value in node.outputs for consumer in value.consumers]
        if graph.fold(node):
            pending.extend(consumers)
            continue
        for pattern in by_root.get(node.op_type, ()):
            if pattern.name in node.annotations.get(EXCLUDED_PATTERNS, ()):
                continue
            with blame(f"pattern {pattern.name!r} on {node}"):
                added = _try(graph, pattern, node)
                if added is not None and (budget := budget - 1) < 0:
                    raise PopartError("the patterns keep undoing one another")
            if added is not None:
                pending.extend([*added, *consumers])
                break


def _try(graph: Graph, pattern: Pattern, node: Node) -> list[Node] | None:
    """The nodes that the pattern added, or None if it did not match."""
    rewriter = Rewriter(graph, node)
    result = pattern.function(node, rewriter)
    if result is None:
        graph.remove_dead(rewriter.added)
        return None
    replacements = [result] if isinstance(result, Value) else list(result)
    if len(replacements) != len(node.outputs):
        raise PopartError(f"needs {len(node.outputs)} replacement(s), got {len(replacements)}")
    for old, new in zip(node.outputs, replacements, strict=True):
        graph.replace(old, new)
        if new in rewriter.renamed:
            rewriter.renamed.remove(new)
            graph.swap_names(old, new)
    graph.remove_dead([*rewriter.added, node])
    return rewriter.added
