"""Adds the user's choice of loss to a model's graph."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from math import inf
from numbers import Real
from typing import TypeAlias

import onnx

from popart.array import Array, asarray, maximum, positions, where
from popart.plugin import (
    FLOAT32,
    INT32,
    DeclaredType,
    Graph,
    NDArray,
    OnnxModel,
    PopartError,
    TensorType,
    Value,
    blame,
    is_float,
    is_half,
    not_found,
    quoted,
)
from popart_tools.batches import LABELS, Batch, example_axis
from popart_tools.logits import Scores, logits_of
from popart_tools.losses import BUILT_IN, BuiltIn, check_finite, check_target_shape, class_axis_of

LOSS, COUNTED, CORRECT = "Loss___", "LabelsCounted___", "LabelsCorrect___"
EXAMPLES, SHARE = "Examples___", "LossShare___"

# Added to the name of a batch's entry if a tensor of the model has that name already.
_APART = " (from the batch)"

LossFunction: TypeAlias = Callable[[Mapping[str, Array], Mapping[str, Array]], Array]
Loss: TypeAlias = str | LossFunction | Mapping[str, str | tuple[str, float]]


@dataclass
class Objective(ABC):
    taken: set[str]
    """The names of the model's tensors, other than its inputs."""
    can_skip_rows = True

    @property
    def accuracies(self) -> dict[str, tuple[str, str]]:
        """For each, the tensors that `add` makes to count the right labels and all the labels."""
        return {}

    def feeds(self, batch: Batch) -> tuple[Batch, Collection[str]]:
        """What to give a session: the batch, and those of its entries that are for the loss."""
        if not self.taken.isdisjoint(batch):
            batch = {self._input_name(name): array for name, array in batch.items()}
        return batch, self.extra(batch)

    def _input_name(self, name: str) -> str:
        return name + _APART if name in self.taken else name

    @abstractmethod
    def extra(self, batch: Batch) -> Collection[str]: ...

    @abstractmethod
    def add(self, graph: Graph, rows: int | None = None) -> Value:
        """Add the tensor `LOSS`. With `rows`, the examples after that many are only filler."""

    def add_for_part(self, graph: Graph, rows: int | None) -> None:
        """Add the `LOSS` of a micro-batch, and its `SHARE` in the mean over all of them.

        The input `EXAMPLES` says how many rows are not filler: all, `rows` or none.
        """
        loss = self.add(graph)
        short = self.add(graph, rows) if rows and self.can_skip_rows else None
        examples = graph.inputs.get(EXAMPLES) or graph.add_input(EXAMPLES, TensorType((), INT32))
        if short and rows:
            inputs = [examples, short, loss]
            graph.swap_names(
                loss, graph.apply("Loss", lambda n, x, y: where(n == rows, x, y), inputs)
            )
        self._add_share(graph, examples)

    def _add_share(self, graph: Graph, examples: Value) -> None:
        graph.apply("Loss", lambda count: count.astype(FLOAT32), [examples], outputs=[SHARE])

    def add_stand_in(self, graph: Graph) -> None:
        """Without a batch, add a `LOSS` that depends on the same tensors as the real one."""
        self.add(graph)

    def check_data(self, graph: Graph, data: Mapping[str, NDArray]) -> None:
        """Find now what would stop a step later. `graph` is for one batch of `data`."""
        self.add(graph)


