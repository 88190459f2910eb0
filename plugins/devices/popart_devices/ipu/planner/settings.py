"""What the session's options and a node's annotations ask of the planner."""

from __future__ import annotations

from popart import primitives as p
from popart.plugin import GRADIENT, Graph, Node, Plan, PopartError, Value
from popart_devices.ipu.planner.products import Choices

_PROPORTION, _PARTIALS = "__available_memory", "__partials_type"
_DEFAULT_PROPORTION = 0.6


def choices_for(node: Node, graph: Graph, plan: Plan) -> Choices:
    """A node's own annotations win over the options for its kind of op."""
    convolves = any(x.primitive.name.startswith(p.CONVOLVE.name) for x in node.program.equations)
    options = dict(plan.options.get("convolutionOptions" if convolves else "matmulOptions") or {})
    if not convolves and (partials := plan.options.get("partialsTypeMatMuls")):
        options["partialsType"] = partials
    marks = _forward_of(node, graph).annotations
    given = marks.get(_PROPORTION, options.get("availableMemoryProportion", _DEFAULT_PROPORTION))
    partials = marks.get(_PARTIALS, options.get("partialsType", "float"))
    partials = (partials.decode() if isinstance(partials, bytes) else str(partials)).lower()
    try:
        proportion = float(given)
    except (TypeError, ValueError):
        proportion = 0
    if not 0 < proportion <= 1:
        raise PopartError(f"{node}: availableMemoryProportion must be in (0, 1], got {given!r}")
    if partials not in ("half", "float"):
        raise PopartError(f"{node}: partialsType must be 'half' or 'float', got {partials!r}")
    return Choices(proportion, partials == "half")


def _forward_of(node: Node, graph: Graph) -> Node:
    """A gradient or a recomputation follows the op that it comes from."""
    names = [x.name.removesuffix("__re") for x in node.outputs if x.name.endswith("__re")]
    names += [x.name.removeprefix(GRADIENT) for x in node.operands if x.name.startswith(GRADIENT)]
    producers = (graph.tensors[name].producer for name in names if name in graph.tensors)
    return next((x for x in producers if x and node.op_type.startswith(x.op_type)), node)


def is_off_chip(value: Value, graph: Graph, plan: Plan) -> bool:
    """Whether a weight, an optimizer's state or an accumulator is kept in streaming memory."""
    if location := (plan.options.get("tensorLocationSettingsOverride") or {}).get(value.name):
        return bool(location.storage.name == "OffChip")
    variable = graph.variables.get(value.name)
    if variable is None:
        kind = "accumulator" if value.name.startswith("Accum___") else None
    else:
        kind = "weight" if variable.is_weight else "optimizerState" if variable.owner else None
    settings = plan.options.get(f"{kind}TensorLocationSettings")
    return bool(
        settings
        and settings.location.storage.name == "OffChip"
        and value.type.size >= settings.minElementsForOffChip
    )
