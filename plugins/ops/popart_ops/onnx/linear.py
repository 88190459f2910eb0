"""Matrix products."""

from math import prod

from popart.array import Array, contract
from popart.plugin import FLOAT64, PopartError, is_float, op
from popart_ops.common import fitting


@op("MatMul")
def matmul(a: Array, b: Array) -> Array:
    return a @ b


# Until opset 7, `broadcast` permitted what is now always allowed.
@op("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
    broadcast: bool = False,
) -> Array:
    if not a.ndim or b.ndim != 2:
        raise PopartError(f"needs at least a vector, and a matrix, got {a.type} and {b.type}")
    if trans_a and a.ndim > 1:
        a = a.moveaxis(-1, -2)
    rows = a.reshape(prod(a.shape[:-1]), a.shape[-1])
    # Naming the axes, and not transposing, gives the weight's gradient the weight's own layout.
    product = contract(rows, "mk", b, "nk" if trans_b else "kn", "mn")
    y = _scaled(product.reshape(a.shape[:-1], product.shape[1]), alpha)
    if c is not None and beta != 0:
        y = y + _scaled(fitting("a C", c, y), beta)
    return y.astype(a.dtype)


def _scaled(x: Array, factor: float) -> Array:
    if factor == 1:
        return x
    return (x if is_float(x.dtype) else x.astype(FLOAT64)) * factor
