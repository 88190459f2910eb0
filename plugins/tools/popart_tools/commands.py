"""What each command of the `popart` program does."""

from __future__ import annotations

import os
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from popart.plugin import NDArray, PopartError, registry
from popart_tools.data_files import hold_out, read_arrays
from popart_tools.progress import describe_epoch
from popart_tools.trainer import Trainer


def _say(message: object) -> None:
    try:
        print(message, flush=True)
    except BrokenPipeError:
        # A reader that has left, such as `head`, is no reason to lose the training.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def train(arguments: Namespace) -> None:
    _check_destination(arguments.destination, arguments.data, arguments.validation)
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
    )
    data, validation = _read_data(arguments)

    def report(epoch: int, results: dict[str, float]) -> None:
        if epoch == 1:
            selection = trainer.selection()
            summary = f"training {len(selection.trained)} tensors, {len(selection.frozen)} frozen"
            _say(selection if arguments.verbose else summary)
        _say(describe_epoch(epoch, arguments.epochs, results))

    trainer.fit(data, arguments.epochs, arguments.batch_size, validation, on_epoch=report)
    trainer.save(arguments.destination)
    _say(f"saved {str(arguments.destination)!r}")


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
