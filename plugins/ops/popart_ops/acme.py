"""The `com.acme` domain of PopART's tests, and the smallest example of an op plugin."""

from popart.array import Array
from popart.plugin import AnyOp, hookimpl, op


@op("DontTrain", domain="com.acme", differentiable=False)
def dont_train(x: Array) -> Array:
    return x


@hookimpl
def popart_ops() -> list[AnyOp]:
    return [dont_train]
