"""Brings each tensor to its consumers: across IPUs by copies, and across stages by stashes."""

from __future__ import annotations

from dataclasses import replace

from popart.array import Array, fmod, positions, take, where
from popart.plugin import (
    INT32,
    RESERVED_PREFIXES,
    Graph,
    Placement,
    Plan,
    PopartError,
    TensorType,
    Value,
    transform,
)
from popart_transforms.editing import accumulate, identity
from popart_transforms.placement import place_the_rest, uses_virtual_graphs


@transform("Copies", after=["Patterns", "Recomputation"])
def connect_places(graph: Graph, plan: Plan) -> None:
    if not uses_virtual_graphs(plan):
        return
    for name in plan.anchors.keys() & graph.tensors.keys():
        graph.anchor(name)
    graph.remove_dead(graph.nodes)
    place_the_rest(graph, plan)
    router = _Router(graph, plan)
    for node in graph.nodes:
        for index, value in enumerate(node.inputs):
            if value and (near := router.bring(value, node.placement)) is not value:
                graph.set_input(node, index, near)


class _Router:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        self._graph, self._pipelined = graph, plan.pipelined
        self._made: dict[tuple[Value, int | None, int | None, bool], Value] = {}
        self._indexes: dict[int, Value] = {}
        repeated = [x.placement for x in graph.nodes if not x.placement.per_update]
        self._stages = {
            x.pipeline_stage or 0: Placement(x.virtual_graph, x.pipeline_stage) for x in repeated
        }
        # An input or a weight is kept where it is first needed.
        self._homes: dict[Value, Placement] = {}
        weights = [each.value for each in graph.variables.values() if each.is_weight]
        for value in (*graph.inputs.values(), *weights):
            if places := [node.placement for node in value.consumers]:
                self._homes[value] = min(places, key=lambda x: (x.per_update, self._stage(x)))
        if plan.pipelined:
            self._check_statistics()

    def _stage(self, place: Placement) -> int:
        return (place.pipeline_stage or 0) if self._pipelined else 0

    def _check_statistics(self) -> None:
        for each in self._graph.variables.values():
            root = each.value.following or each.updated
            last = root.value.producer if root else None
            first = self._homes.get(each.value)
            if not last or not first or last.placement.per_update:
                continue
            if len(stages := {self._stage(first), self._stage(last.placement)}) > 1:
                raise PopartError(f"{each.value} can change in one pipeline stage, got {stages}")

    def bring(self, value: Value, place: Placement) -> Value:
        home = value.producer.placement if value.producer else self._homes.get(value)
        if home is None:  # Constants, hyperparameters and counters are wherever they are needed.
            return value
        # A weight is the same for every micro-batch, and an update waits for all stages.
        is_steady = place.per_update or value.name in self._graph.variables
        start, end = self._stage(home), self._stage(place)
        if home.virtual_graph == place.virtual_graph and (is_steady or end - start <= 1):
            return value
        if is_steady or end <= start:
            return self._copy(value, replace(place, virtual_graph=home.virtual_graph), place)
        if home.virtual_graph == place.virtual_graph:
            return self._stash(value, start, end)
        for stage in range(start, end):
            # A stage with no ops of its own only passes the tensor on.
            source = self._stages.setdefault(stage, replace(home, pipeline_stage=stage))
            value = self._copy(value, source, self._stages.get(stage + 1, source))
        return value

    def _copy(self, value: Value, source: Placement, target: Placement) -> Value:
        key = value, target.virtual_graph, source.pipeline_stage, source.per_update
        if key not in self._made:
            name = f"{value.name}_c{target.virtual_graph}"
            moves = source.virtual_graph != target.virtual_graph
            node = identity(self._graph, "IpuCopy" if moves else "Identity", value, name, source)
            node.annotations |= {
                "__sourceIpus": source.virtual_graph,
                "__destIpu": target.virtual_graph,
            }
            self._made[key] = node.outputs[0]
        return self._made[key]

    def _stash(self, value: Value, start: int, end: int) -> Value:
        """A ring with room for the micro-batches that are between the two stages at one time."""
        key, size, graph = (value, None, end, False), end - start, self._graph

        def stash(ring: Array, x: Array, index: Array) -> Array:
            return where(positions(ring, 0, INT32) == fmod(index, size), x, ring)

        if key not in self._made:
            name = RESERVED_PREFIXES["Stashed"] + value.name
            _, ring = accumulate(
                graph,
                f"{name}_{end}" if name in graph.tensors else name,
                TensorType((size, *value.shape), value.dtype),
                stash,
                [value, self._index(start)],
                self._stages[start],
                op_type="Stash",
            )
            self._made[key] = graph.apply(
                "Restore",
                lambda ring, index: take(ring, fmod(index, size)),
                [ring, self._index(end)],
                outputs=[RESERVED_PREFIXES["Restored"] + value.name],
                placement=self._stages[end],
            )
        return self._made[key]

    def _index(self, stage: int) -> Value:
        """The number of the micro-batch that a stage is working on."""
        if stage not in self._indexes:
            named = f"{RESERVED_PREFIXES['Index']}_PStage{stage}", TensorType((), INT32)
            self._indexes[stage], _ = accumulate(
                self._graph, *named, lambda x: x + 1, [], self._stages[stage], op_type="Increment"
            )
        return self._indexes[stage]
