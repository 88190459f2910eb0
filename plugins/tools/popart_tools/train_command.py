"""`popart train`."""

from __future__ import annotations

import re
from argparse import Namespace
from pathlib import Path

import numpy as np

import popart
from popart.plugin import NDArray, OnnxModel, PopartError, blame, quoted
from popart_tools.batches import LABELS, whole_number
from popart_tools.columns import Columns, Target
from popart_tools.data_files import hold_out, is_table, read_arrays, read_table
from popart_tools.destinations import check_destinations
from popart_tools.lora import LoRA
from popart_tools.losses import BUILT_IN
from popart_tools.objective import only_float_output
from popart_tools.progress import describe_epoch
from popart_tools.schedules import Schedule
from popart_tools.terminal import as_json, say
from popart_tools.trainer import Trainer

Arrays = dict[str, NDArray]
Losses = str | dict[str, tuple[str, float]]

_TERM = re.compile(r"(.+)=(?:(\d*\.?\d+(?:e-?\d+)?)\*)?(\w+)")


def run(arguments: Namespace) -> None:
    def tell(message: object, is_data: bool = False) -> None:
        if not popart.ranks().index and is_data == arguments.json:
            say(message)

    popart.ranks().on_first(lambda: _check_files(arguments))
    model, loss = OnnxModel.load(arguments.model), _losses(arguments.loss or ["cross_entropy"])
    data, validation = _read_data(arguments, model, loss)
    decay = {} if arguments.weight_decay is None else {"weight_decay": arguments.weight_decay}
    trainer = Trainer(
        model,
        loss,
        arguments.optimizer,
        arguments.learning_rate,
        train=arguments.train,
        freeze=arguments.freeze or (),
        lora=lora_of(arguments, arguments.lora_alpha),
        device=arguments.device,
        output=arguments.output_tensor,
        class_axis=arguments.class_axis,
        seed=arguments.seed,
        options=_options(arguments),
        max_gradient_norm=arguments.max_gradient_norm,
        **decay,
    )
    epochs = whole_number("epochs", arguments.epochs, 1)
    if arguments.schedule != "constant" or arguments.warmup:
        steps = epochs * (trainer.steps_per_epoch(data, arguments.batch_size) or 0)
        peak = trainer.learning_rate
        trainer.learning_rate = Schedule(arguments.schedule, peak, steps, arguments.warmup)
    checkpoint = arguments.checkpoint
    # If the first rank has the file, a rank that lacks it must fail, and not start afresh.
    if arguments.resume and popart.ranks().broadcast(np.array(checkpoint.exists())):
        trainer.load_checkpoint(checkpoint)
        tell(f"resuming from {str(checkpoint)!r} after {trainer.steps} steps")
    elif arguments.resume:
        tell(f"starting afresh, as there is no {str(checkpoint)!r} yet")

    def report(epoch: int, results: dict[str, float]) -> None:
        if epoch == 1:
            selection = trainer.selection()
            summary = f"training {len(selection.trained)} tensors, {len(selection.frozen)} frozen"
            tell(selection if arguments.verbose else summary)
            for output, names in Columns.of(model).classes.items() if arguments.label else ():
                tell(f"classes of {output!r}, from 0: {quoted(names)}")
        tell(describe_epoch(trainer.epochs, epochs, results))
        tell(as_json(trainer.history[-1]), is_data=True)

    if (remaining := epochs - trainer.epochs) > 0:
        files = {key: vars(arguments)[key] for key in ("checkpoint_every", "history", "plot")}
        sized = data, remaining, arguments.batch_size, validation
        trainer.fit(*sized, on_epoch=report, checkpoint=checkpoint, **files)
    trainer.save(arguments.destination)
    tell(f"saved {str(arguments.destination)!r}")


def lora_of(arguments: Namespace, alpha: float | None = None) -> LoRA | None:
    if arguments.lora is None and (alpha is not None or arguments.lora_target):
        raise PopartError("--lora-alpha and --lora-target need --lora RANK")
    return None if arguments.lora is None else LoRA(arguments.lora, alpha, arguments.lora_target)


def _losses(given: list[str]) -> Losses:
    terms = [found for found in map(_TERM.fullmatch, given) if found]
    if len(given) == 1 and not terms:
        return given[0]
    losses = {term[1]: (term[3], float(term[2] or 1)) for term in terms}
    if len(losses) < len(given):
        raise PopartError(
            f"several losses each need their own output, as in digit=cross_entropy or "
            f"angle=0.5*mse, got {quoted(given)}"
        )
    return losses


def _options(arguments: Namespace) -> popart.SessionOptions:
    modes = popart.RecomputationType
    return popart.SessionOptions(
        enableGradientAccumulation=True,
        accumulationFactor=whole_number("--accumulate", arguments.accumulate, 1),
        autoRecomputation=modes.Standard if arguments.recompute else modes.NoRecompute,
    )


def _check_files(arguments: Namespace) -> None:
    checkpoint = arguments.checkpoint
    data = {"the data": arguments.data, "the validation data": arguments.validation}
    by_products = checkpoint, arguments.history, arguments.plot
    check_destinations([arguments.destination, *by_products], data)
    check_destinations(by_products, {"the model": arguments.model})
    if arguments.resume and not checkpoint:
        raise PopartError("--resume needs --checkpoint FILE")
    if checkpoint and checkpoint.exists() and not arguments.resume:
        raise PopartError(
            f"the checkpoint {str(checkpoint)!r} exists: go on from it with --resume, or remove it"
        )


def _targets(arguments: Namespace, model: OnnxModel, loss: Losses) -> list[Target]:
    labels = arguments.label
    if isinstance(loss, dict):
        if len(labels := labels or list(loss)) != len(loss):
            raise PopartError(f"needs a --label for each of {quoted(loss)}, got {quoted(labels)}")
        return [Target(x, [name], x, loss[x][0]) for x, name in zip(loss, labels, strict=True)]
    if loss not in BUILT_IN:
        if labels:
            raise PopartError(f"--label is for a built-in loss, but the loss is {loss!r}")
        return []
    if not labels:
        raise PopartError("a table needs --label COLUMN, to say what to predict")
    output = arguments.output_tensor or only_float_output(model, "--output-tensor")
    return [Target(LABELS, labels, output, loss)]


def _read_data(
    arguments: Namespace, model: OnnxModel, loss: Losses
) -> tuple[Arrays, Arrays | None]:
    """Also records in `model` how a table was read."""
    columns = Columns.of(model)

    def read(path: Path, learn: bool) -> Arrays:
        if not is_table(path):
            if learn and (arguments.label or arguments.ignore or arguments.decimal):
                raise PopartError(
                    f"--label, --ignore and --decimal need a table, got {str(path)!r}"
                )
            return read_arrays(path)
        targets = _targets(arguments, model, loss)
        labels = [name for target in targets for name in target.columns]
        with blame(repr(str(path))):
            table = read_table(path, labels, arguments.decimal)
            if learn or not columns.features:
                columns.choose_features(model, table, [*labels, *arguments.ignore])
            arrays = columns.inputs(model, table)
            arrays |= {each.key: columns.labels(model, table, each, learn) for each in targets}
        columns.store(model)
        return arrays

    data = read(arguments.data, learn=True)
    if arguments.validation is None:
        return data, None
    try:
        fraction = float(arguments.validation)
    except ValueError:
        return data, read(Path(arguments.validation), learn=False)
    return hold_out(data, fraction, arguments.seed)
