"""A trainer's whole state in one safetensors file."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass

import numpy as np
import safetensors.numpy

from popart.plugin import NDArray, OnnxModel, PopartError, TensorType, replacing

FORMAT_VERSION = 1
_HEADER = "popart_checkpoint"
# Keeps a tensor's name apart from those that safetensors reserves.
_STATE, _ANSWER = "state/", "answer/"


@dataclass
class Position:
    """How far an unfinished epoch has got."""

    layout: str
    """How its data was cut into steps."""
    first_step: int
    steps: int = 0
    examples: int = 0
    total_loss: float = 0.0

    def advance(self, loss: float, examples: int) -> None:
        self.total_loss += loss * examples
        self.examples += examples
        self.steps += 1

    @property
    def mean_loss(self) -> float:
        return self.total_loss / self.examples


@dataclass(frozen=True)
class Checkpoint:
    model: str
    """The model's `fingerprint`."""
    optimizer: str
    steps: int
    epochs: int
    position: Position | None
    seed: int
    batch_types: dict[str, TensorType] | None
    """Those of a batch that was trained on. The optimizer's state is laid out from them."""
    state: dict[str, NDArray]
    history: list[dict[str, float]]
    answers: Mapping[str, NDArray]
    """The values in that batch which decided shapes."""

    def require(self, model: OnnxModel, optimizer: str) -> None:
        if self.model != fingerprint(model):
            raise PopartError("it belongs to another model, with other ops or weights")
        if self.optimizer != optimizer:
            raise PopartError(f"needs the optimizer {optimizer!r}, got {self.optimizer!r}")

    def save(self, path: str | os.PathLike[str]) -> None:
        types = (self.batch_types or {}).items()
        header = {
            "version": FORMAT_VERSION,
            "model": self.model,
            "optimizer": self.optimizer,
            "steps": self.steps,
            "epochs": self.epochs,
            "position": self.position and asdict(self.position),
            "seed": self.seed,
            "history": self.history,
            "batch": {name: [x.shape, x.dtype.name] for name, x in types} or None,
        }
        tensors = {_STATE + name: data for name, data in self.state.items()}
        tensors |= {
            _ANSWER + k: x.copy() for k, x in self.answers.items() if x.dtype.kind in "biuf"
        }
        with replacing(path) as file:
            file.write(safetensors.numpy.save(tensors, {_HEADER: json.dumps(header)}))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Checkpoint:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = json.loads((file.metadata() or {})[_HEADER])
                if header["version"] != FORMAT_VERSION:
                    raise PopartError(
                        f"needs format version {FORMAT_VERSION}, got {header['version']!r}"
                    )
                names = file.keys()
                state, answers = (
                    {x.removeprefix(kind): file.get_tensor(x) for x in names if x.startswith(kind)}
                    for kind in (_STATE, _ANSWER)
                )
            types = header["batch"] and {
                name: TensorType(tuple(shape), np.dtype(dtype))
                for name, (shape, dtype) in header["batch"].items()
            }
            steps, epochs, seed = (int(header[key]) for key in ("steps", "epochs", "seed"))
            position = header["position"] and Position(**header["position"])
            owner, history = (header["model"], header["optimizer"]), header.get("history", [])
            return cls(*owner, steps, epochs, position, seed, types, state, list(history), answers)
        except OSError as error:
            raise PopartError(f"cannot be read: {error.strerror or error}") from None
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
            raise PopartError("not a checkpoint, or one that is cut short or damaged") from None


def fingerprint(model: OnnxModel) -> str:
    """Depends on a model's ops and on its weights' names and shapes, but not on their values."""
    ops = [node.op_type for node in model.proto.graph.node if node.op_type != "Constant"]
    weights = sorted((name, str(TensorType.of(x))) for name, x in model.initializers.items())
    return hashlib.sha256(json.dumps([ops, weights]).encode()).hexdigest()
