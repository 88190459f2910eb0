"""The built-in transforms, which together make the training system."""

from popart.plugin import AnyOp, Op, Transform, defined_in, hookimpl
from popart_transforms import (
    accumulation,
    collectives,
    copies,
    loss_scaling,
    placement,
    recomputation,
    replication,
    rounding,
    sharding,
)


@hookimpl
def popart_transforms() -> list[Transform]:
    return defined_in(
        Transform,
        *(placement, loss_scaling, accumulation, collectives, replication),
        *(rounding, sharding, recomputation, copies),
    )


@hookimpl
def popart_ops() -> list[AnyOp]:
    return defined_in(Op, collectives)
