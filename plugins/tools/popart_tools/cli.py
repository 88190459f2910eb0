"""The `popart` command. A command imports what it needs when it runs, so that help is instant."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from popart_tools import profile_command
from popart_tools.terminal import printable


def _add_train(parser: argparse.ArgumentParser) -> None:
    add: Callable[..., object] = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="an .onnx file")
    add(
        "data",
        metavar="DATA",
        type=Path,
        help="a .csv table, or an .npz file with the inputs by name and 'labels'",
    )
    add("-o", dest="destination", metavar="FILE", type=Path, required=True, help="the tuned model")
    add = _add_table(parser)
    add("--label", metavar="COLUMN", action="append", help="what to predict; repeatable")
    add = parser.add_argument_group("training").add_argument
    add(
        "--loss",
        action="append",
        help="cross_entropy (the default), binary_cross_entropy, mse, l1, or a tensor's name; "
        "for several outputs, repeat it as OUTPUT=LOSS or OUTPUT=WEIGHT*LOSS",
    )
    add("--output-tensor", metavar="NAME", help="what the loss reads, if there are several outputs")
    add("--class-axis", metavar="N", type=int, help="if the labels' shape does not tell")
    add("--epochs", metavar="N", type=int, default=1, help="default: 1")
    add("--batch-size", metavar="N", type=int, help="default: the model's fixed size, or else 32")
    add(
        "--optimizer",
        metavar="NAME",
        default="adamw",
        help="default: adamw; `popart plugins` lists all",
    )
    add("--learning-rate", "--lr", metavar="RATE", type=float, help="default: the optimizer's")
    add(
        "--schedule",
        metavar="SHAPE",
        default="constant",
        help="constant (default), linear or cosine",
    )
    add("--warmup", metavar="STEPS", type=int, default=0, help="for the learning rate to rise in")
    add("--weight-decay", metavar="RATE", type=float, help="default: the optimizer's")
    add("--max-gradient-norm", metavar="NORM", type=float, help="clip the gradients to this")
    add(
        "--accumulate", metavar="N", type=int, default=1, help="cut each batch in N, to save memory"
    )
    add("--recompute", action="store_true", help="keep fewer activations, to save memory")
    add("--seed", metavar="N", type=int, default=0, help="for shuffling and dropout; default: 0")
    add("--device", metavar="NAME", default="cpu", help="default: cpu")
    add = _add_selection(parser)
    add(
        "--lora-alpha", metavar="ALPHA", type=float, help="the scale is ALPHA / RANK; default: RANK"
    )
    add = parser.add_argument_group("watching and resuming").add_argument
    add(
        "--validation",
        metavar="FILE|FRACTION",
        help="held-out data: another file, or a share of DATA such as 0.1",
    )
    add("--checkpoint", metavar="FILE", type=Path, help="written after each epoch")
    add("--checkpoint-every", metavar="STEPS", type=int, help="write the checkpoint this often too")
    add("--resume", action="store_true", help="go on from the checkpoint, if it exists")
    add("--history", metavar="FILE", type=Path, help="a .csv file with a row for each epoch")
    add("--plot", metavar="FILE", type=Path, help="the loss, as .png, .svg or .pdf")
    add("-v", "--verbose", action="store_true", help="list what trains and what does not, and why")
    add("--json", action="store_true", help="print a line of JSON for each epoch")


def _add_table(parser: argparse.ArgumentParser) -> Callable[..., object]:
    add = parser.add_argument_group("tables").add_argument
    add("--ignore", metavar="COLUMN", action="append", default=[], help="not an input; repeatable")
    add(
        "--decimal", metavar="MARK", choices=[".", ","], help="'.' or ',', if the file leaves doubt"
    )
    return add


def _add_selection(parser: argparse.ArgumentParser) -> Callable[..., object]:
    add = parser.add_argument_group("what trains").add_argument
    add("--train", metavar="PATTERN", action="append", help="train only these weights; repeatable")
    add("--freeze", metavar="PATTERN", action="append", help="keep these weights; repeatable")
    add("--lora", metavar="RANK", type=int, help="train low-rank adapters, and what --train names")
    add("--lora-target", metavar="PATTERN", action="append", help="adapt only these; repeatable")
    return add


def _add_run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="an .onnx file")
    add("data", metavar="DATA", type=Path, help="a .csv table, or an .npz file of inputs by name")
    add("-o", dest="destination", metavar="FILE", type=Path, help="an .npz or a .csv file to write")
    add("--tensor", metavar="NAME", action="append", help="in place of the outputs; repeatable")
    add("--batch-size", metavar="N", type=int, help="run this many examples at a time")
    add("--device", metavar="NAME", default="cpu", help="default: cpu")
    add("--json", action="store_true", help="print every value, as JSON")
    _add_table(parser)


def _add_inspect(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="an .onnx file")
    add("-v", "--verbose", action="store_true", help="list every weight")
    add("--json", action="store_true", help="print JSON")
    _add_selection(parser)


_EXAMPLES = """examples:
  popart inspect model.onnx
  popart train model.onnx flowers.csv --label species --epochs 20 --validation 0.2 -o tuned.onnx
  popart run tuned.onnx new_flowers.csv

The exit status is 0 on success, 1 on an error, 2 on wrong usage and 130 on an interrupt."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="popart",
        description="Train and run ONNX models.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "fine-tune a model, and write it as a plain .onnx file"
    _add_train(commands.add_parser("train", help=summary, description=summary))
    summary = "compute a model's outputs"
    _add_run(commands.add_parser("run", help=summary, description=summary))
    summary = "show a model's inputs, outputs, ops and size, and what would train"
    _add_inspect(commands.add_parser("inspect", help=summary, description=summary))
    summary = "predict whether a model fits IPUs, and how fast it runs there"
    profile_command.add_arguments(commands.add_parser("profile", help=summary, description=summary))
    summary = "list the installed plugins, and fail if one is broken or clashes with another"
    plugins = commands.add_parser("plugins", help=summary, description=summary)
    plugins.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _report(kind: str, message: object) -> None:
    print(f"popart: {kind}: {printable(str(message))}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    from popart.plugin import PopartError

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _report("warning", message)
            import_module(f"popart_tools.{arguments.command}_command").run(arguments)
    except (PopartError, MemoryError) as error:
        _report("error", str(error) or "out of memory")
        return 1
    except KeyboardInterrupt:
        _report("error", "interrupted")
        return 130
    return 0
