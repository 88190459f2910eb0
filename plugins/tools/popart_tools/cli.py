"""The `popart` command. A command imports what it needs when it runs, so that help is instant."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path


def _add_train(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="an .onnx file")
    add("data", metavar="DATA", type=Path, help="an .npz file: the inputs by name, and 'labels'")
    add("-o", dest="destination", metavar="FILE", type=Path, required=True, help="the tuned model")
    add(
        "--loss",
        default="cross_entropy",
        help="cross_entropy (the default), binary_cross_entropy, mse, l1, or a tensor's name",
    )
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
    add("--max-gradient-norm", metavar="NORM", type=float, help="clip the gradients to this")
    add(
        "--accumulate", metavar="N", type=int, default=1, help="cut each batch in N, to save memory"
    )
    add("--recompute", action="store_true", help="keep fewer activations, to save memory")
    add(
        "--checkpoint", metavar="FILE", type=Path, help="written after each epoch, and resumed from"
    )
    add("--checkpoint-every", metavar="STEPS", type=int, help="write the checkpoint this often too")
    add("--train", metavar="PATTERN", action="append", help="train only these weights; repeatable")
    add("--freeze", metavar="PATTERN", action="append", help="keep these weights; repeatable")
    add(
        "--validation",
        metavar="FILE|FRACTION",
        help="held-out data: an .npz file, or a share of DATA such as 0.1",
    )
    add("--output-tensor", metavar="NAME", help="what the loss reads, if there are several outputs")
    add("--class-axis", metavar="N", type=int, help="if the labels' shape does not tell")
    add("--seed", metavar="N", type=int, default=0, help="for shuffling and dropout; default: 0")
    add("--device", metavar="NAME", default="cpu", help="default: cpu")
    add("-v", "--verbose", action="store_true", help="list what trains and what does not, and why")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="popart", description="Train ONNX models.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "fine-tune a model, and write it as a plain .onnx file"
    _add_train(commands.add_parser("train", help=summary, description=summary))
    commands.add_parser("plugins", help="list the installed plugins")
    return parser


def _report(kind: str, message: object) -> None:
    # Names come from files, so nothing in them may move the cursor or start a new line.
    text = "".join(x if x.isprintable() else repr(x)[1:-1] for x in str(message))
    print(f"popart: {kind}: {text}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    from popart.plugin import PopartError

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _report("warning", message)
            getattr(import_module("popart_tools.commands"), arguments.command)(arguments)
    except (PopartError, MemoryError) as error:
        _report("error", str(error) or "out of memory")
        return 1
    except KeyboardInterrupt:
        _report("error", "interrupted")
        return 130
    return 0
