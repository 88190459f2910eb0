"""`popart.Trainer`: fine-tunes an ONNX model as it was exported."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

import popart
from popart.plugin import (
    RESERVED_PREFIXES,
    Anchor,
    Graph,
    ModelSource,
    NDArray,
    OnnxModel,
    Optimizer,
    Plan,
    PopartError,
    PopartWarning,
    Session,
    TensorType,
    Value,
    blame,
    input_types,
    quoted,
)
from popart_tools.batches import Batch, Batches, Data, as_batch, whole_number
from popart_tools.checkpoint import Checkpoint, fingerprint
from popart_tools.model import values_plan
from popart_tools.objective import CORRECT, COUNTED, LOSS, LossFunction, choose_objective
from popart_tools.optimizers import choose_optimizer, learning_rate_of, with_learning_rate
from popart_tools.progress import progress_bar
from popart_tools.selection import Selection, Selector

_RANDOM_STATE = RESERVED_PREFIXES["RandomSeed"]


class Trainer:
    """Trains a model's weights. The forward pass, gradients and update are one compiled program.

    Args:
        source: A path, a serialised model or a `ModelProto`.
        loss: "cross_entropy", "binary_cross_entropy", "mse", "l1", the name of a tensor, or
            `function(outputs, batch)` of two dictionaries of traced arrays.
        optimizer: A registered name, or an object such as `popart.Adam({...})`.
        learning_rate: By default 0.001, or the optimizer object's own.
        train: Names or shell-style patterns of the only weights to train.
        freeze: Names or patterns of weights to leave alone.
        output: The tensor that a built-in loss reads, if not the only floating-point output.
        class_axis: For cross-entropy, where the labels' shape does not tell.
        seed: For shuffling, and for the model's random ops.
        hyperparameters: For an optimizer given by name, such as `weight_decay=0.1`.
    """

    def __init__(
        self,
        source: ModelSource,
        loss: str | LossFunction = "cross_entropy",
        optimizer: str | Optimizer = "adamw",
        learning_rate: float | None = None,
        *,
        train: str | Iterable[str] | None = None,
        freeze: str | Iterable[str] = (),
        device: str = "cpu",
        options: popart.SessionOptions | None = None,
        output: str | None = None,
        class_axis: int | None = None,
        seed: int = 0,
        **hyperparameters: Any,
    ) -> None:
        _check_options(options)
        if not isinstance(device, str):
            raise PopartError(f"the device must be a name such as 'cpu', got {device!r}")
        self._seed = whole_number("the seed", seed, 0)
        self._new_session = partial(Session, OnnxModel.load(source), device)
        self._session = self._new_session()
        self._session.set_random_seed(self._seed)
        self._model = self._session.model
        self._objective = choose_objective(self._model, loss, output, class_axis)
        self._optimizer = choose_optimizer(optimizer, learning_rate, hyperparameters)
        self._selector = Selector(self._model, train, freeze)
        self._selection: Selection | None = None
        self._batch_types: dict[str, TensorType] | None = None
        self._steps = 0
        self._plans: dict[tuple[bool, int | None], Plan] = {}
        self._whole_batch_plan = self._plan(training=True, rows=None)

    def _plan(self, *, training: bool, rows: int | None) -> Plan:
        if (training, rows) not in self._plans:
            extend = partial(self._objective.add, rows=rows)
            if training:
                plan = Plan(
                    {LOSS: Anchor()},
                    extend=extend,
                    loss=LOSS,
                    optimizer=self._optimizer,
                    trained=self._choose_weights,
                )
            else:
                anchors = dict.fromkeys([LOSS, *self._objective.metrics], Anchor())
                plan = Plan(anchors, extend=extend, inference_mode=True)
            self._plans[training, rows] = plan
        return self._plans[training, rows]

    def _choose_weights(self, graph: Graph, loss: Value) -> Iterable[str]:
        # Chosen once, so that batches of every shape train the same weights.
        if self._selection is None:
            selection, blocked = self._selector.select(graph, loss)
            for name in blocked:
                message = f"the weight {name!r} is not trained: {selection.frozen[name]}"
                warnings.warn(message, PopartWarning, stacklevel=2)
            self._selection = selection
        self._batch_types = {name: value.type for name, value in graph.inputs.items()}
        return self._selection.trained

    @property
    def steps(self) -> int:
        """How many updates have been made."""
        return self._steps

    @property
    def weights(self) -> dict[str, NDArray]:
        """A copy of the floating-point initializers as they are now, frozen ones included."""
        return self._session.weights()

    @property
    def learning_rate(self) -> float:
        """Setting it takes effect from the next step, and compiles nothing."""
        return learning_rate_of(self._optimizer)

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        optimizer = with_learning_rate(self._optimizer, rate)
        self._session.update_optimizer(optimizer)
        self._optimizer = optimizer

    def selection(self, batch: Batch | None = None) -> Selection:
        """The weights that train and those that do not, each with its reason.

        Before the first step, a loss function or a model with symbolic sizes may need a `batch`.
        """
        if self._selection:
            return self._selection
        if batch is not None:
            graph = self._import(as_batch(batch))
            self._objective.add(graph)
        else:
            with blame("cannot tell what trains without a batch"):
                graph = self._session.import_graph(_smallest_types(self._model))
                self._objective.add_stand_in(graph)
        return self._selector.select(graph, graph.tensor(LOSS))[0]

    def _import(self, batch: Mapping[str, NDArray]) -> Graph:
        types = input_types(self._model.inputs, *self._objective.feeds(batch))
        return self._session.import_graph(types)

    def step(self, batch: Batch) -> float:
        """Update the weights once, and return the loss before it. An error updates nothing."""
        return self._step(self._whole_batch_plan, batch if type(batch) is dict else as_batch(batch))

    def _step(self, plan: Plan, batch: Batch) -> float:
        try:
            results = self._session.run(plan, *self._objective.feeds(batch))
        except PopartError as error:
            raise PopartError(f"step {self._steps + 1}: {error}") from error.__cause__
        self._steps += 1
        loss: float = results[LOSS].item()
        return loss

    def fit(
        self,
        data: Data,
        epochs: int = 1,
        batch_size: int | None = None,
        validation: Data | None = None,
        *,
        shuffle: bool = True,
        progress: bool = True,
        on_epoch: Callable[[int, dict[str, float]], None] | None = None,
    ) -> list[dict[str, float]]:
        """Train on arrays by name, or on an iterable of batches, which is taken in its order.

        Returns, for each epoch, its mean "loss" and what `evaluate` gives on `validation`, as
        "validation_loss" and "validation_accuracy". `on_epoch` gets each with its number, from 1.
        """
        epochs = whole_number("epochs", epochs, 1)
        batches = Batches(self._model, data, batch_size, epochs)
        self._check(batches)
        held_out = None
        if validation is not None:
            with blame("validation"):
                size = batch_size if isinstance(validation, Mapping) else None
                held_out = self._for_evaluation(validation, size, epochs)
        history, first = [], self._steps
        with progress_bar(batches.count and batches.count * epochs, progress) as show:
            for epoch in range(1, epochs + 1):
                # Seeded by the step count, so that a resumed run goes on as the original would.
                shuffler = np.random.default_rng([self._seed, self._steps]) if shuffle else None
                total, examples = 0.0, 0
                for batch, length, rows in batches.epoch(shuffler):
                    plan = self._plan(training=True, rows=rows) if rows else self._whole_batch_plan
                    total += self._step(plan, batch) * length
                    examples += length
                    show(epoch, self._steps - first, total / examples)
                results = {"loss": total / examples}
                if held_out:
                    with blame("validation"):
                        figures = self._evaluate(held_out)
                    results |= {f"validation_{name}": x for name, x in figures.items()}
                history.append(results)
                if on_epoch:
                    on_epoch(epoch, results)
        return history

    def _check(self, batches: Batches) -> None:
        if batches.arrays:
            first, _, _ = next(batches.epoch())
            self._objective.check_data(self._import(first), batches.arrays)

    def _for_evaluation(self, data: Data, batch_size: int | None, passes: int) -> Batches:
        batches = Batches(self._model, data, batch_size, passes, self._objective.can_skip_rows)
        self._check(batches)
        return batches

    def evaluate(self, data: Data, batch_size: int | None = None) -> dict[str, float]:
        """The mean "loss" in inference mode, and for a classification loss the "accuracy"."""
        return self._evaluate(self._for_evaluation(data, batch_size, 1))

    def _evaluate(self, batches: Batches) -> dict[str, float]:
        loss, correct, counted = 0.0, 0, 0
        # Training draws the same random numbers, however often it is watched.
        random_state = self._session.read(_RANDOM_STATE)
        try:
            for batch, length, rows in batches.epoch():
                plan = self._plan(training=False, rows=rows)
                results = self._session.run(plan, *self._objective.feeds(batch))
                weight = results[COUNTED].item() if COUNTED in results else length
                loss, counted = loss + results[LOSS].item() * weight, counted + weight
                correct += results[CORRECT].item() if CORRECT in results else 0
        finally:
            self._session.write({_RANDOM_STATE: random_state})
        if not counted:
            raise PopartError("needs at least one label that is not ignored, got none")
        accuracy = {"accuracy": correct / counted} if self._objective.metrics else {}
        return {"loss": loss / counted, **accuracy}

    def predict(self, data: Data, batch_size: int | None = None) -> dict[str, NDArray]:
        """The model's outputs for every example, in inference mode. Labels may be left in."""
        plan = values_plan(tuple(self._model.outputs))
        parts: dict[str, list[NDArray]] = {name: [] for name in plan.anchors}
        for batch, _, rows in Batches(self._model, data, batch_size, 1).epoch():
            inputs = {name: x for name, x in batch.items() if name in self._model.inputs}
            for name, result in self._session.run(plan, inputs).items():
                parts[name].append(result[:rows] if result.ndim else result[None])
        with blame("cannot join the outputs of the batches"):
            return {name: np.concatenate(results) for name, results in parts.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a plain inference model with the present weights, atomically."""
        self._session.save(path)

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write the weights, the optimizer's state, the random state and the step count."""
        state = {name: self._session.read(name) for name in self._session.state_types}
        identity = fingerprint(self._model), self._optimizer.rule.name
        Checkpoint(*identity, self._steps, self._seed, self._batch_types, state).save(path)

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Go on from a checkpoint, at this trainer's learning rate. An error changes nothing."""
        with blame(f"checkpoint {os.fspath(path)!r}"):
            checkpoint = Checkpoint.load(path)
            if checkpoint.model != fingerprint(self._model):
                raise PopartError("it belongs to another model, with other ops or weights")
            if checkpoint.optimizer != (needed := self._optimizer.rule.name):
                raise PopartError(f"needs the optimizer {needed!r}, got {checkpoint.optimizer!r}")
            # Loaded into a new session, which takes over only once all has gone well.
            session, before = self._new_session(), self._batch_types
            session.update_optimizer(self._optimizer)
            try:
                if checkpoint.batch_types:
                    session.specialise(self._whole_batch_plan, checkpoint.batch_types)
            finally:
                self._batch_types = before
            if odd := sorted(session.state_types.keys() ^ checkpoint.state.keys()):
                raise PopartError(
                    "it was saved with another optimizer, or with other weights frozen: "
                    f"only one side has {quoted(odd[:4])}"
                )
            session.write(checkpoint.state)
            session.update_optimizer(self._optimizer)
        self._session, self._batch_types = session, checkpoint.batch_types
        self._steps, self._seed = checkpoint.steps, checkpoint.seed


def _check_options(options: popart.SessionOptions | None) -> None:
    if options is None:
        return
    if not isinstance(options, popart.SessionOptions):
        raise PopartError(f"options= needs a popart.SessionOptions, got {options!r}")
    defaults = vars(popart.SessionOptions())
    if changed := [name for name, value in vars(options).items() if value != defaults[name]]:
        raise PopartError(f"Trainer does not support these session options: {quoted(changed)}")


def _smallest_types(model: OnnxModel) -> dict[str, TensorType]:
    return {
        name: TensorType(tuple(n if isinstance(n, int) else 1 for n in shape or ()), dtype)
        for name, (shape, dtype) in model.inputs.items()
    }
