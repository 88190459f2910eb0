"""The common ops, each as an ONNX node and as a PyTorch function."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as f

from popart.plugin import NDArray


@dataclass(frozen=True)
class Stored:
    """An input that a model would hold as an initializer."""

    data: NDArray
    trained: bool = False


@dataclass(frozen=True)
class Case:
    """`peer` takes the inputs that are fed or trained."""

    name: str
    peer: Callable[..., torch.Tensor]
    inputs: tuple[NDArray | Stored | None, ...]
    attributes: dict[str, Any]

    @property
    def op_type(self) -> str:
        return self.name.split()[0]


_generator = np.random.default_rng(0)


def _case(name: str, peer: Callable[..., torch.Tensor], *inputs: Any, **attributes: Any) -> Case:
    given = (Stored(np.array(x)) if isinstance(x, list | int) else x for x in inputs)
    return Case(name, peer, tuple(given), attributes)


def _real(*shape: int) -> NDArray:
    return _generator.standard_normal(shape, np.float32)


def _weight(*shape: int) -> Stored:
    return Stored(_real(*shape) / np.float32(np.prod(shape[1:]) ** 0.5), trained=True)


def _elementwise(x: NDArray) -> Iterator[Case]:
    anywhere = {
        "Abs": torch.abs, "Elu": f.elu, "Erf": torch.erf, "Exp": torch.exp, "Gelu": f.gelu,
        "HardSwish": f.hardswish, "LeakyRelu": f.leaky_relu, "Mish": f.mish, "Neg": torch.neg,
        "Relu": torch.relu, "Sigmoid": torch.sigmoid, "Sin": torch.sin, "Softplus": f.softplus,
        "Swish": f.silu, "Tanh": torch.tanh,
    }  # fmt: skip
    positive, y = abs(x) + 0.5, _real(*x.shape)
    yield from (_case(name, peer, x) for name, peer in anywhere.items())
    yield _case("Log", torch.log, positive)
    yield _case("Sqrt", torch.sqrt, positive)
    yield _case("Pow", torch.pow, positive, y)
    yield _case("Add", torch.add, x, y)
    yield _case("Add bias", torch.add, x, _weight(x.shape[1]))
    yield _case("Mul", torch.mul, x, y)
    yield _case("Div", torch.div, x, positive)
    yield _case("Max", torch.maximum, x, y)
    yield _case("Clip", f.relu6, x, Stored(np.array(0, "f")), Stored(np.array(6, "f")))
    yield _case("Where", torch.where, y > 0, x, y)


def _along_axes(x: NDArray) -> Iterator[Case]:
    rows, width = x.shape
    yield _case("ReduceSum", lambda x: x.sum(0, True), x, [0])
    yield _case("ReduceMean", lambda x: x.mean(1, True), x, [1])
    yield _case("ReduceMax", lambda x: x.amax(1, True), x, [1])
    yield _case("ReduceL2", lambda x: x.norm(dim=1, keepdim=True), x, [1])
    yield _case("ArgMax", lambda x: x.argmax(1, True), x, axis=1)
    yield _case("TopK", lambda x: x.topk(5)[0], x, [5])
    yield _case("CumSum", lambda x: x.cumsum(1), x, 1)
    yield _case("Softmax", lambda x: x.softmax(1), x)
    yield _case("LogSoftmax", lambda x: x.log_softmax(1), x)
    labels = _generator.integers(width, size=rows)
    yield _case("SoftmaxCrossEntropyLoss", f.cross_entropy, x, labels)
    scale, bias = _weight(width), _weight(width)
    yield _case("LayerNormalization", lambda x, *p: f.layer_norm(x, [width], *p), x, scale, bias)
    yield _case("RMSNormalization", lambda x, w: f.rms_norm(x, [width], w, 1e-5), x, scale)
    yield _case("LpNormalization", f.normalize, x)


def _moving(x: NDArray) -> Iterator[Case]:
    rows, width = x.shape
    yield _case("Transpose", lambda x: x.T.contiguous(), x)
    yield _case("Concat", lambda *xs: torch.cat(xs, 1), x, -x, axis=1)
    yield _case("Slice", lambda x: x[:, 3:-5].contiguous(), x, [3], [-5], [1])
    yield _case("Pad", lambda x: f.pad(x, [2, 2, 1, 1]), x, [1, 2, 1, 2])
    yield _case("Tile", lambda x: x.repeat(1, 2), x, [1, 2])
    yield _case("Trilu", torch.triu, x)
    tokens = _generator.integers(rows, size=rows)
    yield _case("Gather", lambda w, i: f.embedding(i, w), Stored(x, trained=True), tokens)
    places = _generator.integers(width, size=x.shape)
    yield _case("GatherElements", lambda x, i: x.gather(1, i), x, places, axis=1)
    adding = {"axis": 1, "reduction": "add"}
    yield _case("ScatterElements", lambda x, *a: x.scatter_add(1, *a), x, places, -x, **adding)
    some = _generator.permutation(rows)[: rows // 2, None]
    yield _case("ScatterND", lambda x, i, y: x.index_put([i[:, 0]], y), x, some, x[: rows // 2])


def _recurrent(name: str, gate_order: list[int], x: NDArray, **attributes: int) -> Case:
    """PyTorch's layer reads the same weights with its gates in another order."""
    size, width = x.shape[2], len(gate_order) * x.shape[2]
    layer = getattr(torch.nn, name)(size, size, bias=False)

    def peer(x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        w, r = (each.reshape(-1, size, size)[gate_order].reshape(width, size) for each in weights)
        given = {"weight_ih_l0": w, "weight_hh_l0": r}
        y: torch.Tensor = torch.func.functional_call(layer, given, x)[0]
        return y[:, None]

    weights = (Stored(_weight(width, size).data[None], trained=True) for _ in range(2))
    return _case(name, peer, x, *weights, hidden_size=size, **attributes)


def _products(x: NDArray, length: int, head: int) -> Iterator[Case]:
    width, (q, k, v) = x.shape[1], _real(3, 4, 4, length, head)
    yield _case("MatMul", torch.matmul, x, _weight(width, width))
    yield _case("MatMul batched", torch.matmul, q, k.swapaxes(2, 3).copy())
    yield _case("Gemm", f.linear, x, _weight(width, width), _weight(width), transB=1)
    equation = "bhqd,bhkd->bhqk"
    yield _case("Einsum", partial(torch.einsum, equation), q, k, equation=equation)
    causal = partial(f.scaled_dot_product_attention, is_causal=True)
    yield _case("Attention", causal, q, k, v, is_causal=1)
    steps = _real(length // 4, head // 2, 2 * head)
    yield _recurrent("LSTM", [0, 2, 3, 1], steps)
    yield _recurrent("GRU", [1, 0, 2], steps, linear_before_reset=1)
    yield _recurrent("RNN", [0], steps)


def _images(x: NDArray) -> Iterator[Case]:
    batch, channels, side, _ = x.shape
    scale, bias, same = _weight(channels), _weight(channels), {"pads": [1] * 4}
    dense, halving = _weight(channels, channels, 3, 3), {"strides": [2, 2]}
    yield _case("Conv 3x3", partial(f.conv2d, padding=1), x, dense, bias, **same)
    yield _case("Conv 1x1", f.conv2d, x, _weight(channels, channels, 1, 1))
    yield _case("Conv strided", partial(f.conv2d, padding=1, stride=2), x, dense, **same, **halving)
    depthwise = partial(f.conv2d, padding=1, groups=channels)
    yield _case("Conv depthwise", depthwise, x, _weight(channels, 1, 3, 3), group=channels, **same)
    doubling = partial(f.conv_transpose2d, stride=2)
    yield _case("ConvTranspose", doubling, x, _weight(channels, channels, 2, 2), **halving)
    window = {"kernel_shape": [3, 3], **halving}
    yield _case("MaxPool", lambda x: f.max_pool2d(x, 3, 2, 1), x, **window, **same)
    yield _case("AveragePool", lambda x: f.avg_pool2d(x, 3, 2), x, **window)
    yield _case("GlobalAveragePool", lambda x: f.adaptive_avg_pool2d(x, 1), x)
    mean, variance = torch.zeros(channels), torch.ones(channels)
    statistics = Stored(mean.numpy()), Stored(variance.numpy())
    yield _case(
        "BatchNormalization",
        lambda x, *p: f.batch_norm(x, mean, variance, *p),
        *(x, scale, bias, *statistics),
    )
    yield _case(
        "BatchNormalization training",
        lambda x, *p: f.batch_norm(x, None, None, *p, training=True),  # type: ignore[misc]
        *(x, scale, bias, *statistics),
        training_mode=1,
    )
    yield _case(
        "InstanceNormalization", lambda x, *p: f.instance_norm(x, None, None, *p), x, scale, bias
    )
    yield _case(
        "GroupNormalization", lambda x, *p: f.group_norm(x, 4, *p), x, scale, bias, num_groups=4
    )
    twice = None, Stored(np.array([1, 1, 2, 2], np.float32))
    for ours, theirs in (("nearest", "nearest"), ("linear", "bilinear")):
        peer = partial(f.interpolate, scale_factor=2, mode=theirs)
        yield _case(f"Resize {ours}", peer, x, *twice, mode=ours)
    grid = _generator.uniform(-1, 1, (batch, side, side, 2)).astype(np.float32)
    yield _case("GridSample", partial(f.grid_sample, align_corners=False), x, grid)
    yield _case("DepthToSpace", lambda x: f.pixel_shuffle(x, 2), x, blocksize=2, mode="CRD")


def cases(large: bool) -> Iterator[Case]:
    x = _real(1024, 768) if large else _real(32, 64)
    yield from _elementwise(x)
    yield from _along_axes(x)
    yield from _moving(x)
    yield from _products(x, *((256, 64) if large else (32, 16)))
    yield from _images(_real(4, 64, 56, 56) if large else _real(2, 8, 16, 16))
