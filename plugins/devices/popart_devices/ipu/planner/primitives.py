"""Maps the primitives of one node. Its elementwise operations fuse, as they do in PopLibs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from math import log2, prod

from popart import primitives as p
from popart.plugin import FLOAT32, DType, is_float
from popart_devices.ipu.planner.partition import LOAD_BYTES, ceiling, fan_ins
from popart_devices.ipu.planner.products import PRODUCTS, Choices, map_product
from popart_devices.ipu.planner.steps import Emitter, uniform
from popart_devices.ipu.planner.tensors import ROWS, Tensor, copied, fresh, grain_axis, viewed
from popart_devices.ipu.simulator import NOTHING, Kind, Spread

# PopLibs' estimates of a tile's cycles per element, for float16 and for float32. It lists only the
# first of each group.
_CYCLES = {
    each: cycles
    for group, cycles in (
        ((p.MAXIMUM, p.MINIMUM), (1, 1.5)),
        ((p.DIVIDE, p.REMAINDER), (5.25, 5)),
        ((p.SQRT,), (5.75, 5)),
        ((p.EXP, p.LOG, p.EXPM1, p.LOG1P), (1, 3)),
        ((p.TANH,), (1, 6)),
        ((p.LOGISTIC,), (1.5, 6)),
        ((p.ERF, p.SIN, p.COS, p.ATAN2), (13, 41)),
        ((p.POWER,), (325, 312)),
    )
    for each in group
}
_SIMPLE = 0.75, 1.5
# Inside a fused expression an operation needs no loads or stores, only its one vector instruction.
_FUSED_SHARE = 1 / 3


def width_of(dtype: DType) -> int:
    """The IPU narrows 64-bit types to 32 bits."""
    return min(dtype.itemsize, 4)


@dataclass
class NodeMapper:
    emitter: Emitter
    choices: Choices
    is_half: bool
    """The node's program computes float16 in float32, where an IPU stays in float16."""
    is_random: bool
    """Its unsigned arithmetic is a hash, where an IPU has a generator in hardware."""
    _computed: dict[Tensor, Tensor] = field(default_factory=dict)
    _in_rows: dict[Tensor, Tensor] = field(default_factory=dict)

    def run(self, program: p.Program, arguments: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(program.inputs, arguments, strict=True))

        def read(var: p.Var) -> Tensor:
            if var not in values:
                values[var] = Tensor(var.shape, self._width(var))
                if var.type.size > p.SMALL_CONSTANT:
                    values[var] = fresh(self.emitter, values[var])
                    values[var].buffers[0].always_live = True
            tensor = self._computed.get(values[var], values[var])
            return self._in_rows.get(tensor, tensor)

        for each in program.equations:
            if each.primitive is p.LOOP or each.primitive is p.HOST_CALL:
                operands = [self.computed(read(var)) for var in each.inputs]
                call = self._loop if each.primitive is p.LOOP else self._host_call
                values.update(zip(each.outputs, call(each, operands), strict=True))
            elif each.outputs:
                values[each.outputs[0]] = self._map(each, list(map(read, each.inputs)))
        return [self.computed(read(var)) for var in program.outputs]

    def _width(self, var: p.Var) -> int:
        return 2 if self.is_half and var.dtype == FLOAT32 else width_of(var.dtype)

    def _map(self, each: p.Equation, operands: list[Tensor]) -> Tensor:
        primitive, result = each.primitive, each.outputs[0]
        blank = Tensor(result.shape, self._width(result))
        if primitive is p.IOTA or not all(x.type.size for x in (result, *each.inputs[:1])):
            return blank
        if primitive.elementwise:
            return self._elementwise(each, operands, blank)
        if primitive in (p.RESHAPE, p.BARRIER):
            return replace(operands[0], shape=result.shape)
        if primitive is p.REDUCE:
            return self._reduce(self.computed(operands[0]), each.parameters["axes"], blank)
        operands = list(map(self.computed, operands))
        if primitive in PRODUCTS:
            width = max(x.width for x in operands)
            if width == 1 and not (self.emitter.chip.quarter_flops and is_float(result.dtype)):
                width = max(blank.width, 2)
            operands = [self._widened(x, width) for x in operands]
            return map_product(self.emitter, each, operands, blank.width, self.choices)
        if primitive in (p.TRANSPOSE, p.BROADCAST, p.SLICE, p.PAD):
            return viewed(operands[0], result.shape, each.parameters.get("order"))
        if primitive is p.WINDOWS:
            return viewed(operands[0], result.shape)
        return self._moving(each, operands, blank)

    def _elementwise(self, each: p.Equation, operands: Sequence[Tensor], blank: Tensor) -> Tensor:
        result = each.outputs[0]
        lead = max(operands, key=lambda x: (x.stored, x.mapping is not None))
        if each.primitive is p.CONVERT and is_float(result.dtype):
            # 8-bit floats stay as they are stored until something computes on them.
            is_quarter = lead.width == 1 and each.inputs[0].dtype.name.startswith("float8")
            if is_quarter or (lead.width <= blank.width <= 2 and is_float(each.inputs[0].dtype)):
                return lead
        pending = {key: x for operand in operands for key, x in operand.pending.items()}
        fetched = {key: x for operand in operands for key, x in operand.fetched.items()}
        is_wide = max(blank.width, *(x.width for x in operands if x.stored > 1 or x is lead)) > 2
        if self.is_random and result.dtype.kind == "u":
            pending["random"] = _SIMPLE[0]
        else:
            pending[each] = _CYCLES.get(each.primitive, _SIMPLE)[is_wide]
        for x in operands:
            if x.stored == lead.stored and x.mapping not in (None, lead.mapping):
                fetched[x.buffers] = x.width
            elif 1 < x.stored < lead.stored:
                fetched[x.buffers] = x.width * x.stored / lead.stored
        buffers = tuple(dict.fromkeys(buffer for x in operands for buffer in x.buffers))
        return replace(
            lead, width=blank.width, buffers=buffers, is_weight=False, pending=pending,
            fetched=fetched,
        )  # fmt: skip

    def computed(self, x: Tensor) -> Tensor:
        if x.pending and x not in self._computed:
            result = self._computed[x] = fresh(self.emitter, x)
            where = result.spread
            elements = min(where.each, where.total) / x.width
            *others, dearest = sorted(x.pending.values())
            cycles = dearest + sum(c * _FUSED_SHARE if c <= _SIMPLE[1] else c for c in others)
            moved = uniform(where, elements * sum(x.fetched.values()))
            work = self.emitter.work(where, elements * cycles)
            uses = *x.buffers, *result.buffers
            self.emitter.superstep("elementwise", uses, work, moved, moved).in_place = True
        return self._computed.get(x, x)

    def _widened(self, x: Tensor, width: int) -> Tensor:
        if x.width >= width:
            return x
        wide = self.computed(replace(x, width=width, pending={"cast": _SIMPLE[0]}))
        return replace(wide, is_weight=x.is_weight)

    def _reduce(self, x: Tensor, axes: Sequence[int], blank: Tensor) -> Tensor:
        """On each tile, and then in stages across the tiles that hold parts of one result."""
        emitter, tiles, outputs = self.emitter, self.emitter.chip.tiles, blank.size
        trailing = prod(x.shape[min(axes, default=0) :]) * outputs == x.size
        is_local = trailing and 8 * outputs >= tiles
        if is_local and x.stored == x.size and x.mapping not in (None, ROWS):
            self._in_rows[x] = copied(emitter, x, ROWS, x.grain)
            x = self._in_rows[x]
        where = emitter.linear(x.size, x.width)._replace(first=x.spread.first)
        elements = ceiling(x.size, where.reach)
        if is_local:
            where = Spread(where.first, 1, min(outputs, tiles))
            elements = ceiling(outputs, tiles) * (x.size // outputs)
        layout = replace(viewed(x, blank.shape), width=blank.width, mapping=None)
        result = fresh(emitter, layout if grain_axis(x) not in axes else blank)
        uses = [*x.buffers, *result.buffers]
        # Windows overlap, so a tile first takes its neighbours' edges.
        edges = x.spread if is_local and x.stored < x.size else NOTHING
        work = emitter.work(where, elements * x.width / LOAD_BYTES)
        emitter.superstep("reduce", uses, work, edges, edges)
        # A tile holds a patch, which is about as long in the reduced axes as in the others.
        held = min(outputs, max(ceiling(outputs, where.reach), round(elements**0.5)))
        partials = outputs if is_local else held * where.reach
        for fan_in in fan_ins(ceiling(partials, outputs), outputs, tiles):
            sent = uniform(where, 4 * ceiling(partials, where.reach))
            partials = max(ceiling(partials, fan_in), outputs)
            where = Spread(where.first, 1, min(partials, tiles))
            received = uniform(where, 4 * fan_in * ceiling(partials, tiles))
            work = emitter.work(where, received.each / 4)
            stage = [*result.buffers, emitter.buffer(received)]
            emitter.superstep("reduce across tiles", stage, work, sent, received)
        return result

    def _moving(self, each: p.Equation, operands: Sequence[Tensor], blank: Tensor) -> Tensor:
        """Indexing, joining, scans and sorts: an exchange, and some passes over the elements."""
        primitive, lead = each.primitive, operands[0]
        mapping: Hashable = lead.mapping if primitive is p.SCATTER else ROWS
        result = fresh(self.emitter, replace(blank, mapping=mapping))
        size = max(blank.size, lead.size) if primitive is p.OVERLAP_ADD else blank.size
        size = operands[2].size if primitive is p.SCATTER else size
        moved = self.emitter.linear(size, blank.width)
        length = lead.shape[each.parameters.get("axis", 0)]
        passes = {p.CONCATENATE: 0.125, p.SCAN: 1, p.ARGSORT: 6 * log2(length + 1)}
        cycles = moved.each * passes.get(primitive, 0.5) + result.spread.each / LOAD_BYTES
        uses = [buffer for x in (*operands, result) for buffer in x.buffers]
        work = self.emitter.work(result.spread, cycles)
        step = self.emitter.superstep(primitive.name, uses, work, moved, moved)
        step.in_place = primitive is p.SCATTER
        return result

    def _loop(self, each: p.Equation, operands: Sequence[Tensor]) -> list[Tensor]:
        """A guarded loop is charged for all of its iterations."""
        emitter, body = self.emitter, each.parameters["body"]
        results = [fresh(emitter, Tensor(x.shape, self._width(x))) for x in each.outputs]
        uses = [buffer for x in (*operands, *results) for buffer in x.buffers]
        arguments = [
            x if x.shape == var.shape else Tensor(var.shape, x.width, x.buffers, var.type.size)
            for x, var in zip(operands, body.inputs, strict=True)
        ]
        emitter.superstep("loop", uses)
        if each.parameters["length"]:
            with emitter.block(Kind.REPEAT, each.parameters["length"], emitter.ipu):
                inner = replace(self, _computed={}, _in_rows={})
                for x in inner.run(body, arguments):
                    copied(emitter, x, ROWS, x.grain)
        emitter.superstep("loop", uses)
        return results

    def _host_call(self, each: p.Equation, operands: Sequence[Tensor]) -> list[Tensor]:
        """The transfers are counted, and the host's own time is not."""
        results = [fresh(self.emitter, Tensor(x.shape, width_of(x.dtype))) for x in each.outputs]
        for buffer in (buffer for x in (*operands, *results) for buffer in x.buffers):
            self.emitter.transfer("host call", Kind.HOST, buffer)
        return results
