"""The `ai.onnx.preview.training` domain."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from popart.array import Array, full, pull_back, sqrt, trace_function, where, zeros_like
from popart.plugin import PopartError, Scope, Value, is_float, op
from popart_ops.common import one_of, single

training_op = partial(op, domain="ai.onnx.preview.training")


@training_op("Gradient")
def gradient(
    *inputs: Value, xs: Sequence[str], y: str, zs: Sequence[str] = (), scope: Scope
) -> list[Value]:
    names = [*xs, *zs]
    if len(inputs) != len(names) or not all(is_float(x.dtype) for x in inputs[: len(xs)]):
        raise PopartError(f"needs floats for {list(xs)} and tensors for {list(zs)}, got {inputs}")
    types = [value.type for value in inputs]
    body = scope.trace(scope.subgraph(names, y), types, label=None, differentiated=True)

    def derivatives(function: Callable[..., list[Array]], *arrays: Array) -> list[Array]:
        program = trace_function(function, types)
        arguments = [*arrays, *map(Array, program.inputs[len(arrays) :])]
        ones = [full(var.shape, 1, var.dtype) for var in program.outputs]
        shares = pull_back(program, arguments, ones, [i < len(xs) for i in range(len(arguments))])
        pairs = zip(shares, arrays[: len(xs)], strict=False)
        return [zeros_like(x) if dx is None else dx for dx, x in pairs]

    return scope.apply("gradients", derivatives, inputs, len(xs), [body])


def _update_each(
    update: Callable[..., Sequence[Array]], groups: int, r: Array, t: Array, inputs: Sequence[Array]
) -> list[Array]:
    """Inputs and outputs come by kind: every weight, then every gradient, and so on."""
    if not inputs or len(inputs) % groups:
        raise PopartError(f"needs {groups} tensors for each weight, got {len(inputs)}")
    count, scalars = len(inputs) // groups, (single("R", r), single("T", t))
    rows = [
        update(*(each.astype(inputs[i].dtype) for each in scalars), *inputs[i::count])
        for i in range(count)
    ]
    columns: Iterable[Sequence[Array]] = zip(*rows, strict=True)
    return [each for column in columns for each in column]


@training_op("Adagrad")
def adagrad(
    r: Array,
    t: Array,
    *inputs: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Array]:
    def update(rate: Array, step: Array, x: Array, g: Array, h: Array) -> list[Array]:
        g = g + norm_coefficient * x
        h = h + g * g
        return [x - rate / (1 + step * decay_factor) * g / (sqrt(h) + epsilon), h]

    return _update_each(update, 3, r, t, inputs)


@training_op("Adam")
def adam(
    r: Array,
    t: Array,
    *inputs: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Array]:
    def update(rate: Array, step: Array, x: Array, g: Array, v: Array, h: Array) -> list[Array]:
        g = g + norm_coefficient * x
        v, h = alpha * v + (1 - alpha) * g, beta * h + (1 - beta) * g * g
        rate = rate * where(step > 0, sqrt(1 - beta**step) / (1 - alpha**step), 1)
        return [(1 - norm_coefficient_post) * (x - rate * v / (sqrt(h) + epsilon)), v, h]

    return _update_each(update, 4, r, t, inputs)


@training_op("Momentum")
def momentum(
    r: Array,
    t: Array,
    *inputs: Array,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Array]:
    looks_ahead = one_of("mode", mode, ("standard", "nesterov")) == "nesterov"

    def update(rate: Array, step: Array, x: Array, g: Array, v: Array) -> list[Array]:
        g = g + norm_coefficient * x
        v = alpha * v + where(step > 0, beta * g, g)
        return [x - rate * (g + alpha * v if looks_ahead else v), v]

    return _update_each(update, 3, r, t, inputs)
