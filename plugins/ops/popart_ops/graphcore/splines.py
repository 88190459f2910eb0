"""The two halves of a spline convolution on a graph."""

from popart.array import Array, contract, floor, fmod, full, stack, take, zeros
from popart.plugin import INT32, PopartError
from popart_ops.common import graphcore_op, ranked, shaped, widened


def _pieces(v: Array, degree: int) -> list[Array]:
    """The uniform B-splines that are not zero at the fraction `v` of an interval."""
    if degree == 1:
        return [1 - v, v]
    if degree == 2:
        return [(1 - v) ** 2 / 2, v * (1 - v) + 0.5, v**2 / 2]
    if degree == 3:
        inner = [(3 * u**3 - 6 * u**2 + 4) / 6 for u in (v, 1 - v)]
        return [(1 - v) ** 3 / 6, *inner, v**3 / 6]
    raise PopartError(f"needs a degree of 1, 2 or 3, got {degree}")


@graphcore_op("SplineBasis", builder_name="splinebasis")
def spline_basis(
    pseudo: Array, kernel_size: Array, is_open: Array, *, degree: int
) -> tuple[Array, Array]:
    """For each edge, its products of B-splines and the weight that each of them selects."""
    edges, rank = ranked("pseudo-coordinates", pseudo, 2).shape
    sizes = shaped("kernel sizes", kernel_size, rank).astype(INT32)
    spans = sizes - degree * shaped("flags", is_open, rank).astype(INT32)
    basis, index = full((edges, 1), 1, widened(pseudo).dtype), zeros((edges, 1), INT32)
    for axis in range(rank):
        place = widened(pseudo)[:, axis] * spans[axis]
        knot = floor(place)
        pieces = _pieces(place - knot, degree)
        knots = [fmod(knot.astype(INT32) + i, sizes[axis]) for i in range(degree + 1)]
        offsets = stack(knots, 1) * sizes[:axis].prod()
        basis = (stack(pieces, 1)[:, :, None] * basis[:, None]).reshape(edges, -1)
        index = (offsets[:, :, None] + index[:, None]).reshape(edges, -1)
    return basis.astype(pseudo.dtype), index


@graphcore_op("SplineWeighting", builder_name="splineweighting")
def spline_weighting(x: Array, weight: Array, basis: Array, index: Array) -> Array:
    chosen = take(ranked("weights", weight, 3), shaped("indices", index, *basis.shape))
    mixed = contract(chosen, "esio", ranked("a basis", basis, 2), "es", "eio")
    return contract(ranked("an input", x, 2), "ei", mixed, "eio", "eo")
