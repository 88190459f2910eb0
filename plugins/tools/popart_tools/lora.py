"""Low-rank adaptation (Hu et al., 2021): a transform of a model, and its undoing.

A weight W stays as it is, and the model computes with W + scale * A @ B. B starts at zero, so the
adapted model starts out equal to the original.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from numbers import Real
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from popart.plugin import NDArray, OnnxModel, PopartError, is_float
from popart_tools.batches import whole_number
from popart_tools.selection import matches

_OLDEST_OPSET = 7  # Before it, Mul does not broadcast by itself.


@dataclass(frozen=True)
class LoRA:
    """The scale is `alpha / rank`, and 1 by default.

    `targets` are names or patterns of weights with two axes or more. By default they are the
    matrices that only MatMul and Gemm read.
    """

    rank: int
    alpha: float | None = None
    targets: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        whole_number("LoRA's rank", self.rank, 1)
        if self.alpha is not None and not (isinstance(self.alpha, Real) and 0 < self.alpha < inf):
            raise PopartError(f"LoRA's alpha must be a positive number, got {self.alpha!r}")


class Adapter(NamedTuple):
    weight: str
    transposed: bool
    """Whether the weight's first axis is that of its outputs."""

    @property
    def factors(self) -> tuple[str, str]:
        return f"{self.weight}.lora_a", f"{self.weight}.lora_b"


class _Use(NamedTuple):
    node: NodeProto
    transposed: bool | None
    """None unless the node multiplies its first input by the weight."""


@dataclass(frozen=True)
class Adapted:
    original: OnnxModel
    model: OnnxModel
    adapters: Sequence[Adapter]

    @property
    def factors(self) -> list[str]:
        return [name for each in self.adapters for name in each.factors]

    def merge(self, weights: Mapping[str, NDArray]) -> dict[str, NDArray]:
        """The original model's weights, from the adapted model's."""
        merged = dict(weights)
        for each in self.adapters:
            weight = merged[each.weight]
            wide = np.float64 if weight.itemsize == 8 else np.float32
            a, b = (merged.pop(name).astype(wide) for name in each.factors)
            merged.pop(_scale_name(weight), None)
            change = a @ (b * weights[_scale_name(weight)].astype(wide))
            change = (change.T if each.transposed else change).reshape(weight.shape)
            merged[each.weight] = (weight.astype(wide) + change).astype(weight.dtype)
        return merged


def _scale_name(weight: NDArray) -> str:
    # As an initializer, the scale is saved in checkpoints with the factors that it belongs to.
    return f"lora_scale_{weight.dtype}"


def adapt(
    original: OnnxModel,
    settings: int | LoRA,
    seed: int,
    train: str | Iterable[str] | None,
    freeze: str | Iterable[str],
) -> Adapted:
    """Weights that match `train` or `freeze` get no adapter."""
    lora = settings if isinstance(settings, LoRA) else LoRA(settings)
    if (opset := original.opsets.get("ai.onnx", 0)) < _OLDEST_OPSET:
        raise PopartError(f"LoRA needs opset {_OLDEST_OPSET} or later, got {opset}")
    model = OnnxModel(copy.deepcopy(original.proto), dict(original.initializers))
    graph, uses = model.proto.graph, _uses(model)
    floats = [name for name, data in model.initializers.items() if is_float(data.dtype)]
    spared = _matching("train", train, floats) | _matching("freeze", freeze, floats)
    targets = [name for name in _targets(model, lora, uses) if name not in spared]
    if not targets:
        raise PopartError(
            "LoRA found no weight to adapt; it takes the matrices that only MatMul and Gemm read, "
            "or its targets, less those that are trained in full or frozen"
        )
    random, adapters = np.random.default_rng(seed), []
    first: list[NodeProto] = []
    after: dict[str, list[NodeProto]] = {}
    top_level = {node.output[0] for node in graph.node if node.output}
    for name in targets:
        sides = {use.transposed for use in uses[name]}
        adapters.append(adapter := Adapter(name, sides != {False}))
        _add_factors(model, adapter, lora, random)
        is_plain = all(_is_plain(x.node) and x.node.output[0] in top_level for x in uses[name])
        if is_plain and sides in ({True}, {False}):
            for node, _ in uses[name]:
                beside = _beside(node, adapter, model.initializers[name])
                after[node.output[0]] = beside
        else:
            first += _instead(model, adapter)
    nodes = [y for x in graph.node for y in (x, *after.get(x.output[0] if x.output else "", ()))]
    ordered = list(map(copy.deepcopy, [*first, *nodes]))
    graph.ClearField("node")
    graph.node.extend(ordered)
    return Adapted(original, OnnxModel(model.proto, model.initializers), adapters)


def _matching(keyword: str, patterns: str | Iterable[str] | None, names: list[str]) -> set[str]:
    return {name for found in matches(keyword, patterns or (), names).values() for name in found}