@dataclass
class _BuiltInObjective(Objective):
    name: str
    loss: BuiltIn
    output: str
    class_axis: int | None
    alone: bool = True
    """If it is one term of several, its labels and its tensors are named after its output."""

    def __post_init__(self) -> None:
        self._key, self._suffix = (LABELS, "") if self.alone else (self.output, self.output)
        self._labels = self._input_name(self._key)

    @property
    def accuracies(self) -> dict[str, tuple[str, str]]:
        name = "accuracy" if self.alone else f"{self.output}_accuracy"
        return {name: (CORRECT + self._suffix, COUNTED + self._suffix)} if self.loss.correct else {}

    def extra(self, batch: Batch) -> Collection[str]:
        return (self._labels,)

    def _read(self, graph: Graph) -> tuple[Scores, int, int]:
        """The scores, their class axis and the number of classes, or else zeros for those two."""
        output, labels = graph.tensor(self.output), graph.inputs[self._labels]
        with blame(f"{self.name} of {self.output!r}"):
            if not is_float(output.dtype) or not output.shape:
                raise PopartError(f"needs floating-point scores for each example, got {output}")
            if self.loss.has_class_axis:
                axis = class_axis_of(output.shape, labels.shape, self.class_axis)
                return logits_of(output, axis), axis, output.shape[axis]
            check_target_shape(output.shape, labels.shape)
            return logits_of(output, None) if self.loss.correct else Scores(output), 0, 0

    def add(self, graph: Graph, rows: int | None = None) -> Value:
        scores, axis, classes = self._read(graph)
        loss = self.loss

        def add_node(name: str, function: Callable[[Array, Array], Array]) -> Value:
            def aligned(source: Array, labels: Array) -> Array:
                x = _widened(scores.arranged(source))
                shape = [1 if classes and i == axis else size for i, size in enumerate(x.shape)]
                return function(x[:rows], loss.checked(labels, classes).reshape(shape)[:rows])

            inputs = [scores.source, graph.inputs[self._labels]]
            title = self.name if self.alone else f"{self.name} of {self.output}"
            return graph.apply("Loss", aligned, inputs, outputs=[name + self._suffix], name=title)

        def mean(x: Array, labels: Array) -> Array:
            if not labels.size:
                raise PopartError("needs at least one example, got an empty batch")
            # A batch whose labels are all ignored has a loss of 0, and no gradient.
            count = maximum(loss.counted(labels).astype(x.dtype).sum(), 1)
            return _finished(loss.terms(x, labels, axis).sum() / count)

        result = add_node(LOSS, mean)
        if correct := loss.correct:
            add_node(COUNTED, lambda x, labels: loss.counted(labels).sum())
            add_node(CORRECT, lambda x, y: (correct(x, y, axis) & loss.counted(y)).sum())
        return result

    def _add_share(self, graph: Graph, examples: Value) -> None:
        classes = self._read(graph)[2]

        def counted(labels: Array, count: Array) -> Array:
            is_real = positions(labels, 0, INT32) < count
            return (
                (self.loss.counted(self.loss.checked(labels, classes)) & is_real)
                .sum()
                .astype(FLOAT32)
            )

        graph.apply("Loss", counted, [graph.inputs[self._labels], examples], outputs=[SHARE])

    def add_stand_in(self, graph: Graph) -> None:
        graph.apply("Loss", Array.sum, [graph.tensor(self.output)], outputs=[LOSS])

    def check_data(self, graph: Graph, data: Mapping[str, NDArray]) -> None:
        # On a constant, the check that a step would make runs at once.
        classes = self._read(graph)[2]
        with nullcontext() if self.alone else blame(repr(self.output)):
            self.loss.checked(asarray(data[self._key]), classes)


@dataclass
class _SumObjective(Objective):
    terms: list[_BuiltInObjective]
    weights: list[float]

    @property
    def accuracies(self) -> dict[str, tuple[str, str]]:
        return {name: pair for term in self.terms for name, pair in term.accuracies.items()}

    def extra(self, batch: Batch) -> Collection[str]:
        return [name for term in self.terms for name in term.extra(batch)]

    def _add_sum(self, graph: Graph, values: list[Value]) -> Value:
        def total(*losses: Array) -> Array:
            terms = [x.sum().astype(FLOAT32) * w for x, w in zip(losses, self.weights, strict=True)]
            return _finished(sum(terms[1:], terms[0]))

        return graph.apply("Loss", total, values, outputs=[LOSS])

    def add(self, graph: Graph, rows: int | None = None) -> Value:
        return self._add_sum(graph, [term.add(graph, rows) for term in self.terms])

    def add_stand_in(self, graph: Graph) -> None:
        self._add_sum(graph, [graph.tensor(term.output) for term in self.terms])

    def check_data(self, graph: Graph, data: Mapping[str, NDArray]) -> None:
        for term in self.terms:
            term.check_data(graph, data)


@dataclass
class _TensorObjective(Objective):
    tensor: str
    can_skip_rows = False

    def extra(self, batch: Batch) -> Collection[str]:
        return ()

    def add(self, graph: Graph, rows: int | None = None) -> Value:
        loss = graph.tensor(self.tensor)
        return graph.apply("Loss", _finished, [loss], outputs=[LOSS], name=self.tensor)


