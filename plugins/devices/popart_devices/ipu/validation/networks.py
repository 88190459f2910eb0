"""The measured networks, as ONNX models. Only their shapes matter, so every weight is zero."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from popart.plugin import FLOAT16, FLOAT32, INT32, DType, Graph, NDArray, Shape, TensorType

QUARTER = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FNUZ)


class Network:
    """With `quarter`, products take 8-bit weights, and 8-bit activations too if it is "all"."""

    def __init__(self, dtype: DType, quarter: str = "") -> None:
        self.dtype, self.quarter, self.ipu = dtype, quarter, 0
        self.inputs: dict[str, TensorType] = {}
        self.weights: dict[str, TensorType] = {}
        self.output = ""
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def input(self, shape: Shape, dtype: DType | None = None) -> str:
        self.inputs[name := f"input{len(self.inputs)}"] = TensorType(shape, dtype or self.dtype)
        return name

    def weight(self, *shape: int, dtype: DType | None = None) -> str:
        self.weights[name := f"weight{len(self.weights)}"] = TensorType(shape, dtype or self.dtype)
        return name

    def constant(self, value: Any, dtype: Any = None) -> str:
        name = f"constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.array(value, dtype or self.dtype), name))
        return name

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        self.output = f"{op_type}{len(self._nodes)}"
        attributes["__ipu_number"] = self.ipu
        self._nodes.append(helper.make_node(op_type, inputs, [self.output], **attributes))
        return self.output

    def cast(self, x: str, dtype: DType) -> str:
        return self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def reshape(self, x: str, *shape: int) -> str:
        return self.add("Reshape", x, self.constant(shape, np.int64))

    def operand(self, x: str) -> str:
        return self.cast(self.cast(x, QUARTER), FLOAT16) if self.quarter == "all" else x

    def matrix(self, *shape: int) -> str:
        if self.quarter:
            return self.cast(self.weight(*shape, dtype=QUARTER), FLOAT16)
        return self.weight(*shape)

    def dense(self, x: str, depth: int, columns: int) -> str:
        product = self.add("MatMul", self.operand(x), self.matrix(depth, columns))
        return self.add("Add", product, self.weight(columns))

    def convolve(self, x: str, channels: int, filters: int, size: int, stride: int = 1) -> str:
        operands = self.operand(x), self.matrix(filters, channels, size, size), self.weight(filters)
        return self.add("Conv", *operands, strides=[stride] * 2, pads=[size // 2] * 4)

    def normalise(self, x: str, width: int) -> str:
        return self.add("LayerNormalization", x, self.weight(width), self.weight(width))

    def model(self, *, with_weights: bool) -> onnx.ModelProto:
        """Without weights, they are further inputs, which `adopt_weights` turns into state."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (shape, dtype) in (
                self.inputs | ({} if with_weights else self.weights)
            ).items()
        ]
        stored = self.weights if with_weights else {}
        weights = [numpy_helper.from_array(zeros(x, type), x) for x, type in stored.items()]
        outputs = [onnx.ValueInfoProto(name=self.output)]
        graph = helper.make_graph(self._nodes, "net", inputs, outputs, self._constants + weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])

    def adopt_weights(self, graph: Graph) -> None:
        for name, type in self.weights.items():
            state = graph.variable(f"{name}.state", zeros(name, type), is_weight=True)
            graph.replace(graph.inputs.pop(name), state)


def zeros(name: str, type: TensorType) -> NDArray:
    return np.broadcast_to(np.zeros((), type.dtype), type.shape)


def matmul(net: Network, rows: int, depth: int, columns: int, groups: int = 1) -> None:
    """Activations times a weight or, in groups as in attention, times other activations."""
    x = net.operand(net.input((groups, rows, depth)))
    y = net.operand(net.input((groups, depth, columns))) if groups > 1 else None
    net.add("MatMul", x, y or net.matrix(depth, columns))