def _targets(model: OnnxModel, lora: LoRA, uses: Mapping[str, list[_Use]]) -> Collection[str]:
    stored = {x.name: model.initializers[x.name] for x in model.proto.graph.initializer}
    names = [name for name, x in stored.items() if is_float(x.dtype) and x.ndim > 1 and x.size]
    if lora.targets is not None:
        return sorted(_matching("LoRA's targets", lora.targets, names))
    matrices = (name for name in names if stored[name].ndim == 2 and uses[name])
    return [name for name in matrices if all(x.transposed is not None for x in uses[name])]


def _attribute(node: NodeProto, name: str, default: object) -> object:
    return next((helper.get_attribute_value(x) for x in node.attribute if x.name == name), default)


def _uses(model: OnnxModel) -> defaultdict[str, list[_Use]]:
    """What reads each initializer, looking through a matrix's Identity and Transpose."""
    uses: defaultdict[str, list[_Use]] = defaultdict(list)
    views = {name: (name, False) for name in model.initializers}
    for node in model.nodes():
        kind = node.op_type if node.domain in ("", "ai.onnx") else None
        for position, read in enumerate(node.input):
            if read not in views or kind in ("Shape", "Size"):
                continue
            name, flipped = views[read]
            is_matrix = model.initializers[name].ndim == 2
            if is_matrix and kind in ("Identity", "Transpose"):
                swaps = kind == "Transpose" and _attribute(node, "perm", [1, 0]) == [1, 0]
                views[node.output[0]] = name, flipped != swaps
            elif is_matrix and kind in ("MatMul", "Gemm") and position == 1:
                uses[name].append(_Use(node, flipped != bool(_attribute(node, "transB", 0))))
            else:
                uses[name].append(_Use(node, None))
    return uses


def _is_plain(node: NodeProto) -> bool:
    return (_attribute(node, "transA", 0), _attribute(node, "alpha", 1)) == (0, 1)


def _add_factors(
    model: OnnxModel, adapter: Adapter, lora: LoRA, random: np.random.Generator
) -> None:
    weight = model.initializers[adapter.weight]
    sizes = len(weight), weight.size // len(weight)
    inputs, outputs = sizes[::-1] if adapter.transposed else sizes
    if taken := [name for name in adapter.factors if name in model.initializers]:
        raise PopartError(f"LoRA needs the name {taken[0]!r}, which the model has already")
    added = {
        adapter.factors[0]: random.uniform(-1, 1, (inputs, lora.rank)) / np.sqrt(inputs),
        adapter.factors[1]: np.zeros((lora.rank, outputs)),
        _scale_name(weight): np.array((lora.alpha or lora.rank) / lora.rank),
    }
    element = helper.np_dtype_to_tensor_dtype(weight.dtype)
    for name, data in added.items():
        if name not in model.initializers:
            model.initializers[name] = data.astype(weight.dtype)
            model.proto.graph.initializer.add(name=name, dims=data.shape, data_type=element)


def _low_rank(x: str, b: str, weight: NDArray, result: str) -> Iterator[NodeProto]:
    yield helper.make_node("Mul", [x, _scale_name(weight)], [f"{result}_scaled"])
    yield helper.make_node("MatMul", [f"{result}_scaled", b], [result])


def _beside(product: NodeProto, adapter: Adapter, weight: NDArray) -> list[NodeProto]:
    """x @ W + x @ A @ B, which never forms a gradient as large as W."""
    y, (a, b) = product.output[0], adapter.factors
    product.output[0] = f"{y}.lora_base"
    nodes = [
        helper.make_node("MatMul", [product.input[0], a], [f"{y}.lora_down"]),
        *_low_rank(f"{y}.lora_down", b, weight, f"{y}.lora_up"),
        helper.make_node("Add", [product.output[0], f"{y}.lora_up"], [y]),
    ]
    for node in nodes:  # Such attributes hold the virtual graph and the pipeline stage.
        node.attribute.extend(x for x in product.attribute if x.name.startswith("__"))
    return nodes


def _instead(model: OnnxModel, adapter: Adapter) -> list[NodeProto]:
    """W + A @ B in the place of W, which suits any op."""
    name, weight = adapter.weight, model.initializers[adapter.weight]
    change, turned, shape, shaped, total = (
        f"{name}.lora_{part}" for part in ("change", "turned", "shape", "shaped", "sum")
    )
    for node in model.nodes():
        node.input[:] = [total if read == name else read for read in node.input]
    sizes = numpy_helper.from_array(np.array(weight.shape, np.int64))
    return [
        *_low_rank(*adapter.factors, weight, change),
        helper.make_node("Transpose" if adapter.transposed else "Identity", [change], [turned]),
        helper.make_node("Constant", [], [shape], value=sizes),
        helper.make_node("Reshape", [turned, shape], [shaped]),
        helper.make_node("Add", [name, shaped], [total]),
    ]
