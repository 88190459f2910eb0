"""Nine training workloads in PyTorch: float32, ten classes, cross-entropy and Adam.

Each family takes its sizes as parameters, so that other sizes can be tried as easily.
"""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import popart

CLASSES = 10
LEARNING_RATE = 1e-3

Batch = dict[str, np.ndarray]


class Mean(nn.Module):
    def __init__(self, *axes: int) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(self.axes)


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body = body
        self.shortcut = nn.Identity() if shortcut is None else shortcut

    def forward(self, x: Tensor) -> Any:
        return self.body(x) + self.shortcut(x)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Any:
        batch, length, width = x.shape
        projected = self.project(x).reshape(batch, length, 3, self.heads, -1)
        query, key, value = projected.permute(2, 0, 3, 1, 4).unbind()
        mixed = functional.scaled_dot_product_attention(query, key, value)
        return self.merge(mixed.transpose(1, 2).reshape(batch, length, width))


class LastState(nn.Module):
    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(features, hidden, batch_first=True)

    def forward(self, x: Tensor) -> Any:
        _, (hidden, _) = self.lstm(x)
        return hidden[0]


def mlp(*widths: int) -> nn.Sequential:
    hidden = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], CLASSES))


def cnn(side: int, channels: Sequence[int], hidden: int) -> nn.Sequential:
    stages = [
        nn.Sequential(nn.Conv2d(before, after, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2))
        for before, after in pairwise(channels)
    ]
    features = channels[-1] * (side >> len(stages)) ** 2
    return nn.Sequential(*stages, nn.Flatten(), mlp(features, hidden))


def _normalised(before: int, after: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


def resnet(channels: Sequence[int], strides: Sequence[int]) -> nn.Sequential:
    layers = [_normalised(3, channels[0], 3), nn.ReLU()]
    for (before, after), stride in zip(pairwise([channels[0], *channels]), strides, strict=True):
        body = [_normalised(before, after, 3, stride), nn.ReLU(), _normalised(after, after, 3)]
        shortcut = None if (before, 1) == (after, stride) else _normalised(before, after, 1, stride)
        layers += [Residual(nn.Sequential(*body), shortcut), nn.ReLU()]
    return nn.Sequential(*layers, Mean(2, 3), nn.Linear(channels[-1], CLASSES))


def mobilenet(channels: Sequence[int], strides: Sequence[int]) -> nn.Sequential:
    layers = [_normalised(3, channels[0], 3, 2), nn.ReLU6()]
    for (before, after), stride in zip(pairwise(channels), strides, strict=True):
        layers += [_normalised(before, before, 3, stride, groups=before), nn.ReLU6()]
        layers += [_normalised(before, after, 1), nn.ReLU6()]
    return nn.Sequential(*layers, Mean(2, 3), nn.Linear(channels[-1], CLASSES))


def transformer(tokens: int, layers: int, width: int, heads: int) -> nn.Sequential:
    blocks: list[nn.Module] = [nn.Embedding(tokens, width)]
    for _ in range(layers):
        feed_forward = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        blocks.append(Residual(nn.Sequential(nn.LayerNorm(width), SelfAttention(width, heads))))
        blocks.append(Residual(nn.Sequential(nn.LayerNorm(width), *feed_forward)))
    return nn.Sequential(*blocks, Mean(1), nn.Linear(width, CLASSES))


def lstm(features: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(LastState(features, hidden), nn.Linear(hidden, CLASSES))


def recommender(items: int, width: int, fields: int, hidden: Sequence[int]) -> nn.Sequential:
    return nn.Sequential(nn.Embedding(items, width), nn.Flatten(), mlp(fields * width, *hidden))


@dataclass(frozen=True)
class Workload:
    family: Callable[[], nn.Module]
    shape: tuple[int, ...]
    tokens: int | None = None
    """If the input is ids, how many different ones there are."""
    training: bool = True
    """False leaves only the forward pass, in inference mode."""
    learning_rate: float = LEARNING_RATE
    channels_last: bool = True
    """Whether PyTorch lays images out the way that is fastest for it."""

    def build(self) -> nn.Module:
        """The model, with the same weights every time."""
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = self.family()
        return model if self.training else model.eval()

    def batches(self, count: int) -> list[Batch]:
        random = np.random.default_rng(0)
        return [
            {
                "x": random.integers(self.tokens, size=self.shape)
                if self.tokens
                else random.standard_normal(self.shape, np.float32),
                "labels": random.integers(CLASSES, size=self.shape[0]),
            }
            for _ in range(count)
        ]

    def export(self) -> bytes:
        file: Any = io.BytesIO()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                self.build(),
                (torch.from_numpy(self.batches(1)[0]["x"]),),
                file,
                input_names=["x"],
                output_names=["logits"],
                dynamo=False,
                opset_version=17,
                training=torch.onnx.TrainingMode.PRESERVE,
                do_constant_folding=not self.training,
            )
        return bytes(file.getvalue())

    def trainer_step(self, device: str) -> Callable[[Batch], float]:
        return popart.Trainer(
            self.export(), "cross_entropy", "adam", self.learning_rate, device=device
        ).step

    def flops(self) -> int:
        """The multiplications and additions in one step's direct products and convolutions."""
        counts: list[int] = []
        model = self.build()
        for module in model.modules():
            module.register_forward_hook(lambda *call: counts.append(_multiply_adds(*call)))
        with torch.set_grad_enabled(self.training):
            model(torch.from_numpy(self.batches(1)[0]["x"]))
        return 2 * sum(counts)

    def bytes_moved(self) -> int:
        """Dense Adam reads and writes each weight and its two moments. Inference reads weights."""
        layers = [
            x for x in self.build().modules() if self.training or not isinstance(x, nn.Embedding)
        ]
        size = sum(weight.nbytes for layer in layers for weight in layer.parameters(recurse=False))
        return 6 * size if self.training else size


def _multiply_adds(module: nn.Module, inputs: tuple[Tensor, ...], result: Tensor) -> int:
    x = inputs[0]
    # Forward, the weight's gradient and, unless the input is the data, the input's gradient.
    passes = 1 + torch.is_grad_enabled() + x.requires_grad
    match module:
        case nn.Linear() | nn.Conv2d():
            return passes * result.numel() * module.weight[0].numel()
        case SelfAttention():
            return passes * 2 * x.numel() * x.shape[1]
        case nn.LSTM():
            gates = x.shape[0] * x.shape[1] * 4 * module.hidden_size
            return gates * (
                passes * module.input_size + (1 + 2 * torch.is_grad_enabled()) * module.hidden_size
            )
    return 0


WORKLOADS = {
    "mlp-small": Workload(partial(mlp, 64, 128, 128), (32, 64)),
    "mlp-mnist": Workload(partial(mlp, 784, 512, 256), (128, 784)),
    "cnn-mnist": Workload(partial(cnn, 28, (1, 16, 32), 128), (64, 1, 28, 28)),
    "resnet8": Workload(partial(resnet, (16, 32, 64), (1, 2, 2)), (32, 3, 32, 32)),
    "mobilenet": Workload(
        partial(mobilenet, (16, 32, 64, 64, 128, 128), (1, 2, 1, 2, 1)), (16, 3, 96, 96)
    ),
    "transformer": Workload(partial(transformer, 1000, 4, 128, 4), (16, 64), 1000),
    "lstm": Workload(partial(lstm, 32, 128), (32, 50, 32)),
    "recommender": Workload(partial(recommender, 100_000, 16, 8, (128, 64)), (256, 8), 100_000),
    "minilm": Workload(partial(transformer, 30_522, 6, 384, 12), (8, 64), 30_522),
}
