"""What PopART programs ask about the installation: its version and its ops."""

from importlib.metadata import version
from typing import NamedTuple

import onnx

from popart.plugin import registry


class OperatorIdentifier(NamedTuple):
    domain: str
    type: str
    version: int


def versionNumber() -> tuple[int, int, int]:
    """The release of PopART whose API this is, as programs compare it to choose their calls."""
    return 3, 4, 0


def packageHash() -> str:
    return f"open-popart-{version('open-popart')}"


def versionString() -> str:
    return f"{'.'.join(map(str, versionNumber()))} ({packageHash()})"


def _onnx_ops() -> list[tuple[OperatorIdentifier, bool]]:
    """Each version of each op that ONNX has, and whether it runs here."""
    found = []
    for schema in onnx.defs.get_all_schemas_with_history():
        name = OperatorIdentifier(schema.domain or "ai.onnx", schema.name, schema.since_version)
        expands = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
        found.append((name, bool(expands or name.type == "Constant" or registry.find_op(*name))))
    return found


def getSupportedOperations(includeInternal: bool = False) -> list[OperatorIdentifier]:
    """The internal ones are the gradient nodes that autodiff makes."""
    known = _onnx_ops()
    others = set(registry.advertised("ops")) - {name.domain for name, _ in known}
    own = [OperatorIdentifier(domain, *key) for domain in others for key in registry.ops(domain)]
    public = [*own, *(name for name, runs in known if runs)]
    ops = ((name, registry.find_op(*name)) for name in public if includeInternal)
    backward = [x._replace(type=f"{x.type}Grad") for x, op in ops if op and op.differentiable]
    return sorted([*public, *backward])


def getUnsupportedOperations(opsetVersion: int) -> list[OperatorIdentifier]:
    missing = (name for name, runs in _onnx_ops() if not runs and name.domain == "ai.onnx")
    return sorted(name for name in missing if name.version <= opsetVersion)
