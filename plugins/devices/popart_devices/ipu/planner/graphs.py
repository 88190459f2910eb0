"""Maps a whole step: its loops, its stages, and all that enters or leaves an IPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from popart import primitives as p
from popart.plugin import RESERVED_PREFIXES, Graph, Node, Plan, PopartError, Value, is_float
from popart_devices.ipu.chips import Chip
from popart_devices.ipu.planner.partition import ceiling
from popart_devices.ipu.planner.primitives import NodeMapper, width_of
from popart_devices.ipu.planner.settings import choices_for, is_off_chip
from popart_devices.ipu.planner.steps import Emitter, Mapped
from popart_devices.ipu.planner.tensors import Tensor, copied, fresh
from popart_devices.ipu.simulator import Instruction, Kind

# These free their operand, so they run as soon as it exists.
_EAGER = {"Accumulate", "Stash"}
# How many times a collective goes round the ring of replicas. The others move nothing.
_LAPS = {"ReplicatedAllReduce": 2, "ReplicatedReduceScatter": 1, "ReplicatedAllGather": 1}


def map_graph(graph: Graph, plan: Plan, chip: Chip) -> Mapped:
    """One replica's program. The others run the same one at the same time."""
    io_tiles = plan.options.get("numIOTiles", 0)
    if not 0 <= io_tiles < chip.tiles:
        raise PopartError(f"numIOTiles must be from 0 to {chip.tiles - 1}, got {io_tiles}")
    return _GraphMapper(graph, plan, replace(chip, tiles=chip.tiles - io_tiles)).run()


def _ordered(graph: Graph) -> list[Node]:
    ranks: dict[Node, tuple[int, int]] = {}
    for index, node in enumerate(graph.nodes):
        ready = max((ranks[x.producer][0] for x in node.operands if x.producer), default=index)
        ranks[node] = ready if node.op_type in _EAGER else index, index
    return sorted(ranks, key=ranks.__getitem__)


