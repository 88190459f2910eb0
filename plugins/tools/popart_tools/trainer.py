"""`popart.Trainer`: fine-tunes an ONNX model as it was exported."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

import popart
from popart.plugin import (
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
    convert,
    input_types,
    quoted,
)
from popart_tools.batches import (
    Batch,
    Batches,
    Data,
    count_examples,
    fixed_batch_size,
    named_batch,
    smallest_types,
    take_rows,
    whole_number,
)
from popart_tools.checkpoint import Checkpoint, Position, fingerprint
from popart_tools.destinations import check_destinations
from popart_tools.epochs import remaining, start_epoch
from popart_tools.evaluation import Evaluator, predict
from popart_tools.history import FilePath, Recorder
from popart_tools.lora import LoRA, adapt
from popart_tools.objective import EXAMPLES, LOSS, Loss, choose_objective
from popart_tools.optimizers import (
    choose_optimizer,
    learning_rate_of,
    set_safeguards,
    with_learning_rate,
)
from popart_tools.progress import progress_bar
from popart_tools.selection import Selection, Selector, as_patterns
from popart_tools.settings import choose_options, choose_ranks, create_device
from popart_tools.stepping import Stepper


class Trainer:
    """Trains a model's weights. The forward pass, gradients and update are one compiled program.

    Args:
        source: A path, a serialised model or a `ModelProto`.
        loss: "cross_entropy", "binary_cross_entropy", "mse", "l1", the name of a tensor,
            `{output: name or (name, weight)}`, or `function(outputs, batch)` of traced arrays.
        optimizer: A registered name, or an object such as `popart.Adam({...})`.
        learning_rate: A number, or a function of the number of updates made. By default the
            optimizer's own.
        train: Names or shell-style patterns of the only weights to train.
        freeze: Names or patterns of weights to leave alone.
        lora: A rank or a `popart.LoRA`. Only its adapters and the matches of `train` train.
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
        loss: Loss = "cross_entropy",
        optimizer: str | Optimizer = "adamw",
        learning_rate: float | Callable[[int], float] | None = None,
        *,
        train: str | Iterable[str] | None = None,
        freeze: str | Iterable[str] = (),
        lora: int | LoRA | None = None,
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
        train, freeze = None if train is None else as_patterns(train), as_patterns(freeze)
        settings = choose_options(options, loaded, loss_scaling)
        self._ranks = ranks = choose_ranks(distributed, settings)
        self._seed = whole_number("the seed", seed, 0)
        self._adapted = None if lora is None else adapt(loaded, lora, self._seed, train, freeze)
        model = self._adapted.model if self._adapted else loaded
        is_ours = loaded is not source and lora is None
        self._new_session: Callable[[], Session] = lambda: Session(
            model, create_device(device), takes_weights=is_ours
        )
        self._session = self._new_session()
        if ranks.count > 1:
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
        adapters = self._adapted.factors if self._adapted else ()
        self._selector = Selector(self._model, train, freeze, adapters)
        self._selection: Selection | None = None
        self._batch_types: dict[str, TensorType] | None = None
        self._answers: Mapping[str, NDArray] = {}
        self._steps = self._epochs = 0
        self._position: Position | None = None
        self._loaded_position: Position | None = None
        self.history: list[dict[str, float]] = []
        """Each finished epoch's results, with its "epoch" and the "steps" made by then."""
        self._template = Plan(
            {},
            optimizer=self._optimizer,
            trained=self._choose_weights,
            options=settings,
            ranks=ranks,
            ipus=self._session.device.ipus,
            compensated=not settings.get("enableStochasticRounding"),
        )
        self._parts = self._template.parts // ranks.count
        self._stepper = Stepper(self._session, self._objective, self._template)
        self._evaluator = Evaluator(self._objective)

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
        self._answers = graph.answers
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
            graph = self._import(named_batch(batch, self._model.inputs))
            self._objective.add(graph)
        else:
            with blame("cannot tell what trains without a batch"):
                graph = self._session.import_graph(smallest_types(self._model))
                self._objective.add_stand_in(graph)
        return self._selector.select(graph, graph.tensor(LOSS))[0]

    def _import(self, batch: Mapping[str, NDArray]) -> Graph:
        if size := fixed_batch_size(self._model):
            batch = take_rows(batch, np.arange(size) % count_examples(batch))
        feeds, extra = self._objective.feeds(batch)
        types = input_types(self._model.inputs, feeds, extra)
        arrays = {name: convert(name, feeds[name], each.dtype) for name, each in types.items()}
        return self._session.import_graph(types, inputs=arrays)

    def step(self, batch: Batch | Sequence[Any]) -> float:
        """Update the weights once, and return the loss before it. An error updates nothing."""
        named = batch if type(batch) is dict else named_batch(batch, self._model.inputs)
        return self._step(named, None)

    def _step(self, batch: Batch, rows: int | None) -> float:
        try:
            if self._schedule and (rate := self.learning_rate) != learning_rate_of(self._optimizer):
                self._set_rate(rate)
            loss = self._stepper.step(batch, rows)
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
        checkpoint: FilePath | None = None,
        checkpoint_every: int | None = None,
        history: FilePath | None = None,
        plot: FilePath | None = None,
    ) -> list[dict[str, float]]:
        """Train on arrays by name, or on an iterable of batches, which is taken in its order.

        Returns, for each epoch, its mean "loss" and what `evaluate` gives on `validation`, as
        "validation_loss" and "validation_accuracy". `on_epoch` gets each with its number, from 1.
        The file `checkpoint` is written after each epoch, and every `checkpoint_every` steps. An
        epoch that a loaded checkpoint was in the middle of is finished as the first of `epochs`.
        `history` is a CSV file with a row for each epoch, and `plot` a picture of the loss.
        """
        epochs, ranks = whole_number("epochs", epochs, 1), self._ranks
        every = (
            None
            if checkpoint_every is None
            else whole_number("checkpoint_every", checkpoint_every, 1)
        )
        if every and not checkpoint:
            raise PopartError("checkpoint_every needs a file to write, as checkpoint=")
        recorder = Recorder(history, plot)
        ranks.on_first(lambda: check_destinations([checkpoint, history, plot]))
        batches = self._checked(Batches(self._model, data, batch_size, epochs, parts=self._parts))
        held_out = None
        if validation is not None:
            with blame("validation"):
                is_sized = batch_size and isinstance(validation, Mapping)
                size = -(-(batch_size or 0) // self._parts) if is_sized else None
                held_out = self._for_evaluation(validation, size, epochs)
        results, steps = [], self._steps_in(batches)
        with progress_bar(steps and steps * epochs, progress and not ranks.index) as show:
            for epoch in range(1, epochs + 1):
                loaded, self._loaded_position = self._loaded_position, None
                self._position = at = start_epoch(batches, shuffle, ranks, self._steps, loaded)
                seed = self._seed if shuffle else None
                for batch, examples, rows in remaining(batches, at, seed, ranks):
                    at.advance(loss := self._step(batch, rows), examples)
                    recorder.add_step(loss)
                    show(self._epochs + 1, examples, at.mean_loss)
                    if checkpoint and every and not self._steps % every:
                        self.save_checkpoint(checkpoint)
                results.append(self._finish_epoch(at.mean_loss, held_out, checkpoint))
                if history:
                    ranks.on_first(lambda: recorder.write_table(self.history))
                if on_epoch:
                    on_epoch(epoch, results[-1])
        if plot:
            ranks.on_first(lambda: recorder.write_plot(self.history, self._steps))
        return results

    def _finish_epoch(
        self, loss: float, held_out: Batches | None, checkpoint: FilePath | None
    ) -> dict[str, float]:
        self._position, self._epochs, results = None, self._epochs + 1, {"loss": loss}
        try:
            with blame("validation"):
                figures = self._evaluator(self._session, held_out) if held_out else {}
            results |= {f"validation_{name}": x for name, x in figures.items()}
        finally:  # A validation that fails must not lose the epoch.
            self.history.append({"epoch": self._epochs, "steps": self._steps, **results})
            if checkpoint:
                self.save_checkpoint(checkpoint)
        return results

    def steps_per_epoch(self, data: Data, batch_size: int | None = None) -> int | None:
        """For laying out a schedule. None if the data has no length."""
        return self._steps_in(Batches(self._model, data, batch_size, 1, parts=self._parts))

    def _steps_in(self, batches: Batches) -> int | None:
        return batches.count and -(-batches.count // self._ranks.count)

    def _checked(self, batches: Batches) -> Batches:
        if batches.arrays:
            self._objective.check_data(self._import(next(batches.epoch()).batch), batches.arrays)
        return batches

    def _for_evaluation(self, data: Data, batch_size: int | None, passes: int) -> Batches:
        fill = self._objective.can_skip_rows
        return self._checked(Batches(self._model, data, batch_size, passes, fill))

    def evaluate(self, data: Data, batch_size: int | None = None) -> dict[str, float]:
        """The mean "loss" in inference mode, and for a classification loss the "accuracy"."""
        return self._evaluator(self._session, self._for_evaluation(data, batch_size, 1))

    def predict(self, data: Data, batch_size: int | None = None) -> dict[str, NDArray]:
        """The model's outputs for every example, in inference mode. Labels may be left in."""
        batches = Batches(self._model, data, batch_size, 1)
        return predict(self._session, batches, self._model.outputs)

    def save(self, path: FilePath) -> None:
        """Write a plain inference model with the present weights, atomically."""
        self._ranks.on_first(partial(self._write_model, path))

    def _write_model(self, path: FilePath) -> None:
        self._require_finite_weights()
        session = self._session
        if self._adapted:
            session = Session(self._adapted.original, "reference")
            session.write(self._adapted.merge(self.weights))
        session.save(path)

    def _require_finite_weights(self) -> None:
        """A gradient can be NaN where the loss is not, and must not cost the last good file."""
        for name in self._selection.trained if self._selection else ():
            if not np.isfinite(self._session.read(name)).all():
                raise PopartError(
                    f"nothing is saved: by step {self._steps}, a gradient or an update has made "
                    f"the weight {name!r} NaN or infinite"
                )

    def save_checkpoint(self, path: FilePath) -> None:
        """Write the weights, the optimizer's state, the random state and how far training is."""
        self._ranks.on_first(partial(self._write_checkpoint, path))

    def _write_checkpoint(self, path: FilePath) -> None:
        self._require_finite_weights()
        state = {name: self._session.read(name) for name in self._session.state_types}
        model, optimizer = fingerprint(self._model), self._optimizer.rule.name
        progress = self._steps, self._epochs, self._position, self._seed
        types, answers = self._batch_types, self._answers
        Checkpoint(model, optimizer, *progress, types, state, self.history, answers).save(path)

    def load_checkpoint(self, path: FilePath) -> None:
        """Go on from a checkpoint, at this trainer's learning rate. An error changes nothing."""
        with blame(f"checkpoint {os.fspath(path)!r}"):
            checkpoint = Checkpoint.load(path)
            checkpoint.require(self._model, self._optimizer.rule.name)
            # Loaded into a new session, which takes over only once all has gone well.
            session, before = self._new_session(), (self._batch_types, self._answers)
            session.update_optimizer(self._optimizer)
            try:
                if checkpoint.batch_types:
                    session.specialise(
                        self._stepper.usual_plan, checkpoint.batch_types, checkpoint.answers
                    )
            finally:
                self._batch_types, self._answers = before
            if odd := sorted(session.state_types.keys() ^ checkpoint.state.keys()):
                raise PopartError(
                    "it was saved with another optimizer or loss scaling, or with other weights "
                    f"frozen: only one side has {quoted(odd[:4])}"
                )
            session.write(checkpoint.state)
            session.update_optimizer(self._optimizer)
        self._session, self._batch_types = session, checkpoint.batch_types
        self._answers = checkpoint.answers
        self._steps, self._seed = checkpoint.steps, checkpoint.seed
        self._position = self._loaded_position = checkpoint.position
        self._epochs, self.history = checkpoint.epochs, checkpoint.history
        self._stepper = Stepper(session, self._objective, self._template)
