"""The built-in transforms, which together make the training system."""

from popart.plugin import AnyOp, Op, Transform, defined_in, hookimpl
from popart_transforms import (
    accumulation,
    collectives,
    copies,
    diagnostics,
    loss_scaling,
    placement,
    recomputation,
    replication,
    rounding,
    serialisation,
    sharding,
)


@hookimpl
def popart_transforms() -> list[Transform]:
    return diagnostics.DRAWINGS + defined_in(
        Transform,
        *(placement, loss_scaling, accumulation, collectives, replication),
        *(rounding, sharding, recomputation, copies, diagnostics, serialisation),
    )


@hookimpl
def popart_ops() -> list[AnyOp]:
    return defined_in(Op, collectives)
