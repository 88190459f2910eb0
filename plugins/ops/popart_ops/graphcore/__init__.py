"""The ops of the `ai.graphcore` domain, which PopART programs build with `aiGraphcore`."""

from popart.plugin import AnyOp, Op, Transform, defined_in, hookimpl
from popart_ops.graphcore import (
    ctc,
    effects,
    elementwise,
    indexing,
    layers,
    losses,
    slicing,
    splines,
    subgraphs,
)

_FAMILIES = ctc, effects, elementwise, indexing, layers, losses, slicing, splines, subgraphs


@hookimpl
def popart_ops() -> list[AnyOp]:
    return defined_in(Op, *_FAMILIES)


@hookimpl
def popart_transforms() -> list[Transform]:
    return defined_in(Transform, layers)
