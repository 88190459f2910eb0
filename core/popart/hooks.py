"""The hooks that a plugin may implement. Each only registers things.

A plugin is a module named by an entry point. Its group and name say when it is loaded:

| Group               | Name                         | Loaded                           |
|---------------------|------------------------------|----------------------------------|
| `popart.ops`        | an ONNX domain               | when a model uses that domain    |
| `popart.optimizers` | an optimizer, in lower case  | when that optimizer is asked for |
| `popart.devices`    | a device                     | when that device is asked for    |
| `popart.patterns`   | any                          | when a graph is first compiled   |
| `popart.transforms` | any                          | when a graph is first compiled   |

A name may end in a colon and any suffix, so that one package can use it for several modules.
An entry point in `popart.exports` names an object, which becomes `popart.<name>`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from popart.definitions.device import Device
    from popart.definitions.op import AnyOp
    from popart.definitions.optimizer import UpdateRule
    from popart.definitions.passes import Pattern, Transform

hookspec = pluggy.HookspecMarker("popart")
hookimpl = pluggy.HookimplMarker("popart")


@hookspec
def popart_ops() -> Iterable[AnyOp]:
    """Ops made with `@op`."""
    return ()


@hookspec
def popart_patterns() -> Iterable[Pattern]:
    """Patterns made with `@pattern`."""
    return ()


@hookspec
def popart_transforms() -> Iterable[Transform]:
    """Transforms made with `@transform`."""
    return ()


@hookspec
def popart_optimizers() -> Iterable[UpdateRule]:
    """Update rules made with `@optimizer`."""
    return ()


@hookspec
def popart_devices() -> Iterable[type[Device]]:
    """Subclasses of `Device`."""
    return ()
