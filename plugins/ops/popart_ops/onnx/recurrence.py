"""What the recurrent ops share: directions, layouts, activations and sequence lengths."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from popart.array import Array, arange, asarray, loop, stack, tanh, where, zeros
from popart.plugin import INT32, AnyOp, PopartError
from popart_ops.common import inner_op, one_of, ranked, shaped
from popart_ops.onnx import activations as functions
from popart_ops.onnx.indexing import checked_lengths

Activation = Callable[[Array], Array]
Step = tuple[list[Array], list[Array]]


def _affine(x: Array, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return alpha * x + beta


def _scaled_tanh(x: Array, *, alpha: float = 1.0, beta: float = 1.0) -> Array:
    return alpha * tanh(beta * x)


_ACTIVATIONS: dict[str, AnyOp] = {
    each.op_type.lower(): each
    for each in (
        functions.relu,
        functions.tanh,
        functions.sigmoid,
        functions.leaky_relu,
        functions.thresholded_relu,
        functions.hard_sigmoid,
        functions.elu,
        functions.softsign,
        functions.softplus,
        inner_op("Affine")(_affine),
        inner_op("ScaledTanh")(_scaled_tanh),
    )
}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each function takes the next alpha and beta, if it has such a parameter."""
    remaining = {"alpha": list(alphas), "beta": list(betas)}
    bound: list[Activation] = []
    for name in names:
        function = _ACTIVATIONS[one_of("an activation", name, _ACTIVATIONS)]
        taken = {key: remaining[key].pop(0) for key in function.signature.statics if remaining[key]}
        bound.append(partial(function, **taken))
    return bound


def _clipped(function: Activation, limit: float | None) -> Activation:
    if limit is None:
        return function
    return lambda x: function(functions.clip(x, asarray(-limit, x.dtype), asarray(limit, x.dtype)))


@dataclass(frozen=True, eq=False)
class Layer:
    """One direction of a recurrent op. `x` is `[steps, batch, features]`."""

    index: int
    x: Array
    w: Array
    r: Array
    input_bias: Array
    hidden_bias: Array
    states: list[Array]
    lengths: Array | None
    reverse: bool
    activations: list[Activation]
    limit: float | None
    is_usual: bool
    """Whether it has the default activations, no clipping, and only whole sequences."""

    @property
    def clipped(self) -> list[Activation]:
        return [_clipped(each, self.limit) for each in self.activations]

    def unroll(
        self, cell: Callable[[Array, list[Array]], list[Array]], inputs: Array
    ) -> list[Array]:
        """The outputs, then the last states. `cell` maps an input and the states to the next."""

        def step(states: list[Array], items: list[Array]) -> Step:
            following = cell(items[0], states)
            if self.lengths is None:
                return following, following[:1]
            running = (items[1] < self.lengths)[:, None]
            kept = [where(running, *pair) for pair in zip(following, states, strict=True)]
            return kept, [where(running, following[0], 0)]

        times = [] if self.lengths is None else [arange(len(inputs), INT32)]
        last, outputs = loop(step, self.states, [inputs, *times], reverse=self.reverse)
        return [*outputs, *last]


_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def recur(
    run: Callable[[Layer], list[Array]],
    inputs: tuple[Array, Array, Array, Array | None, Array | None],
    initial: Mapping[str, Array | None],
    activations: tuple[Sequence[str], Sequence[float], Sequence[float]],
    *,
    gates: int,
    usual: Sequence[str],
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    layout: bool,
) -> list[Array]:
    """`run` each direction. `inputs` are ONNX's X, W, R, B and sequence_lens."""
    x, w, r, b, lengths = inputs
    passes = _DIRECTIONS[one_of("direction", direction, _DIRECTIONS)]
    x = ranked("X", x, 3).transpose((1, 0, 2) if layout else (0, 1, 2))
    (steps, batch, features), count = x.shape, len(passes)
    size = hidden_size or ranked("R", r, 3).shape[2]
    width = gates * size
    w, r = shaped("W", w, count, width, features), shaped("R", r, count, width, size)
    b = zeros((count, 2 * width), x.dtype) if b is None else shaped("B", b, count, 2 * width)

    def state(name: str, given: Array | None) -> Array:
        if given is None:
            return zeros((count, batch, size), x.dtype)
        if layout:
            return shaped(name, given, batch, count, size).transpose(1, 0, 2)
        return shaped(name, given, count, batch, size)

    states = [state(*each) for each in initial.items()]
    if lengths is not None and checked_lengths(lengths, batch, steps).is_always(steps):
        lengths = None
    names, each = [name.lower() for name in activations[0]] or [*usual] * count, len(usual)
    if len(names) != each * count:
        raise PopartError(f"needs {each} activations for each direction, got {names}")
    bound = _activations(names, *activations[1:])
    results = []
    for i, reverse in enumerate(passes):
        own = slice(each * i, each * (i + 1))
        is_usual = names[own] == [*usual] and clip is None and lengths is None
        weights, first = (w[i], r[i], b[i, :width], b[i, width:]), [h[i] for h in states]
        layer = Layer(i, x, *weights, first, lengths, reverse, bound[own], clip, is_usual)
        results.append(run(layer))
    y, *last = (stack(parts, axis=-3) for parts in zip(*results, strict=True))
    if layout:
        return [y.transpose(2, 0, 1, 3), *(h.transpose(1, 0, 2) for h in last)]
    return [y, *last]
