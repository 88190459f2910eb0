"""Checks that each tensor is defined once, and puts the nodes in an order that can be run."""

from __future__ import annotations

import copy
import heapq
from collections import defaultdict

import onnx

from popart.errors import PopartError, quoted
from popart.onnx_io.protos import Nodes, describe, given_names, reads, subgraphs


def sort_nodes(graph: Nodes, outer: tuple[set[str], ...] = ()) -> None:
    """Put each node after those that it reads, moving as few as possible. Subgraphs too."""
    given = {"", *given_names(graph)}
    nodes, makers = list(graph.node), dict[str, int]()
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in given or name in makers:
                raise PopartError(f"the tensor {name!r} is defined twice")
            makers[name] = index
    visible = (given.union(makers), *outer)
    readers, waiting = defaultdict(list), []
    for index, node in enumerate(nodes):
        for subgraph in subgraphs(node):
            sort_nodes(subgraph, visible)
        needed = reads(node)
        if missing := [name for name in needed if not any(name in each for each in visible)]:
            raise PopartError(f"{describe(node)} reads {quoted(missing)}, which nothing defines")
        sources = {makers[name] for name in needed if name in makers}
        waiting.append(len(sources))
        for source in sources:
            readers[source].append(index)
    ready, order = [index for index, number in enumerate(waiting) if not number], []
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers[order[-1]]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if stuck := [describe(node) for node, number in zip(nodes, waiting, strict=True) if number]:
        raise PopartError(f"the graph has a cycle among: {', '.join(stuck[:10])}")
    if order != sorted(order):
        ordered: list[onnx.NodeProto] = [copy.deepcopy(nodes[index]) for index in order]
        del graph.node[:]
        graph.node.extend(ordered)
