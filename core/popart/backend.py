"""Lets `import popart.backend` reach the module that a plugin exports under that name."""

import sys

from popart.registry import registry

if (_exported := registry.export("backend")) is None:
    raise ImportError("no installed plugin exports popart.backend", name=__name__)
sys.modules[__name__] = _exported
