"""Gradient accumulation, and the mean over all of an update's micro-batches."""

from __future__ import annotations

from popart.array import Array, where
from popart.plugin import (
    ACCUMULATOR_TYPE,
    FLOAT32,
    MEAN_LOSS,
    RESERVED_PREFIXES,
    DType,
    Graph,
    Placement,
    Plan,
    Root,
    TensorType,
    Value,
    is_half,
    transform,
)
from popart_transforms.editing import accumulate, chosen, once, placement_of, repoint, widened

# While gradients are combined, `Graph.gradients` also holds the total weight of the mean.
_SHARE = "Share___"


def _averages(plan: Plan) -> bool:
    return chosen(plan, "accumulationAndReplicationReductionType") == "Mean"


def _keeps_running_mean(plan: Plan) -> bool:
    strategy = chosen(plan, "meanAccumulationAndReplicationReductionStrategy")
    return _averages(plan) and strategy == "Running" and plan.share is None


@transform(
    "Accumulation", after=["Autodiff"], before=["Replication"], options=["accumulationFactor"]
)
def accumulation(graph: Graph, plan: Plan) -> None:
    if plan.share is not None:
        _weigh(graph, graph.tensor(plan.share))
    if plan.micro_batches == 1 or plan.optimizer is None:
        return
    asked = plan.optimizer.settings.get(ACCUMULATOR_TYPE)
    counters: dict[Placement, Value] = {}
    for name, root in graph.gradients.items():
        gradient, placement = root.value, placement_of(root.value)
        dtype: DType = FLOAT32 if is_half(gradient.dtype) else gradient.dtype
        if asked is not None and name in graph.variables:
            dtype = asked
        named = RESERVED_PREFIXES["Accum"] + name, TensorType(gradient.shape, dtype)
        if _keeps_running_mean(plan):
            place = Placement(placement.virtual_graph, placement.pipeline_stage)
            if place not in counters:
                counters[place] = _counter(graph, place)
            _, total = accumulate(
                graph, *named, _running_mean, [gradient, counters[place]], placement
            )
        else:
            _, total = accumulate(graph, *named, _sum, [gradient], placement)
        repoint(root, total)


def _sum(total: Array, term: Array) -> Array:
    return widened(total) + widened(term)


def _running_mean(mean: Array, term: Array, count: Array) -> Array:
    mean, term = widened(mean), widened(term)
    count = count.astype(mean.dtype)
    return mean * (count / (count + 1)) + term * (1 / (count + 1))


def _counter(graph: Graph, place: Placement) -> Value:
    """How many micro-batches have been accumulated there."""
    parts = {"_VGraph": place.virtual_graph, "_PStage": place.pipeline_stage}
    suffix = "".join(f"{label}{number}" for label, number in parts.items() if number is not None)
    name = RESERVED_PREFIXES["Counter"] + suffix
    return accumulate(graph, name, TensorType((), FLOAT32), lambda count: count + 1, [], place)[0]


def _weigh(graph: Graph, share: Value) -> None:
    assert graph.loss is not None
    graph.gradients[MEAN_LOSS] = Root(graph.loss.value)
    for root in graph.gradients.values():
        weighted = graph.apply(
            "Scale",
            lambda x, weight: widened(x) * weight.astype(widened(x).dtype),
            [root.value, share],
            placement=placement_of(root.value),
        )
        repoint(root, weighted)
    graph.gradients[_SHARE] = Root(share)


@transform("Averaging", after=["Replication"], before=["Optimizer"])
def averaging(graph: Graph, plan: Plan) -> None:
    if plan.share is not None:
        total = graph.gradients.pop(_SHARE)
        _divide(graph, total.value)
        total.release()
        loss = graph.gradients.pop(MEAN_LOSS)
        graph.anchor(MEAN_LOSS, loss.value)
        loss.release()
    elif _averages(plan):
        count = plan.parts // plan.micro_batches if _keeps_running_mean(plan) else plan.parts
        if count > 1:
            _divide(graph, count)


def _divide(graph: Graph, total: Value | int) -> None:
    def mean(x: Array, weight: Array | None = None) -> Array:
        x = widened(x)
        if weight is None:
            assert isinstance(total, int)
            return x * (1 / total)
        return x * where(weight > 0, 1 / weight.astype(x.dtype), 0)

    for name, root in graph.gradients.items():
        inputs = [root.value] if isinstance(total, int) else [root.value, total]
        output = RESERVED_PREFIXES["FinalReducedGrad"] + name
        repoint(
            root, graph.apply("Scale", mean, inputs, outputs=[output], placement=once(root.value))
        )