def resnet50(net: Network, batch: int) -> None:
    """Version 1.5, with its batch normalisations folded into the convolutions."""
    quarter, net.quarter = net.quarter, ""
    x = net.cast(net.input((batch, 3, 224, 224), np.dtype(np.uint8)), net.dtype)
    x = net.add("Relu", net.convolve(x, 3, 64, 7, 2))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels, net.quarter = 64, quarter
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if width > 64 and not block else 1
            y = net.add("Relu", net.convolve(x, channels, width, 1))
            y = net.add("Relu", net.convolve(y, width, width, 3, stride))
            y = net.convolve(y, width, 4 * width, 1)
            x = x if block else net.convolve(x, channels, 4 * width, 1, stride)
            x, channels = net.add("Relu", net.add("Add", x, y)), 4 * width
    net.quarter = ""
    net.dense(net.add("Flatten", net.add("GlobalAveragePool", x)), channels, 1000)


def _gelu(net: Network, x: str, fused: bool) -> str:
    if fused:
        return net.add("Gelu", x, approximate="tanh")
    cube = net.add("Mul", net.add("Mul", x, x), x)
    inner = net.add("Add", x, net.add("Mul", cube, net.constant(0.044715)))
    gate = net.add("Tanh", net.add("Mul", inner, net.constant(0.797885)))
    return net.add(
        "Mul", x, net.add("Mul", net.add("Add", gate, net.constant(1)), net.constant(0.5))
    )


def _block(
    net: Network, x: str, length: int, width: int, heads: int, inner: int, mask: str, fused: bool
) -> str:
    def split(order: Sequence[int]) -> str:
        projected = net.reshape(net.dense(x, width, width), -1, length, heads, width // heads)
        return net.operand(net.add("Transpose", projected, perm=order))

    scores = net.add("MatMul", split([0, 2, 1, 3]), split([0, 2, 3, 1]))
    scores = net.add("Mul", scores, net.constant((width // heads) ** -0.5))
    weights = net.add("Softmax", net.add("Add", scores, mask) if mask else scores)
    mixed = net.add("MatMul", net.operand(weights), split([0, 2, 1, 3]))
    mixed = net.reshape(net.add("Transpose", mixed, perm=[0, 2, 1, 3]), -1, length, width)
    x = net.normalise(net.add("Add", x, net.dense(mixed, width, width)), width)
    hidden = _gelu(net, net.dense(x, width, inner), fused)
    return net.normalise(net.add("Add", x, net.dense(hidden, inner, width)), width)


def bert(net: Network, batch: int, length: int, ipus: Sequence[int], fused: bool = True) -> None:
    """With a head for answering questions. `ipus` places the layers: 12 for base, 24 for large."""
    width = 768 if len(ipus) == 12 else 1024
    words, positions, segments = (
        net.add("Gather", net.weight(rows, width), net.input((batch, length), INT32))
        for rows in (30522, 512, 2)
    )
    x = net.normalise(net.add("Add", net.add("Add", words, positions), segments), width)
    mask = net.input((batch, 1, 1, length))
    for net.ipu in ipus:
        x = _block(net, x, length, width, width // 64, 4 * width, mask, fused)
    net.dense(x, width, 2)


def vision_transformer(net: Network) -> None:
    """27 blocks on 729 patches. Its attention pooling, which is small, is left out."""
    x = net.add("Conv", net.input((1, 3, 384, 384)), net.weight(1152, 3, 14, 14), strides=[14, 14])
    x = net.add("Transpose", net.reshape(x, 1, 1152, 729), perm=[0, 2, 1])
    for _ in range(27):
        x = _block(net, x, 729, 1152, 16, 4304, "", True)


def small_cnn(net: Network) -> None:
    x = net.add("Relu", net.add("Conv", net.input((16, 1, 128, 128)), net.weight(5, 1, 3, 3)))
    x = net.add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = net.add("Relu", net.add("Conv", x, net.weight(12, 5, 5, 5)))
    x = net.add("InstanceNormalization", net.reshape(x, 16, 3, -1), net.weight(3), net.weight(3))
    x = net.add("Relu", net.dense(net.add("Flatten", x), 41772, 100))
    net.add("LogSoftmax", net.dense(x, 100, 10))


def add_loss(net: Network) -> None:
    net.add("ReduceMean", net.cast(net.output, FLOAT32), keepdims=0)
