"""`popart.Trainer`: fine-tunes an ONNX model as it was exported."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

import popart
from popart.plugin import (
    MEAN_LOSS,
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
from popart_tools.batches import (
    Batch,
    Batches,
    Data,
    as_batch,
    fixed_batch_size,
    smallest_types,
    take_rows,
    whole_number,
)
from popart_tools.checkpoint import Checkpoint, Position, fingerprint
from popart_tools.model import values_plan
from popart_tools.objective import (
    CORRECT,
    COUNTED,
    EXAMPLES,
    LOSS,
    SHARE,
    LossFunction,
    choose_objective,
)
from popart_tools.optimizers import (
    choose_optimizer,
    learning_rate_of,
    set_safeguards,
    with_learning_rate,
)
from popart_tools.parts import Splitter, in_step
from popart_tools.progress import progress_bar
from popart_tools.selection import Selection, Selector
from popart_tools.settings import choose_options, choose_ranks, create_device

_RANDOM_STATE = RESERVED_PREFIXES["RandomSeed"]


class Trainer:
    """Trains a model's weights. The forward pass, gradients and update are one compiled program.

    Args:
        source: A path, a serialised model or a `ModelProto`.
        loss: "cross_entropy", "binary_cross_entropy", "mse", "l1", the name of a tensor, or
            `function(outputs, batch)` of two dictionaries of traced arrays.
        optimizer: A registered name, or an object such as `popart.Adam({...})`.
        learning_rate: A number, or a function of the number of updates made. By default the
            optimizer's own.
        train: Names or shell-style patterns of the only weights to train.
        freeze: Names or patterns of weights to leave alone.
        output: The tensor that a built-in loss reads, if not the only floating-point output.
        class_axis: For cross-entropy, where the labels' shape does not tell.
        seed: For shuffling, and for the model's random ops.
        options: For accumulation, recomputation, replicas, virtual graphs and pipelining.
        max_gradient_norm: Clips the norm of all the gradients together.
        loss_scaling: A number, or "auto", which is the default for a float16 model.
        distributed: Whether processes that `mpiexec` started train one model together.
        hyperparameters: For an optimizer given by name, such as `weight_decay=0.1`.
    """

    def __init__(
        self,
        source: ModelSource,
        loss: str | LossFunction = "cross_entropy",
        optimizer: str | Optimizer = "adamw",
        learning_rate: float | Callable[[int], float] | None = None,
        *,
        train: str | Iterable[str] | None = None,
        freeze: str | Iterable[str] = (),
        device: str | popart.DeviceInfo = "cpu",
        options: popart.SessionOptions | None = None,
        output: str | None = None,
        class_axis: int | None = None,
        seed: int = 0,
        max_gradient_norm: float | None = None,
        loss_scaling: float | str | None = None,
        distributed: bool = True,
        **hyperparameters: Any,
    ) -> None:
        loaded = OnnxModel.load(source)
        self._options = choose_options(options, loaded, loss_scaling)
        self._ranks = choose_ranks(distributed, self._options)
        self._seed = whole_number("the seed", seed, 0)
        self._new_session: Callable[[], Session] = lambda: Session(loaded, create_device(device))
        self._session = self._new_session()
        if (ranks := self._ranks).count > 1:
            self._seed = int(ranks.broadcast(np.array(self._seed % 2**64, np.uint64)))
            for name in self._session.weight_names:
                self._session.write({name: ranks.broadcast(self._session.read(name))})
        self._session.set_random_seed(self._seed)
        self._model = self._session.model
        self._objective = choose_objective(self._model, loss, output, class_axis)
        self._schedule = learning_rate if callable(learning_rate) else None
        rate = learning_rate(0) if callable(learning_rate) else learning_rate
        self._optimizer = choose_optimizer(optimizer, rate, hyperparameters)
        set_safeguards(self._optimizer, max_gradient_norm, loss_scaling)
        self._selector = Selector(self._model, train, freeze)
        self._selection: Selection | None = None
        self._batch_types: dict[str, TensorType] | None = None
        self._steps = self._epochs = 0
        self._position: Position | None = None
        self._loaded_position: Position | None = None
        self._plans: dict[tuple[bool, int | None], Plan] = {}
        self._whole_batch_plan = self._plan(training=True, rows=None)
        self._parts = self._whole_batch_plan.parts // ranks.count
        self._splitter = self._new_splitter()

    def _new_splitter(self) -> Splitter | None:
        if self._whole_batch_plan.share is None:
            return None
        return Splitter(self._session, self._objective, lambda x: self._plan(training=True, rows=x))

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
                    options=self._options,
                    ranks=self._ranks,
                    ipus=self._session.device.ipus,
                    compensated=not self._options.get("enableStochasticRounding"),
                )
                if plan.parts > 1:
                    add = partial(self._objective.add_for_part, rows=rows)
                    plan = replace(
                        plan, anchors={MEAN_LOSS: Anchor("Final")}, extend=add, share=SHARE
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
        self._batch_types = {
            name: value.type for name, value in graph.inputs.items() if name != EXAMPLES
        }
        return self._selection.trained

    @property
    def steps(self) -> int:
        """How many updates have been made."""
        return self._steps

    @property
    def epochs(self) -> int:
        """How many epochs have been finished."""
        return self._epochs

    @property
    def weights(self) -> dict[str, NDArray]:
        """A copy of the floating-point initializers as they are now, frozen ones included."""
        return self._session.weights()

    @property
    def learning_rate(self) -> float:
        """Setting it takes effect from the next step, and compiles nothing."""
        return self._schedule(self._steps) if self._schedule else learning_rate_of(self._optimizer)

    @learning_rate.setter
    def learning_rate(self, rate: float | Callable[[int], float]) -> None:
        self._set_rate(rate(self._steps) if callable(rate) else rate)
        self._schedule = rate if callable(rate) else None

    def _set_rate(self, rate: float) -> None:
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
                graph = self._session.import_graph(smallest_types(self._model))
                self._objective.add_stand_in(graph)
        return self._selector.select(graph, graph.tensor(LOSS))[0]

    def _import(self, batch: Mapping[str, NDArray]) -> Graph:
        types = input_types(self._model.inputs, *self._objective.feeds(batch))
        return self._session.import_graph(types)

    def step(self, batch: Batch) -> float:
        """Update the weights once, and return the loss before it. An error updates nothing."""
        return self._step(batch if type(batch) is dict else as_batch(batch), None)

    def _step(self, batch: Batch, rows: int | None) -> float:
        try:
            if self._schedule and (rate := self.learning_rate) != learning_rate_of(self._optimizer):
                self._set_rate(rate)
            if self._splitter:
                loss = self._splitter.step(batch, rows)
            else:
                plan = self._plan(training=True, rows=rows) if rows else self._whole_batch_plan
                loss = self._session.run(plan, *self._objective.feeds(batch))[LOSS].item()
        except PopartError as error:
            raise PopartError(f"step {self._steps + 1}: {error}") from error.__cause__
        self._steps += 1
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
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
    ) -> list[dict[str, float]]:
        """Train on arrays by name, or on an iterable of batches, which is taken in its order.

        Returns, for each epoch, its mean "loss" and what `evaluate` gives on `validation`, as
        "validation_loss" and "validation_accuracy". `on_epoch` gets each with its number, from 1.
        The file `checkpoint` is written after each epoch, and every `checkpoint_every` steps. An
        epoch that a loaded checkpoint was in the middle of is finished as the first of `epochs`.
        """
        epochs = whole_number("epochs", epochs, 1)
        if (
            checkpoint_every is not None
            and whole_number("checkpoint_every", checkpoint_every, 1)
            and not checkpoint
        ):
            raise PopartError("checkpoint_every needs a file to write, as checkpoint=")
        batches = Batches(self._model, data, batch_size, epochs, parts=self._parts)
        self._check(batches)
        held_out = None
        if validation is not None:
            with blame("validation"):
                is_sized = batch_size and isinstance(validation, Mapping)
                size = -(-(batch_size or 0) // self._parts) if is_sized else None
                held_out = self._for_evaluation(validation, size, epochs)
        history, first, steps = [], self._steps, self._steps_in(batches)
        with progress_bar(steps and steps * epochs, progress and not self._ranks.index) as show:
            for epoch in range(1, epochs + 1):
                position = self._start_epoch(batches, shuffle)
                for _ in self._run_epoch(batches, position, shuffle):
                    show(epoch, self._steps - first, position.total_loss / position.examples)
                    if checkpoint and checkpoint_every and not self._steps % checkpoint_every:
                        self.save_checkpoint(checkpoint)
                self._position, self._epochs = None, self._epochs + 1
                if checkpoint:
                    self.save_checkpoint(checkpoint)
                results = {"loss": position.total_loss / position.examples}
                if held_out:
                    with blame("validation"):
                        figures = self._evaluate(held_out)
                    results |= {f"validation_{name}": x for name, x in figures.items()}
                history.append(results)
                if on_epoch:
                    on_epoch(epoch, results)
        return history

    def steps_per_epoch(self, data: Data, batch_size: int | None = None) -> int | None:
        """For laying out a schedule. None if the data has no length."""
        return self._steps_in(Batches(self._model, data, batch_size, 1, parts=self._parts))

    def _steps_in(self, batches: Batches) -> int | None:
        return batches.count and -(-batches.count // self._ranks.count)

    def _start_epoch(self, batches: Batches, shuffle: bool) -> Position:
        order = "shuffled" if shuffle and batches.arrays else "in order"
        layout = f"{batches.layout}, {order}, on {self._ranks.count} rank(s)"
        loaded, self._loaded_position = self._loaded_position, None
        if loaded and loaded.layout != layout:
            message = (
                f"a new epoch starts: the checkpoint's had {loaded.layout}, but this has {layout}"
            )
            warnings.warn(message, PopartWarning, stacklevel=3)
        self._position = (
            loaded if loaded and loaded.layout == layout else Position(layout, self._steps)
        )
        return self._position

    def _run_epoch(self, batches: Batches, position: Position, shuffle: bool) -> Iterator[None]:
        """Pauses after each step."""
        # Seeded by the step count, so that a resumed run goes on as the original would.
        shuffler = np.random.default_rng([self._seed, position.first_step]) if shuffle else None
        portions = in_step(batches.epoch(shuffler), self._ranks)
        for batch, examples, rows in islice(portions, position.steps, None):
            position.total_loss += self._step(batch, rows) * examples
            position.examples += examples
            position.steps += 1
            yield

    def _check(self, batches: Batches) -> None:
        if batches.arrays:
            first = next(batches.epoch()).batch
            if size := fixed_batch_size(self._model):
                first = take_rows(first, np.arange(size))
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
        self._ranks.on_first(partial(self._session.save, path))

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write the weights, the optimizer's state, the random state and how far training is."""
        self._ranks.on_first(partial(self._write_checkpoint, path))

    def _write_checkpoint(self, path: str | os.PathLike[str]) -> None:
        state = {name: self._session.read(name) for name in self._session.state_types}
        model, optimizer = fingerprint(self._model), self._optimizer.rule.name
        progress = self._steps, self._epochs, self._position, self._seed
        Checkpoint(model, optimizer, *progress, self._batch_types, state).save(path)

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Go on from a checkpoint, at this trainer's learning rate. An error changes nothing."""
        with blame(f"checkpoint {os.fspath(path)!r}"):
            checkpoint = Checkpoint.load(path)
            checkpoint.require(self._model, self._optimizer.rule.name)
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
                    "it was saved with another optimizer or loss scaling, or with other weights "
                    f"frozen: only one side has {quoted(odd[:4])}"
                )
            session.write(checkpoint.state)
            session.update_optimizer(self._optimizer)
        self._session, self._batch_types = session, checkpoint.batch_types
        self._steps, self._seed = checkpoint.steps, checkpoint.seed
        self._position = self._loaded_position = checkpoint.position
        self._epochs, self._splitter = checkpoint.epochs, self._new_splitter()
