"""Maps contractions and convolutions: rearrange, exchange, multiply, and add up the partials."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from math import prod

from popart import primitives as p
from popart.plugin import Shape
from popart_devices.ipu.planner.partition import LOAD_BYTES, Partition, Product, ceiling, partition
from popart_devices.ipu.planner.steps import Emitter, uniform
from popart_devices.ipu.planner.tensors import Tensor, copied, fresh, grain_axis, stride
from popart_devices.ipu.simulator import Kind, Spread

PRODUCTS = p.CONTRACT, p.CONVOLVE, p.CONVOLVE_INPUT_GRADIENT, p.CONVOLVE_WEIGHT_GRADIENT
MULTIPLY = "multiply"


@dataclass(frozen=True)
class Choices:
    """What the user has said about one op."""

    proportion: float
    half_partials: bool


@dataclass(frozen=True)
class _Form:
    """One way to see an equation as a `Product`."""

    product: Product
    summed: tuple[Sequence[int], Sequence[int]]
    """For each operand, the axes of which one has to be contiguous."""
    grain_axis: int | None
    """The result's contiguous axis."""
    expands: bool = False
    """Whether the taps are first copied out into channels."""


def _contraction_forms(each: p.Equation, operands: Sequence[Tensor], base: Product) -> list[_Form]:
    left, right, result = (each.parameters[key] for key in ("left", "right", "result"))
    sizes = dict(zip((*left, *right), (*operands[0].shape, *operands[1].shape), strict=True))
    summed = tuple([i for i, x in enumerate(side) if x not in result] for side in (left, right))
    forms = []
    for streamed, held, operand in ((left, right, operands[1]), (right, left, operands[0])):
        columns = [x for x in result if x not in streamed]
        product = replace(
            base,
            groups=prod(sizes[x] for x in result if x in left and x in right),
            rows=prod(sizes[x] for x in result if x not in held),
            depth=prod(sizes[x] for x in left if x not in result),
            columns=prod(sizes[x] for x in columns),
            resident=operand.is_weight,
        )
        grain = result.index(columns[-1]) if columns else None
        forms.append(_Form(product, (summed[0], summed[1]), grain))
    # A weight is what the matrix unit holds.
    return [form for form in forms if form.product.resident] or forms


def _convolution_forms(each: p.Equation, operands: Sequence[Tensor], base: Product) -> list[_Form]:
    geometry: p.Convolution = each.parameters["geometry"]
    channels, filters = geometry.weight[1], geometry.weight[0] // geometry.groups
    taps, places = prod(geometry.kernel), geometry.output[0] * prod(geometry.output[2:])
    base = replace(base, groups=geometry.groups)
    if each.primitive is p.CONVOLVE_WEIGHT_GRADIENT:
        across = [0, *range(2, len(geometry.input))]
        product = replace(base, rows=channels * taps, depth=places, columns=filters)
        return [_Form(product, (across, across), 1)]
    is_forward = each.primitive is p.CONVOLVE
    depth, columns = (channels, filters) if is_forward else (filters, channels)
    base = replace(base, rows=places, columns=columns, resident=operands[1].is_weight)
    summed = [1], [int(is_forward)]
    direct = _Form(replace(base, depth=depth, taps=taps, spatial=len(geometry.kernel)), summed, 1)
    expanded = _Form(replace(base, depth=depth * taps), summed, 1, expands=True)
    return [direct, expanded] if taps > 1 else [direct]


def _rearranged(emitter: Emitter, x: Tensor, axes: Sequence[int]) -> Tensor:
    axis = grain_axis(x)
    wide = [each for each in axes if x.shape[each] > 1]
    if axis is None or axis in axes or not wide:
        return x
    return copied(emitter, x, x.mapping, stride(x.shape, wide[-1]))


def map_product(
    emitter: Emitter, each: p.Equation, operands: Sequence[Tensor], width: int, choices: Choices
) -> Tensor:
    """`width` is that of the result's elements. The operands have one width."""
    chip, shape = emitter.chip, each.outputs[0].shape
    partial_width = 2 if choices.half_partials and width == 2 else max(width, 4)
    base = Product(1, 1, 1, 1, operands[0].width, partial_width)
    find = _contraction_forms if each.primitive is p.CONTRACT else _convolution_forms
    plans: Mapping[int, tuple[_Form, Partition]] = {
        index: (form, partition(form.product, chip, choices.proportion))
        for index, form in enumerate(find(each, operands, base))
    }
    form, plan = min(plans.values(), key=lambda x: x[1].cycles + _expansion(*x) * x[1].rounds)
    operands = [_rearranged(emitter, *pair) for pair in zip(operands, form.summed, strict=True)]
    grain = None if form.grain_axis is None else stride(shape, form.grain_axis)
    result = fresh(emitter, Tensor(shape, width, mapping=_mapping(shape, plan), grain=grain))
    used = Spread(0, 1, plan.tiles)
    scratch = emitter.buffer(uniform(used, plan.temporary_bytes))
    uses = [*operands[0].buffers, *operands[1].buffers, scratch, *result.buffers]
    sent = max((x.spread for x in operands), key=lambda x: x.total)
    sent = uniform(sent, min(sent.each / plan.rounds, plan.received))

    serial = plan.rounds > 1
    if serial:
        emitter.superstep("slice", uses)
    with emitter.block(Kind.REPEAT, plan.rounds, emitter.ipu) if serial else nullcontext():
        setup = uniform(used, chip.overheads.setup)
        emitter.superstep("operands", uses, setup, sent, uniform(used, plan.received))
        if form.expands:
            emitter.superstep("expand", uses, emitter.work(used, _expansion(form, plan)))
        emitter.superstep(MULTIPLY, uses, uniform(used, plan.multiply))
        summing = emitter.work(used, plan.partial_bytes / LOAD_BYTES)
        partials = uniform(used, plan.partial_bytes)
        if plan.depth > 1 and not plan.serial_depth:
            emitter.superstep("add partials", uses, summing, partials, partials)
        elif partial_width != width and not serial:
            emitter.superstep("cast", uses, summing)
        if serial:
            emitter.superstep("update", uses, summing)
    if plan.depth > 1 and plan.serial_depth:
        emitter.superstep("add partials", uses, summing, partials, partials)
    elif serial:
        emitter.superstep("slice", uses)
    return result


def _expansion(form: _Form, plan: Partition) -> float:
    """Cycles to copy a tile's windows out. They are short runs, so each takes two accesses."""
    product = form.product
    elements = ceiling(product.rows, plan.rows) * ceiling(product.depth, plan.depth)
    return float(2 * form.expands * elements * product.width / LOAD_BYTES)


def _mapping(shape: Shape, plan: Partition) -> tuple[int, ...]:
    return prod(shape), plan.groups, plan.rows, plan.depth, plan.columns
