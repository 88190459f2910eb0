"""Matches a node's inputs and attributes with the parameters of its op."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, get_origin

import numpy as np
import onnx

from popart.definitions.op import AnyOp
from popart.errors import PopartError
from popart.ir.graph import Graph, Item
from popart.ir.nodes import Value
from popart.onnx_io.protos import schema_of, snake_case
from popart.tensor_type import FLOAT32, INT64, NDArray


@dataclass(frozen=True)
class Formal:
    name: str
    type_parameter: str | None
    repeats: bool


@lru_cache(maxsize=1024)
def formals_of(domain: str, op_type: str, opset: int) -> tuple[Formal, ...]:
    """The inputs in ONNX's schema of an op. An op that has none takes its inputs by position."""
    schema = schema_of(domain, op_type, opset)
    return tuple(
        Formal(
            snake_case(each.name),
            each.type_str if each.is_homogeneous and "(" not in each.type_str else None,
            each.option == onnx.defs.OpSchema.FormalParameterOption.Variadic,
        )
        for each in (schema.inputs if schema else ())
    )


def constant_value(attributes: Mapping[str, Any]) -> NDArray:
    """What a Constant node holds."""
    for name, value in attributes.items():
        for kind, dtype in {"float": FLOAT32, "int": INT64, "string": np.dtype(object)}.items():
            if name.startswith(f"value_{kind}"):
                return np.array(value, dtype)
        if name in ("value", "sparse_value"):
            return np.asarray(value)
    raise PopartError(f"needs a value, got the attributes {list(attributes)}")


def bind(
    graph: Graph,
    op: AnyOp,
    opset: int,
    inputs: Sequence[Item],
    attributes: Mapping[str, Any],
    known: Callable[..., list[NDArray]],
) -> tuple[list[Any], dict[str, Any]]:
    """The op's positional and keyword arguments, whichever of the two the node gave each as."""
    formals = formals_of(op.domain, op.op_type, opset)
    attrs = {snake_case(name): value for name, value in attributes.items()}
    positional: list[Any] = []
    typed: dict[str, Value] = {}
    static: dict[str, Value] = {}
    if formals and formals[-1].repeats:
        formals += formals[-1:] * len(inputs)
    for index, item in enumerate(inputs):
        formal = formals[index] if index < len(formals) else Formal("", None, False)
        # Statistics are often kept wider than the data, which ONNX allows only from opset 15.
        is_statistic = bool(op.updates) and index >= len(op.signature.arrays) - len(op.settings)
        if isinstance(item, Value) and formal.type_parameter and not is_statistic:
            first = typed.setdefault(formal.type_parameter, item)
            if first.dtype != item.dtype:
                raise PopartError(f"needs inputs of one element type, got {first} and {item}")
        if formal.name not in op.signature.statics:
            _check_kind(op, len(positional), item)
            positional.append(item)
        elif isinstance(item, tuple):
            raise PopartError(f"needs a tensor for {formal.name!r}, got a sequence")
        elif item:
            static[formal.name] = item
    attrs.update(zip(static, known(*static.values()), strict=True))
    for index, name in enumerate(op.signature.array_names):
        if name in attrs:
            data = np.asarray(attrs.pop(name))
            if data.dtype == np.float64 and positional and positional[0]:
                data = data.astype(positional[0].dtype)
            positional += [None] * (index - len(positional))
            positional.insert(index, graph.add_constant(data))
    return positional, attrs


def _check_kind(op: AnyOp, index: int, item: Item) -> None:
    parameter = op.signature.parameter(index)
    if item is None or parameter is None:
        return
    kinds = {get_origin(kind) or kind for kind in parameter.kinds}
    if isinstance(item, tuple) and tuple not in kinds:
        raise PopartError(f"needs a tensor for {parameter.name!r}, got a sequence")
    if isinstance(item, Value) and kinds == {tuple}:
        raise PopartError(f"needs a sequence for {parameter.name!r}, got the tensor {item}")
