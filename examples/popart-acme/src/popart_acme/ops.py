import numpy as np

from popart.array import Array, host_call, sin
from popart.plugin import Output, hookimpl, op

POPART_API_VERSION = 1


@op("Snake", domain="org.acme")
def snake(x: Array, *, frequency: float = 1.0) -> Array:
    return x + sin(frequency * x) ** 2 / frequency


@op("Cbrt", domain="org.acme")
def cbrt(x: Array) -> Array:
    return host_call(np.cbrt, [x], [x.type])[0]


@cbrt.gradient
def cbrt_grad(dy: Array, y: Output) -> Array:
    return dy / (3 * y**2)


@hookimpl
def popart_ops():
    return [snake, cbrt]
