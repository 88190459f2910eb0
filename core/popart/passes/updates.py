"""Runs an optimizer's rule for each weight, turning each assignment into a node."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np
import numpy.typing as npt

from popart import names
from popart.array import Array, Operand, asarray, maximum
from popart.array.tracing import Trace, tracing
from popart.definitions.op import Op
from popart.definitions.optimizer import ACCUMULATOR_TYPE, CLIP_NORMS, Hyperparameter, Optimizer
from popart.errors import PopartError, blame, not_found
from popart.ir.graph import Graph
from popart.ir.nodes import Placement, Value
from popart.passes.clipping import ClipGroup, clip_groups
from popart.passes.hyperparameters import hyperparameter_name, loss_scale_name, scalar
from popart.primitives import Program, Var, prune
from popart.tensor_type import FLOAT32, FLOAT64, Shape, is_half


class Step:
    """One weight's update, as an optimizer's rule sees it."""

    def __init__(
        self, graph: Graph, trace: Trace, name: str, gradient: Value, group: ClipGroup | None
    ) -> None:
        self._graph, self._trace, self._group = graph, trace, group
        self._values: dict[Var, Value] = {}
        self._variables: dict[Var, str] = {}
        placement = gradient.producer.placement if gradient.producer else Placement()
        self._placement = replace(placement, per_update=True)
        self.name = name
        """The weight's name."""
        self.weight = self._read_variable(name)
        self.unclipped = self.read(gradient)
        """`grad` before clipping, for a rule that has something to add before it calls `clip`."""

    @cached_property
    def grad(self) -> Array:
        """The gradient, with any loss scaling divided out; float32 for a half-precision weight."""
        return self.clip(self.unclipped)

    def clip(self, gradient: Array) -> Array:
        """Scale `gradient` along with the others of its group, if the weight is in one."""
        if (group := self._group) is None:
            return gradient
        # In float64 the squares of exploding gradients, the very ones to clip, stay finite.
        square = self.compute((gradient.astype(FLOAT64) ** 2).sum(), op_type="ReduceSumSquare")
        group.squares.append(self._values[square.var])
        factor = group.max_norm / maximum(self.read(group.norm), group.max_norm)
        return gradient * factor.astype(gradient.dtype)

    def read(self, value: Value) -> Array:
        """Any tensor of the graph."""
        var = Var(value.type)
        self._values[var] = value
        return Array(var)

    def _read_variable(self, name: str) -> Array:
        array = self.read(self._graph.variables[name].value)
        self._variables[array.var] = name
        return array

    def state(
        self,
        prefix: str,
        *,
        shape: Shape | None = None,
        dtype: npt.DTypeLike | None = None,
        initial: Operand = 0,
    ) -> Array:
        """The variable `prefix + weight name`, by default shaped like the weight.

        It is float32 for a half-precision weight. `initial` may be computed from the weight and
        the hyperparameters.
        """
        default = FLOAT32 if is_half(self.weight.dtype) else self.weight.dtype
        program, inputs = self._slice(asarray(initial, default if dtype is None else dtype))
        if unknown := [value for value in inputs if value.name not in self._graph.variables]:
            raise PopartError(f"the initial value of {prefix!r} cannot depend on {unknown[0]}")
        [data] = program.evaluate([self._graph.variables[each.name].initial for each in inputs])
        data = np.broadcast_to(data, self.weight.shape if shape is None else shape)
        self._graph.variable(prefix + self.name, data, owner=self.name)
        return self._read_variable(prefix + self.name)

    def compute(self, result: Array, *, op_type: str, name: str = "") -> Array:
        """Make `result` the output of a node of its own."""
        program, inputs = self._slice(result)
        node = self._graph.add_program(
            op_type, program, inputs, outputs=[name], placement=self._placement
        )
        return self.read(node.outputs[0])

    def assign(self, target: Array, result: Operand, *, op_type: str, name: str = "") -> Array:
        """Make `result` the next version of the weight or of a state, and return that version."""
        if target.var not in self._variables:
            raise PopartError("can assign only to the latest version of the weight or of a state")
        variable = self._variables.pop(target.var)
        if not name:
            name = names.UPDATED_VARIABLE + variable if variable == self.name else f"{variable}__t"
        result = asarray(result, target.dtype).broadcast_to(target.shape)
        program, inputs = self._slice(result, first=[target.var])
        # The version that is consumed is input 0, read or not, as it is in PopART's update ops.
        op = Op.from_program(op_type, program)
        node = self._graph.add_node(op, inputs, outputs=[name], placement=self._placement)
        self._graph.update(variable, node.outputs[0])
        updated = self.read(node.outputs[0])
        self._variables[updated.var] = variable
        return updated

    def _slice(self, result: Array, first: Iterable[Var] = ()) -> tuple[Program, list[Value]]:
        """The part of the trace that computes `result`, and the graph's values that it reads."""
        whole = prune(Program((), tuple(self._trace.equations), (result.var,)))
        read = [var for var in self._values if var in whole.read_variables]
        inputs = tuple(dict.fromkeys([*first, *read]))
        return Program(inputs, whole.equations, whole.outputs), [self._values[x] for x in inputs]


def add_updates(graph: Graph, optimizer: Optimizer) -> None:
    weights = [name for name, variable in graph.variables.items() if variable.is_weight]
    for name in optimizer.specific.keys() - weights:
        raise not_found("weight", name, weights)
    groups = clip_groups(optimizer.settings.get(CLIP_NORMS, ()), dict.fromkeys(weights))
    # In the order in which gradients become ready, so that each is used up at once.
    order = {node: index for index, node in enumerate(graph.nodes)}
    ready = {
        n: order[r.value.producer] if r.value.producer else 0 for n, r in graph.gradients.items()
    }
    for name in sorted(ready, key=ready.__getitem__):
        root = graph.gradients.pop(name)
        with blame(f"optimizer {optimizer.rule.name!r} on {name!r}"), tracing() as trace:
            _update(graph, optimizer, Step(graph, trace, name, root.value, groups.get(name)))
        root.release()
    for group in dict.fromkeys(groups.values()):
        group.finish(graph)


def _update(graph: Graph, optimizer: Optimizer, step: Step) -> None:
    def read(name: str, given: Hyperparameter) -> Array:
        data = scalar(given)
        return asarray(data) if given.constant else step.read(graph.variable(name, data))

    weight = graph.variables[step.name].value
    gradient = step.unclipped.astype(FLOAT32) if is_half(step.unclipped.dtype) else step.unclipped
    unscale = 1 / read(loss_scale_name(graph), optimizer.loss_scaling)
    step.unclipped = gradient * unscale.astype(gradient.dtype)
    hyperparameters = {
        key: read(hyperparameter_name(optimizer, key, weight), given)
        for key, given in optimizer.values_for(step.name).items()
    }
    shared = CLIP_NORMS, ACCUMULATOR_TYPE
    settings = {key: each for key, each in optimizer.settings.items() if key not in shared}
    optimizer.rule.function(step, **hyperparameters, **settings)
