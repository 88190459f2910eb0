"""Works back from each tensor's first consumer to the memory order that would suit it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from popart import primitives as p
from popart.plugin import Shape, StepProgram
from popart_devices.cpu.expressions import POSITIONS
from popart_devices.cpu.lowering.tensors import dense


class Wish(NamedTuple):
    order: Shape
    """The dimensions, outermost first."""
    firm: bool = True
    """Whether it is worth changing the innermost dimension for, which takes a transpose."""


_VIEWS = (p.RESHAPE, p.TRANSPOSE, p.SLICE, p.CONVERT)


def find_wishes(step: StepProgram, pinned: Mapping[str, Shape]) -> dict[p.Var, Wish]:
    """Every state tensor gets a wish. `pinned` are orders that other programs already rely on."""
    program = step.program
    state = dict(zip(step.state, program.inputs, strict=False))
    orders = dict(pinned)
    wishes: dict[p.Var, Wish] = {}
    # The first round finds the weights' orders. The second hands those on, through the updates,
    # to the optimizer's state, and the third to whatever is computed from that state alone.
    for _ in range(3 if step.updated else 1):
        wishes = {
            output: Wish(orders[name])
            for name, output in zip(step.updated, program.outputs, strict=False)
            if name in orders
        }
        _propagate(program, wishes, set(state.values()))
        found = {name: wishes[var] for name, var in state.items() if var in wishes}
        orders = {name: wish.order for name, wish in found.items() if wish.firm} | orders
    for name, var in state.items():
        wishes[var] = Wish(orders.get(name, tuple(range(len(var.shape)))))
    return wishes


def _propagate(program: p.Program, wishes: dict[p.Var, Wish], given: Collection[p.Var]) -> None:
    """`given` are the inputs that are state, whose order is ours to choose."""
    lasting = set(given)
    for equation in program.equations:
        lasting.update(var for var in equation.inputs if var.value is not None)
        if equation.primitive in _VIEWS and equation.inputs[0] in lasting:
            lasting.update(equation.outputs)
    for equation in reversed(program.equations):
        if equation.primitive is p.LOOP:
            _through_loop(equation, wishes, lasting)
        elif len(equation.outputs) == 1 and equation.outputs[0].type.size:
            for position, var in enumerate(equation.inputs):
                if len(var.shape) > 1 and var.type.size:
                    wish = _wish(
                        equation, position, wishes.get(equation.outputs[0]), var in lasting
                    )
                    if wish and (wish.firm or not wishes.get(var, wish).firm):
                        wishes[var] = wish


def _through_loop(loop: p.Equation, wishes: dict[p.Var, Wish], lasting: set[p.Var]) -> None:
    body, carries = loop.parameters["body"], loop.parameters["carries"]
    for inner, outer in zip(body.outputs[:carries], loop.outputs, strict=False):
        if outer in wishes:
            wishes[inner] = wishes[outer]
    pairs = zip(body.inputs, loop.inputs, strict=True)
    whole = [(inner, outer) for inner, outer in pairs if inner.shape == outer.shape]
    _propagate(body, wishes, [inner for inner, outer in whole if outer in lasting])
    wishes.update((outer, wishes[inner]) for inner, outer in whole if inner in wishes)


def _wish(equation: p.Equation, position: int, wish: Wish | None, lasts: bool) -> Wish | None:
    primitive, parameters = equation.primitive, equation.parameters
    shape, result = equation.inputs[position].shape, equation.outputs[0].shape
    natural = tuple(range(len(shape)))
    if primitive is p.CONTRACT:
        wide = [label for label, size in zip(parameters["result"], result, strict=True) if size > 1]
        own, other = parameters["left"], parameters["right"]
        own, other = (other, own) if position else (own, other)
        # The result's last dimension will run along the vector lanes.
        if wide and wide[-1] in own and (lasts or wide[-1] in other):
            return Wish(tuple(sorted(natural, key=lambda axis: own[axis] == wide[-1])))
        return None
    if primitive is p.GATHER:
        return Wish(natural) if lasts and not position else None
    if primitive is p.RESHAPE:
        if wish is None and sum(size > 1 for size in result) < sum(size > 1 for size in shape):
            return Wish(natural, firm=False)
        before = wish and dense(POSITIONS, result, wish.order).reshape(shape)
        if wish and before and all(len(each) < 2 for each in before.dimensions):
            strides = iter(before.access.strides)
            keys = [-next(strides) if size > 1 else -float("inf") for size in shape]
            return wish._replace(order=tuple(sorted(natural, key=keys.__getitem__)))
        return None
    if wish is None:
        return None
    if primitive is p.TRANSPOSE:
        return wish._replace(order=tuple(parameters["order"][axis] for axis in wish.order))
    if primitive is p.WINDOWS:
        return wish._replace(order=tuple(axis for axis in wish.order if axis < len(shape)))
    same_order = primitive.elementwise or primitive in (p.SLICE, p.CONCATENATE, p.PAD)
    return wish if same_order else None
