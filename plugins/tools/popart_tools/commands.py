"""What each command of the `popart` program does."""

from __future__ import annotations

import os
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np

import popart
from popart.plugin import NDArray, PopartError, registry
from popart_tools.batches import whole_number
from popart_tools.data_files import hold_out, read_arrays
from popart_tools.progress import describe_epoch
from popart_tools.schedules import Schedule
from popart_tools.trainer import Trainer


def _say(message: object) -> None:
    if popart.ranks().index:
        return
    try:
        print(message, flush=True)
    except BrokenPipeError:
        # A reader that has left, such as `head`, is no reason to lose the training.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def train(arguments: Namespace) -> None:
    popart.ranks().on_first(lambda: _check_files(arguments))
    trainer = Trainer(
        arguments.model,
        arguments.loss,
        arguments.optimizer,
        arguments.learning_rate,
        train=arguments.train,
        freeze=arguments.freeze or (),
        device=arguments.device,
        output=arguments.output_tensor,
        class_axis=arguments.class_axis,
        seed=arguments.seed,
        options=_options(arguments),
        max_gradient_norm=arguments.max_gradient_norm,
    )
    data, validation = _read_data(arguments)
    epochs = whole_number("epochs", arguments.epochs, 1)
    if arguments.schedule != "constant" or arguments.warmup:
        steps = epochs * (trainer.steps_per_epoch(data, arguments.batch_size) or 0)
        peak = trainer.learning_rate
        trainer.learning_rate = Schedule(arguments.schedule, peak, steps, arguments.warmup)
    checkpoint = arguments.checkpoint
    # If the first rank has the file, a rank that lacks it must fail, and not start afresh.
    if checkpoint and popart.ranks().broadcast(np.array(checkpoint.exists())):
        trainer.load_checkpoint(checkpoint)
        _say(f"resuming from {str(checkpoint)!r} after {trainer.steps} steps")

    def report(epoch: int, results: dict[str, float]) -> None:
        if epoch == 1:
            selection = trainer.selection()
            summary = f"training {len(selection.trained)} tensors, {len(selection.frozen)} frozen"
            _say(selection if arguments.verbose else summary)
        _say(describe_epoch(trainer.epochs, epochs, results))

    if (remaining := epochs - trainer.epochs) > 0:
        saving = {"checkpoint": checkpoint, "checkpoint_every": arguments.checkpoint_every}
        trainer.fit(data, remaining, arguments.batch_size, validation, on_epoch=report, **saving)
    trainer.save(arguments.destination)
    _say(f"saved {str(arguments.destination)!r}")


def _options(arguments: Namespace) -> popart.SessionOptions:
    modes = popart.RecomputationType
    return popart.SessionOptions(
        enableGradientAccumulation=True,
        accumulationFactor=whole_number("--accumulate", arguments.accumulate, 1),
        autoRecomputation=modes.Standard if arguments.recompute else modes.NoRecompute,
    )


def _check_files(arguments: Namespace) -> None:
    _check_destination(arguments.destination, arguments.data, arguments.validation)
    if checkpoint := arguments.checkpoint:
        _check_destination(checkpoint, arguments.data, arguments.validation)
        if checkpoint.resolve() == arguments.destination.resolve():
            raise PopartError(
                f"the checkpoint and the tuned model cannot both be {str(checkpoint)!r}"
            )


def _read_data(arguments: Namespace) -> tuple[dict[str, NDArray], dict[str, NDArray] | None]:
    data = read_arrays(arguments.data)
    if arguments.validation is None:
        return data, None
    try:
        fraction = float(arguments.validation)
    except ValueError:
        return data, read_arrays(Path(arguments.validation))
    return hold_out(data, fraction, arguments.seed)


def _check_destination(path: Path, *data_files: str | Path | None) -> None:
    """Fail now, and not after hours of training."""
    try:
        if path.exists() and not path.is_file():
            raise PopartError(f"cannot write {str(path)!r}: it is a folder or a special file")
        if path.resolve() in [Path(each).resolve() for each in data_files if each]:
            raise PopartError(f"cannot write {str(path)!r}: that would overwrite the data")
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise PopartError(f"cannot write {str(path)!r}: {error.strerror}") from None


def plugins(arguments: Namespace) -> None:
    for kind in ("ops", "patterns", "transforms", "optimizers", "devices"):
        _say(f"{kind}: {', '.join(registry.advertised(kind)) or 'none'}")