@dataclass
class _FunctionObjective(Objective):
    function: LossFunction
    outputs: list[str]

    def extra(self, batch: Batch) -> Collection[str]:
        return batch

    def add(self, graph: Graph, rows: int | None = None) -> Value:
        inputs = [name for name in graph.inputs if name != EXAMPLES]
        values = [graph.tensor(name) for name in (*self.outputs, *inputs)]

        size = next((x.shape[0] for x in values[len(self.outputs) :] if x.shape), 1)

        def without_filler(name: str, x: Array) -> Array:
            if rows is None or not x.ndim:
                return x
            return x[(*[slice(None)] * example_axis(name, [(x.shape, size)]), slice(rows))]

        def traced(*arrays: Array) -> Array:
            real = map(without_filler, (*self.outputs, *inputs), arrays)
            outputs = {name: next(real) for name in self.outputs}
            batch = {name.removesuffix(_APART): next(real) for name in inputs}
            return _finished(self.function(outputs, batch))

        return graph.apply("Loss", traced, values, outputs=[LOSS])

    def add_stand_in(self, graph: Graph) -> None:
        raise PopartError("the loss is a function of the batch")


def _widened(x: Array) -> Array:
    return x.astype(FLOAT32) if is_half(x.dtype) else x


def _finished(loss: object) -> Array:
    if not isinstance(loss, Array) or loss.size != 1 or not is_float(loss.dtype):
        raise PopartError(f"the loss must be one traced floating-point number, got {loss!r}")
    # A check stops the step before it writes any weight, which a test on the host could not.
    check_finite(loss, "the loss must be finite (look at the data and the learning rate)")
    return _widened(loss).reshape(())


def only_float_output(model: OnnxModel, keyword: str) -> str:
    floats = [x.name for x in model.proto.graph.output if may_be_float(x)]
    if len(floats) != 1:
        raise PopartError(
            f"the model has {len(floats)} floating-point outputs; "
            f"choose among {quoted(floats or model.outputs)} with {keyword}="
        )
    return str(floats[0])


def may_be_float(info: onnx.ValueInfoProto) -> bool:
    if info.type.WhichOneof("value") not in (None, "tensor_type"):
        return False
    return not info.type.tensor_type.elem_type or is_float(DeclaredType.of(info).dtype)


def _sum_of(tensors: set[str], losses: Mapping[str, str | tuple[str, float]]) -> Objective:
    terms, weights = list[_BuiltInObjective](), list[float]()
    for output, given in losses.items():
        name, weight = given if isinstance(given, tuple) and len(given) == 2 else (given, 1.0)
        if output not in tensors:
            raise not_found("tensor", output, tensors)
        if not isinstance(name, str) or name not in BUILT_IN:
            raise not_found("built-in loss", str(name), BUILT_IN)
        if not isinstance(weight, Real) or not 0 <= float(weight) < inf:
            raise PopartError(f"the loss of {output!r} needs a weight of 0 or more, got {weight!r}")
        terms.append(_BuiltInObjective(tensors, name, BUILT_IN[name], output, None, alone=False))
        weights.append(float(weight))
    if not terms:
        raise PopartError("needs a loss for at least one output, got none")
    return _SumObjective(tensors, terms, weights)


def choose_objective(
    model: OnnxModel, loss: Loss, output: str | None, class_axis: int | None
) -> Objective:
    tensors = {name for node in model.proto.graph.node for name in node.output if name}
    tensors.update(model.initializers)
    if output is not None and output not in tensors:
        raise not_found("tensor", output, tensors)
    built_in = BUILT_IN.get(loss) if isinstance(loss, str) else None
    if class_axis is not None and not (built_in and built_in.has_class_axis):
        raise PopartError(f"class_axis= is for cross_entropy, but the loss is {loss!r}")
    if callable(loss):
        return _FunctionObjective(tensors, loss, [*model.outputs, *filter(None, [output])])
    if isinstance(loss, Mapping):
        if output is not None:
            raise PopartError("output= has no effect when each loss names its output")
        return _sum_of(tensors, loss)
    if not isinstance(loss, str):
        raise PopartError(
            f"the loss must be a name or a function, or names by output, got {loss!r}"
        )
    if built_in:
        output = output or only_float_output(model, "output")
        return _BuiltInObjective(tensors, loss, built_in, output, class_axis)
    if loss not in tensors:
        raise PopartError(
            f"{not_found('loss or tensor', loss, [*BUILT_IN, *tensors])} "
            f"(built in: {', '.join(BUILT_IN)})"
        )
    if output is not None:
        raise PopartError(f"output= has no effect when the loss is the tensor {loss!r}")
    return _TensorObjective(tensors, loss)
