"""Open PopART: train and run ONNX models on generated native code.

Names resolve on first use, so that importing this costs nothing: first among core's PopART API,
then among what plugins export. `__init__.pyi` lists them for editors.
"""

import importlib.util
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    # `from popart import names` asks here before it imports the submodule.
    if importlib.util.find_spec(f"popart.{name}") is not None:
        return importlib.import_module(f"popart.{name}")
    api = importlib.import_module("popart.api")
    registry = importlib.import_module("popart.registry").registry
    found = getattr(api, name) if name in api.__all__ else registry.export(name)
    if found is None:
        raise AttributeError(f"neither popart nor an installed plugin has the name {name!r}")
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    exports = importlib.import_module("popart.registry").registry.advertised("exports")
    return sorted({*importlib.import_module("popart.api").__all__, *exports})
