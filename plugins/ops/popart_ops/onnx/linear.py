"""Matrix products and determinants."""

from math import prod

from popart.array import (
    Array,
    arange,
    argmax,
    check,
    contract,
    cumsum,
    divide,
    full,
    loop,
    positions,
    put_along_axis,
    take,
    where,
    zeros,
)
from popart.plugin import BOOL, FLOAT64, INT64, PopartError, is_float, op
from popart_ops.common import fitting, ranked, shaped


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


@op("GroupedMatMul")
def grouped_matmul(
    x: Array,
    weights: Array,
    group_indices: Array,
    bias: Array | None = None,
    *,
    trans_b: bool = False,
) -> Array:
    """Rows are dealt into equal blocks of one group each, so that no row needs a matrix to itself.

    However the rows choose, there are at most twice as many blocks as groups.
    """
    (rows, depth), groups = ranked("an input", x, 2).shape, len(ranked("weights", weights, 3))
    choices = ranked("group_indices", group_indices, 2).shape[1]
    chosen = (
        shaped("group_indices", group_indices, rows, choices).astype(INT64).reshape(rows * choices)
    )
    check((chosen >= 0) & (chosen < groups), chosen, f"needs group_indices in [0, {groups})")
    size = max(-(-chosen.size // max(groups, 1)), 1)
    blocks = min(chosen.size, chosen.size // size + groups)
    is_member = (chosen[:, None] == arange(groups)).astype(INT64)
    filled = divide(is_member.sum(0) + (size - 1), size)
    starts = (cumsum(filled, 0) - filled) * size
    slots = ((cumsum(is_member, 0) - 1 + starts) * is_member).sum(1)
    owners = put_along_axis(zeros([blocks], INT64), divide(slots, size), chosen, 0)
    copies = x[:, None].broadcast_to((rows, choices, depth)).reshape(chosen.size, depth)
    dealt = put_along_axis(zeros((blocks * size, depth), x.dtype), slots[:, None], copies, 0)
    matrices, labels = take(weights, owners), "bnk" if trans_b else "bkn"
    products = contract(dealt.reshape(blocks, size, depth), "bmk", matrices, labels, "bmn")
    width = products.shape[2]
    y = take(products.reshape(blocks * size, width), slots)
    y = y if bias is None else y + take(shaped("a bias", bias, groups, width), chosen)
    return y.reshape(rows, choices, width)


@op("Det")
def determinant(x: Array) -> Array:
    """By elimination with complete pivoting.

    That leaves any zero pivots until last, so the derived gradient holds for singular matrices.
    """
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise PopartError(f"needs square matrices, got {x.type}")
    batch, size = x.shape[:-2], x.shape[-1]
    if not x.size:
        return full(batch, 1, x.dtype)

    def eliminate(carried: list[Array], _: list[Array]) -> tuple[list[Array], list[Array]]:
        matrix, rows, columns = carried
        sizes = where(rows & columns, abs(matrix), -1)
        down = positions(matrix, -2) - argmax(sizes.max(-1, keepdims=True), -2, keepdims=True)
        in_row = where(down == 0, sizes, -1).max(-2, keepdims=True)
        across = positions(matrix, -1) - argmax(in_row, -1, keepdims=True)
        row = where(down == 0, matrix, 0).sum(-2, keepdims=True)
        column = where(across == 0, matrix, 0).sum(-1, keepdims=True)
        pivot = where(across == 0, row, 0).sum(-1, keepdims=True)
        swaps = (rows & (down < 0)).sum(-2, True) + (columns & (across < 0)).sum(-1, True)
        rest = matrix - column / where(pivot == 0, 1, pivot) * row
        following = [rest, rows & (down != 0), columns & (across != 0)]
        return following, [where((swaps & 1) == 1, -pivot, pivot)]

    unused = [full((*batch, size, 1), True, BOOL), full((*batch, 1, size), True, BOOL)]
    _, (pivots,) = loop(eliminate, [x, *unused], length=size)
    return pivots.prod(0).reshape(batch)
