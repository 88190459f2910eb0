"""What a model file holds, found without compiling it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import ValueInfoProto

from popart.plugin import DeclaredType, ModelSource, NDArray, OnnxModel, is_float, quoted


@dataclass(frozen=True)
class Inspection:
    inputs: dict[str, str]
    """Each input that has to be fed, with its declared type."""
    outputs: dict[str, str]
    opsets: dict[str, int]
    ops: dict[str, int]
    """Nodes by op type, in subgraphs and functions too. Other domains than ONNX's are a prefix."""
    unsupported: dict[str, int]
    """Those of `ops` that no installed plugin defines."""
    parameters: int
    """The elements of all floating-point initializers."""
    bytes: int
    """The size of all initializers."""
    shared: dict[str, int]
    """The floating-point initializers that are used more than once, and how often."""
    equal: list[list[str]]
    """Groups of separate weights that hold equal values, as they are or transposed."""

    def __str__(self) -> str:
        def listed(entries: Mapping[str, object]) -> list[str]:
            return [f"{name!r}: {value}" for name, value in entries.items()]

        sections = {
            "inputs": listed(self.inputs),
            "outputs": listed(self.outputs),
            "opsets": listed(self.opsets),
            "size": [f"{self.parameters:,} parameters, {self.bytes:,} bytes"],
            "ops": listed(self.ops),
            "unsupported ops": listed(self.unsupported),
            "shared weights, with their number of uses": listed(self.shared),
            "separate weights that hold equal values": list(map(quoted, self.equal)),
        }
        return "\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def inspect_model(source: ModelSource) -> Inspection:
    """Also serves a model that cannot be run."""
    model = OnnxModel.load(source)
    ops, unsupported = Counter[str](), Counter[str]()
    for use, number in model.op_counts().items():
        name = f"{use.domain}:{use.op_type}".removeprefix("ai.onnx:")
        ops[name] += number
        unsupported[name] += 0 if use.supported else number
    floats = {name: data for name, data in model.initializers.items() if is_float(data.dtype)}
    # Exporters merge and repeat scalars freely, and those are not weights.
    weights = {name: data for name, data in floats.items() if data.ndim}
    graph, uses = model.proto.graph, _uses(model)
    return Inspection(
        inputs=_types(x for x in graph.input if x.name not in model.initializers),
        outputs=_types(graph.output),
        opsets=dict(model.opsets),
        ops=dict(ops.most_common()),
        unsupported=dict(+unsupported),
        parameters=sum(data.size for data in floats.values()),
        bytes=sum(data.nbytes for data in model.initializers.values()),
        shared={name: uses[name] for name in weights if uses[name] > 1},
        equal=_equal_groups(weights),
    )


def _types(infos: Iterable[ValueInfoProto]) -> dict[str, str]:
    def describe(info: ValueInfoProto) -> str:
        kind = info.type.WhichOneof("value")
        if kind in ("sequence_type", "optional_type"):
            inner = describe(ValueInfoProto(type=getattr(info.type, kind).elem_type))
            return f"{kind.removesuffix('_type')} of {inner}"
        if not info.type.tensor_type.elem_type:
            return (kind or "unknown").removesuffix("_type")
        # A symbol is the user's text.
        return repr(str(DeclaredType.of(info)))[1:-1]

    return {info.name: describe(info) for info in infos}


def _uses(model: OnnxModel) -> Counter[str]:
    uses, aliases = Counter[str](), dict[str, str]()
    for node in model.nodes():
        sources = [aliases.get(name, name) for name in node.input]
        if node.op_type == "Identity":
            aliases.update(zip(node.output, sources, strict=False))
        elif node.op_type not in ("Shape", "Size"):
            uses.update(sources)
    return uses


def _equal_groups(weights: Mapping[str, NDArray]) -> list[list[str]]:
    # The sum of the bits does not depend on their order, and spares most of the comparisons.
    buckets: defaultdict[object, list[list[str]]] = defaultdict(list)
    for name, data in weights.items():
        total = int(data.view(f"u{data.itemsize}").sum(dtype=np.uint64))
        groups = buckets[data.dtype, tuple(sorted(data.shape)), total]
        for group in groups:
            if any(np.array_equal(weights[group[0]], each) for each in (data, data.T)):
                group.append(name)
                break
        else:
            groups.append([name])
    return [group for groups in buckets.values() for group in groups if len(group) > 1]