class _GraphMapper:
    def __init__(self, graph: Graph, plan: Plan, chip: Chip) -> None:
        self._graph, self._plan, self._emitter = graph, plan, Emitter(chip)
        self._placed = getattr(plan.options.get("virtualGraphMode"), "name", "") in (
            "Manual",
            "Auto",
        )
        self._overlaps = int(bool(plan.options.get("numIOTiles")))
        self._made: dict[Value, Tensor] = {}
        self._sources: dict[tuple[Value, int], Tensor] = {}
        roots = [(x.updated, x.value) for x in graph.variables.values()]
        roots += [(x.following, x) for x in graph.tensors.values()]
        # For each value that is the next version of some state, that state.
        self._replaces = {root.value: state for root, state in roots if root}
        self._returned: defaultdict[Value, list[str]] = defaultdict(list)
        for name, anchor in ({} if plan.synthetic else plan.anchors).items():
            self._returned[graph.anchors[name].value].append(anchor.kind)
        self._after_step: list[Tensor] = []

    def run(self) -> Mapped:
        plan, emitter, nodes = self._plan, self._emitter, _ordered(self._graph)
        batches, count = plan.batches_per_step, plan.micro_batches
        if plan.pipelined and plan.optimizer is None:
            batches, count = 1, batches
        once = [x for x in nodes if x.placement.per_update and (count > 1 or plan.pipelined)]
        stages: defaultdict[int, list[Node]] = defaultdict(list)
        for node in (x for x in nodes if not (once and x.placement.per_update)):
            stages[(node.placement.pipeline_stage or 0) if plan.pipelined else 0].append(node)
        with emitter.block(Kind.REPEAT, batches, -1):
            with emitter.block(Kind.PIPELINE if plan.pipelined else Kind.REPEAT, count, -1):
                for stage in range(max(stages, default=0) + 1):
                    with self._section(stages[stage]):
                        self._stream_inputs(stages[stage], is_first=not stage)
                        for node in stages[stage]:
                            self._map(node)
            emitter.section += 1
            for node in once:
                self._map(node)
        emitter.node = None
        for tensor in self._after_step:
            self._to_host(tensor)
        ipus = 1 + max((each.ipu for each in emitter.buffers), default=0)
        ipus = max([ipus, *(1 + self._ipu(node) for node in nodes)])
        return emitter.finish(ipus, plan.options.get("enableOutlining", True))

    @contextmanager
    def _section(self, nodes: Sequence[Node]) -> Iterator[None]:
        self._emitter.section += 1
        if self._plan.pipelined:
            with self._emitter.block(Kind.STAGE, 0, self._ipu(nodes[0]) if nodes else 0):
                yield
        else:
            yield

    def _ipu(self, node: Node) -> int:
        return (node.placement.virtual_graph or 0) if self._placed else 0

    def _stream_inputs(self, nodes: Sequence[Node], is_first: bool) -> None:
        inputs, emitter = self._graph.inputs, self._emitter
        wanted = {(x, self._ipu(node)) for node in nodes for x in node.operands if x.name in inputs}
        wanted.update((x, 0) for x in self._returned if is_first and not x.producer)
        for value, emitter.ipu in sorted(wanted, key=lambda x: (x[0].name, x[1])):
            emitter.node = None
            tensor = self._read(value)
            if value in self._returned:
                self._return(value, tensor)

    def _read(self, value: Value) -> Tensor:
        if value.producer:
            return self._made[value]
        emitter, key = self._emitter, (value, self._emitter.ipu)
        if key in self._sources:
            return self._sources[key]
        variable = self._graph.variables.get(value.name)
        is_weight = value.constant is not None or bool(variable and variable.is_weight)
        tensor = self._stored(value, value.type.size, is_weight)
        if value.name in self._graph.inputs:
            emitter.transfer("host stream", Kind.HOST, tensor.buffers[0], self._overlaps)
        elif is_off_chip(value, self._graph, self._plan):
            emitter.transfer("streaming memory", Kind.REMOTE, tensor.buffers[0])
            return tensor
        else:
            tensor.buffers[0].always_live = True
        self._sources[key] = tensor
        return tensor

    def _stored(self, value: Value, size: int, is_weight: bool = False) -> Tensor:
        width = width_of(value.dtype)
        buffer = self._emitter.buffer(self._emitter.linear(size, width), value.name)
        return Tensor(value.shape, width, (buffer,), size, is_weight=is_weight)

    def _map(self, node: Node) -> None:
        emitter = self._emitter
        emitter.node, emitter.ipu = node, self._ipu(node)
        known = len(emitter.buffers)
        if node.op_type == "ShardLoad":
            results = [self._shard(node)]
        else:
            results = self._results(node, list(map(self._read, node.operands)))
        made = set(emitter.buffers[known:])
        for value, tensor in zip(node.outputs, results, strict=True):
            own = [x for x in tensor.buffers if x in made and x.name.startswith("temporary")]
            for buffer in own:
                buffer.name = value.name
            if state := self._replaces.get(value):
                if is_off_chip(state, self._graph, self._plan):
                    for buffer in tensor.buffers:
                        emitter.transfer("streaming memory", Kind.REMOTE, buffer)
                elif home := self._sources.get((state, emitter.ipu)):
                    # It is written over the old version, and so takes no memory of its own.
                    for buffer in own:
                        buffer.spread = buffer.spread._replace(total=0)
                    tensor = home
            self._made[value] = tensor
            if value in self._returned:
                self._return(value, tensor)

    def _results(self, node: Node, operands: list[Tensor]) -> list[Tensor]:
        emitter, first = self._emitter, node.outputs[0]
        if node.op_type == "IpuCopy":
            source, emitter.ipu = emitter.ipu, node.annotations["__destIpu"]
            result = self._stored(first, first.type.size)
            link = Instruction(Kind.LINK, source, emitter.ipu, result.spread.total)
            emitter.add("link", link, (*operands[0].buffers, *result.buffers))
            return [replace(result, mapping=operands[0].mapping, grain=operands[0].grain)]
        if node.op_type == "Stash":
            copied(emitter, operands[1], operands[1].mapping, operands[1].grain)
            return [operands[0]]
        if node.exchange:
            return [self._collective(node, operands[0])]
        floats = [x for x in (*node.operands, first) if is_float(x.dtype) and x.type.size > 1]
        mapper = NodeMapper(
            emitter,
            choices_for(node, self._graph, self._plan),
            is_half=bool(floats) and all(x.dtype.itemsize <= 2 for x in floats),
            is_random=any(x.name == RESERVED_PREFIXES["RandomSeed"] for x in node.operands),
        )
        # An IPU does not check indices, and computes only the results that are used.
        pairs = list(zip(node.program.outputs, node.outputs, strict=True))
        used = tuple(var for var, value in pairs if value.is_used)
        program = p.prune(replace(node.program, outputs=used), keep_checks=False)
        results = iter(mapper.run(program, operands))
        return [next(results) if x.is_used else Tensor(x.shape, 1) for x in node.outputs]

    def _shard(self, node: Node) -> Tensor:
        """A replica stores only its own piece of sharded state."""
        whole, [piece], emitter = node.operands[0], node.outputs, self._emitter
        variable = self._graph.variables.get(whole.name)
        if not variable or not variable.owner:
            return replace(self._read(whole), shape=piece.shape, stored=piece.type.size)
        tensor = self._stored(piece, piece.type.size)
        tensor.buffers[0].name = whole.name
        if is_off_chip(whole, self._graph, self._plan):
            emitter.transfer("streaming memory", Kind.REMOTE, tensor.buffers[0])
        else:
            tensor.buffers[0].always_live = True
            self._sources[whole, emitter.ipu] = tensor
        return tensor

    def _collective(self, node: Node, x: Tensor) -> Tensor:
        emitter, replicas, [output] = self._emitter, self._plan.replicas, node.outputs
        laps = _LAPS.get(node.op_type, 0)
        if not laps or replicas == 1:
            return replace(x, shape=output.shape)
        result = fresh(emitter, Tensor(output.shape, x.width))
        piece = ceiling(max(x.size, result.size) * x.width, replicas)
        ring = Instruction(Kind.COLLECTIVE, emitter.ipu, laps * (replicas - 1), piece)
        emitter.add("collective", ring, (*x.buffers, *result.buffers)).in_place = True
        return result

    def _return(self, value: Value, tensor: Tensor) -> None:
        for kind in self._returned[value]:
            if kind in ("All", "EveryN"):
                self._to_host(tensor)
            else:
                kept = copied(self._emitter, tensor, tensor.mapping, tensor.grain)
                kept.buffers[0].name, kept.buffers[0].always_live = value.name, True
                self._after_step.append(kept)

    def _to_host(self, x: Tensor) -> None:
        ipu = x.buffers[0].ipu if x.buffers else self._emitter.ipu
        stream = Instruction(Kind.HOST, ipu, self._overlaps, x.size * x.width)
        self._emitter.add("host stream", stream, x.buffers)
