"""Core's passes, and the order in which they and the plugins' transforms run."""

from __future__ import annotations

import logging
import warnings
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from popart import names
from popart.array import full
from popart.definitions.optimizer import Hyperparameter
from popart.definitions.passes import Transform
from popart.errors import PopartError, PopartWarning, not_found
from popart.ir.graph import Graph
from popart.ir.nodes import Placement, Root, Value
from popart.passes.autodiff import differentiate, gradient_or_zeros, trace_flow
from popart.passes.hyperparameters import loss_scale_name, scalar
from popart.passes.patterns import apply_patterns, select_patterns
from popart.passes.updates import add_updates
from popart.plan import Plan
from popart.registry import registry
from popart.tensor_type import is_float


def _differentiated(plan: Plan) -> list[str]:
    """The tensors whose gradients are anchored."""
    anchored = (name for name in plan.anchors if name.startswith(names.GRADIENT))
    return [name.removeprefix(names.GRADIENT) for name in anchored]


def _objective(graph: Graph, plan: Plan) -> None:
    if plan.extend:
        plan.extend(graph)
    graph.unfold(filter(None, map(graph.tensors.get, _differentiated(plan))))
    if plan.loss is not None:
        loss = graph.tensor(plan.loss)
        if loss.type.size != 1 or not is_float(loss.dtype):
            raise PopartError(f"the loss must be a single floating-point number, got {loss}")
        graph.loss = Root(loss)
    for name in plan.anchors.keys() & graph.tensors.keys():
        graph.anchor(name)


def _forward_patterns(graph: Graph, plan: Plan) -> None:
    # A rewrite keeps a tensor's value but not its gradient, which depends on what reads it.
    sources = map(graph.tensor, _differentiated(plan))
    if not any(value.producer or value.constant is not None for value in sources):
        _patterns(graph, plan)


def _autodiff(graph: Graph, plan: Plan) -> None:
    anchored = [graph.tensor(name) for name in _differentiated(plan)]
    if graph.loss is None:
        if anchored:
            raise PopartError(f"the gradient of {anchored[0]} is anchored, but there is no loss")
        return
    loss = graph.loss.value
    weights = [graph.variables[name].value for name in _trained(graph, plan, loss)]
    flow = trace_flow(graph, loss, {*weights, *anchored})
    gradients = differentiate(graph, flow, loss, _loss_gradient(graph, plan, loss))
    for value in anchored:
        if value in flow.blocked:
            raise PopartError(f"{value} has no gradient, because {flow.blocked[value]} has none")
        if not is_float(value.dtype):
            raise PopartError(f"only floating-point tensors have gradients, got {value}")
        graph.anchor(names.GRADIENT + value.name, gradient_or_zeros(graph, gradients, value))
    for value in weights:
        if value in flow.blocked:
            message = (
                f"the weight {value.name!r} is not trained: {flow.blocked[value]} has no gradient"
            )
            warnings.warn(message, PopartWarning, stacklevel=2)
        elif value in flow.reaching:
            graph.gradients[value.name] = Root(gradient_or_zeros(graph, gradients, value))


def _trained(graph: Graph, plan: Plan, loss: Value) -> list[str]:
    if plan.optimizer is None:
        return []
    if plan.trained:
        return list(plan.trained(graph, loss))
    weights = (each for each in graph.variables.values() if each.is_weight and not each.updated)
    return [each.value.name for each in weights if not is_setting(each.value)]


def is_setting(value: Value) -> bool:
    """Whether the ops that use a value all declare it a statistic or a setting."""
    uses, found = list(value.uses), []
    while uses:
        node, index = uses.pop()
        if node.op_type == "Identity":
            uses += node.outputs[0].uses
        else:
            parameter = node.op.signature.array_names[index : index + 1]
            found.append(not set(parameter).isdisjoint(node.op.settings))
    return bool(found) and all(found)


def _loss_gradient(graph: Graph, plan: Plan, loss: Value) -> Value:
    scale = plan.optimizer.loss_scaling if plan.optimizer else Hyperparameter(1.0)
    name = names.GRADIENT + loss.name
    if scale.constant:
        return graph.add_constant(scalar(scale).astype(loss.dtype).reshape(loss.shape), name)
    return graph.apply(
        "LossGrad",
        lambda x: full(loss.shape, x, loss.dtype),
        [graph.variable(loss_scale_name(graph), scalar(scale))],
        outputs=[name],
        placement=loss.producer.placement if loss.producer else Placement(),
    )


def _optimizer(graph: Graph, plan: Plan) -> None:
    if plan.optimizer:
        add_updates(graph, plan.optimizer)
    for name in plan.anchors.keys() & graph.tensors.keys():
        graph.anchor(name)


def _patterns(graph: Graph, plan: Plan) -> None:
    apply_patterns(graph, select_patterns(plan.patterns))


def _prune(graph: Graph, plan: Plan) -> None:
    for name in plan.anchors:
        graph.anchor(name)
        variable, latest = graph.variables.get(name), graph.tensors[name].following
        if variable and plan.micro_batches == 1:
            latest = variable.updated
        if latest and plan.anchors_follow_updates:
            graph.anchors[name].release()
            graph.anchors[name] = Root(latest.value)
    graph.prune()


_CORE_PASSES = [
    Transform("Objective", _objective),
    Transform("ForwardPatterns", _forward_patterns),
    Transform("Autodiff", _autodiff),
    Transform("Optimizer", _optimizer),
    Transform("Patterns", _patterns),
    Transform("Prune", _prune),
]


def ordered_passes() -> list[Transform]:
    """Every pass. Where the declared order leaves a choice, names decide."""
    plugins = registry.transforms()
    passes = {each.name: each for each in _CORE_PASSES}
    for name in passes.keys() & plugins.keys():
        raise PopartError(f"a plugin's transform has the name of core's pass {name!r}")
    passes |= plugins
    edges = [(first.name, second.name) for first, second in pairwise(_CORE_PASSES)]
    for each in plugins.values():
        edges += [(earlier, each.name) for earlier in ("Objective", *each.after)]
        edges += [(each.name, later) for later in (*each.before, "Prune")]
    sorter: TopologicalSorter[str] = TopologicalSorter()
    for earlier, later in edges:
        for name in {earlier, later} - passes.keys():
            raise not_found("pass", name, passes)
        sorter.add(later, earlier)
    try:
        return [passes[name] for name in sorter.static_order()]
    except CycleError as error:
        raise PopartError(f"no order suits these passes: {' < '.join(error.args[1])}") from None


def run_passes(graph: Graph, plan: Plan) -> None:
    for each in ordered_passes():
        logging.getLogger("popart.ir").debug("Running the pass %s", each.name)
        each.function(graph, plan)
