"""Automatic loss scaling: a factor on the loss scale keeps half-precision gradients in range."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from popart.array import Array, asarray, maximum, minimum, stack, where
from popart.plugin import (
    FLOAT32,
    GRADIENT,
    LOSS_SCALE_FACTOR,
    RESERVED_PREFIXES,
    Graph,
    Node,
    Plan,
    PopartError,
    Root,
    Value,
    is_half,
    transform,
)
from popart_transforms.editing import (
    backward_nodes,
    limits_of,
    once,
    placement_of,
    repoint,
    widened,
)

# How many gradient elements are near overflow, and how many there are. The two numbers go along
# with the weights' gradients, and so are added up over micro-batches, replicas and ranks.
_COUNTS = RESERVED_PREFIXES["AutomaticLossScale"]
_AGE, _FINITE = f"{LOSS_SCALE_FACTOR}_age", f"{LOSS_SCALE_FACTOR}_finite"
_FINAL = "finalLossScale"
# Gradients that are always zero, or never finite, would otherwise drive the factor out of range.
_LIMIT = 2.0**24


def _settings(plan: Plan) -> Any:
    settings = plan.options.get("automaticLossScalingSettings")
    return settings if settings and settings.enabled else None


@transform(
    "LossScaleTracking",
    after=["Autodiff"],
    before=["Accumulation"],
    options=["automaticLossScalingSettings"],
)
def track(graph: Graph, plan: Plan) -> None:
    if not (settings := _settings(plan)):
        return
    _check(settings, plan)
    nodes = graph.nodes
    backward = backward_nodes(nodes)
    tracked = _tracked(graph, [node for node in nodes if node in backward], settings)
    if not tracked or not graph.gradients:
        return
    assert graph.loss is not None
    loss = graph.loss.value
    seed = graph.tensor(GRADIENT + loss.name)
    factor = graph.variable(
        LOSS_SCALE_FACTOR, np.ones((), FLOAT32), owner=next(iter(graph.gradients))
    )
    # Taken before it is rounded: a scale too large for the loss's type must be able to come down.
    assert plan.optimizer is not None
    fixed = np.array(plan.optimizer.loss_scaling.value, FLOAT32)
    scale = seed.producer.operands[0] if seed.producer else graph.add_constant(fixed)
    apply = partial(graph.apply, placement=placement_of(loss))
    final = apply("Mul", operator.mul, [scale, factor], outputs=[_FINAL])
    scaled = apply("LossGrad", lambda x: x.astype(seed.dtype).reshape(seed.shape), [final])
    graph.replace(seed, scaled)
    graph.swap_names(seed, scaled)
    tracked = [scaled if x is seed else x for x in tracked]
    if is_half(scaled.dtype):
        tracked.append(scaled)
    histogram = partial(_histogram, settings.binEdgeLocation)
    counts = [graph.apply("Histogram", histogram, [x], placement=placement_of(x)) for x in tracked]
    last = max(map(placement_of, counts), key=lambda place: place.pipeline_stage or 0)
    total = graph.apply(
        "HistogramSum", lambda *xs: reduce(operator.add, xs), counts, placement=last
    )
    graph.gradients[_COUNTS] = Root(total)


def _check(settings: Any, plan: Plan) -> None:
    if plan.optimizer is None:
        raise PopartError("automatic loss scaling needs a TrainingSession")
    for name in "binEdgeLocation", "thresholdUpperCountProportion":
        if not 0 <= (value := getattr(settings, name)) <= 1:
            raise PopartError(f"automatic loss scaling needs a {name} from 0 to 1, got {value}")
    if settings.updatePeriod < 1:
        raise PopartError(f"updatePeriod must be at least 1, got {settings.updatePeriod}")


def _tracked(graph: Graph, backward: Sequence[Node], settings: Any) -> list[Value]:
    method, named = settings.gradientTensorTrackingMethod.name, settings.toTrackTensors
    if (method == "GradientsOfUserSpecifiedTensors") != bool(named):
        raise PopartError(
            "toTrackTensors and the tracking method GradientsOfUserSpecifiedTensors need each "
            f"other, got {named!r} and {method}"
        )
    if named:
        return [graph.tensor(GRADIENT + name) for name in named]
    if method == "ConvAndMatmulGradients":
        backward = [x for x in backward if x.op_type in ("ConvGrad", "MatMulGrad", "GemmGrad")]
    return [value for node in backward for value in node.outputs if is_half(value.dtype)]


def _histogram(edge: float, x: Array) -> Array:
    is_low = abs(widened(x)) < edge * float(limits_of(x.dtype).max)
    return stack([(~is_low).astype(FLOAT32).sum(), asarray(x.size, FLOAT32)])


@transform("LossScaleUpdate", after=["Averaging"], before=["Optimizer"])
def adjust(graph: Graph, plan: Plan) -> None:
    if (counts := graph.gradients.pop(_COUNTS, None)) is None:
        return
    settings, place = _settings(plan), once(counts.value)
    variable = graph.variables[LOSS_SCALE_FACTOR]
    due = np.array(settings.updatePeriod - 1, np.int32)  # The first update adjusts the factor.
    factor, age = variable.value, graph.variable(_AGE, due, owner=variable.owner)
    flags = []
    for root in graph.gradients.values():
        details = {"placement": once(root.value)}
        flags += [
            graph.apply("IsFinite", lambda x: (abs(x) < np.inf).all(), [root.value], **details)
        ]
        repoint(
            root,
            graph.apply(
                "Scale", lambda x, y: widened(x) * (1 / y), [root.value, factor], **details
            ),
        )
    finite = graph.apply(
        "AllFinite",
        lambda *xs: reduce(operator.and_, xs),
        flags,
        outputs=[_FINITE],
        placement=place,
    )

    def next_factor(factor: Array, age: Array, counts: Array, finite: Array) -> Array:
        is_high = counts[0] > settings.thresholdUpperCountProportion * counts[1]
        change = where(age + 1 < settings.updatePeriod, 1.0, where(is_high, 0.5, 2.0))
        moved = factor * where(finite, change, 0.5).astype(FLOAT32)
        return minimum(maximum(moved, 1 / _LIMIT), _LIMIT)

    def next_age(age: Array, finite: Array) -> Array:
        return where(finite & (age + 1 < settings.updatePeriod), age + 1, 0)

    inputs = [factor, age, counts.value, finite]
    graph.update(factor.name, graph.apply("LossScaleUpdate", next_factor, inputs, placement=place))
    graph.update(_AGE, graph.apply("Increment", next_age, [age, finite], placement=place))
    counts.release()


@transform("LossScaleSkipping", after=["Optimizer"], before=["Patterns"])
def skip_overflows(graph: Graph, plan: Plan) -> None:
    """An update whose gradients overflowed leaves the weights and the optimizer as they were."""
    if (finite := graph.tensors.get(_FINITE)) is None:
        return
    for name, variable in graph.variables.items():
        root = variable.updated
        # Running statistics come from the forward pass, which the loss scale does not touch.
        is_statistic = variable.value.following or (
            root and not placement_of(root.value).per_update
        )
        if root and not is_statistic and name not in (LOSS_SCALE_FACTOR, _AGE):
            inputs = [variable.value, root.value, finite]
            kept = graph.apply(
                "SkipOverflow",
                lambda old, new, ok: where(ok, new, old),
                inputs,
                placement=once(root.value),
            )
            repoint(root, kept)
