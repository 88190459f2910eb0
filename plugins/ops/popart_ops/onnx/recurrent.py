"""Long short-term memory. Gates are in ONNX's order: input, output, forget, candidate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from popart.array import (
    Array,
    arange,
    asarray,
    check,
    concatenate,
    contract,
    logistic,
    loop,
    split,
    stack,
    tanh,
    where,
    zeros,
)
from popart.plugin import INT32, AnyOp, PopartError, op
from popart_ops.common import inner_op, one_of, shaped
from popart_ops.onnx import activations as functions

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
_USUAL_ACTIVATIONS = ["sigmoid", "tanh", "tanh"]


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


@dataclass(frozen=True, eq=False)
class _Cell:
    gate: Activation = logistic
    candidate: Activation = tanh
    squash: Activation = tanh
    peepholes: Array | None = None
    limit: float | None = None
    coupled: bool = False

    def __call__(self, sums: Array, c: Array) -> list[Array]:
        """The next hidden and cell states, then the four gates and the squashed cell state."""

        def limited(x: Array) -> Array:
            if self.limit is None:
                return x
            return functions.clip(x, asarray(-self.limit, x.dtype), asarray(self.limit, x.dtype))

        def gate(index: int, state: Array) -> Array:
            peeped = 0 if self.peepholes is None else split(self.peepholes, 3)[index] * state
            return self.gate(limited(parts[index] + peeped))

        parts = split(sums, 4, axis=1)
        admit, candidate = gate(0, c), self.candidate(limited(parts[3]))
        retain = 1 - admit if self.coupled else gate(2, c)
        c = retain * c + admit * candidate
        emit, squashed = gate(1, c), self.squash(c)
        return [emit * squashed, c, admit, emit, retain, candidate, squashed]


def _unroll(
    cell: _Cell, operands: Sequence[Array], reverse: bool, lengths: Array | None = None
) -> Step:
    """The last states, and stacks of: the output, the states before each step, and the gates."""
    x, w, r, bias, *initial = operands

    def step(states: list[Array], items: list[Array]) -> Step:
        h, c, *gates = cell(items[0] + contract(states[0], "bh", r, "gh", "bg"), states[1])
        if lengths is None:
            return [h, c], [h, *states, *gates]
        running = (items[1] < lengths)[:, None]
        return [where(running, h, states[0]), where(running, c, states[1])], [where(running, h, 0)]

    projected = contract(x, "tbi", w, "gi", "tbg") + bias
    times = [] if lengths is None else [arange(len(x), INT32)]
    return loop(step, initial, [projected, *times], reverse=reverse)


@inner_op("UsualLSTM")
def _usual_layer(
    x: Array, w: Array, r: Array, bias: Array, h: Array, c: Array, *, reverse: bool
) -> list[Array]:
    last, stacks = _unroll(_Cell(), [x, w, r, bias, h, c], reverse)
    return [stacks[0], *last]


@_usual_layer.gradient
def _usual_layer_grad(
    dy: Array | None,
    last_dh: Array,
    last_dc: Array,
    x: Array,
    w: Array,
    r: Array,
    bias: Array,
    h: Array,
    c: Array,
    *,
    reverse: bool,
) -> list[Array]:
    """Only the recurrence is in the loop; the weights' gradients are one product each."""
    _, (_, hidden, *saved) = _unroll(_Cell(), [x, w, r, bias, h, c], reverse)

    def step(carried: list[Array], items: list[Array]) -> Step:
        before, admit, emit, retain, candidate, squashed, *incoming = items
        dh = sum(incoming, start=carried[0])
        dc = carried[1] + dh * emit * (1 - squashed * squashed)
        gates = [
            dc * candidate * admit * (1 - admit),
            dh * squashed * emit * (1 - emit),
            dc * before * retain * (1 - retain),
            dc * admit * (1 - candidate * candidate),
        ]
        sums = concatenate(gates, axis=1)
        return [contract(sums, "bg", r, "gh", "bh"), dc * retain], [sums]

    sequences = saved if dy is None else [*saved, dy]
    first, (sums,) = loop(step, [last_dh, last_dc], sequences, reverse=not reverse)
    return [
        contract(sums, "tbg", w, "gi", "tbi"),
        contract(sums, "tbg", x, "tbi", "gi"),
        contract(sums, "tbg", hidden, "tbh", "gh"),
        sums.sum((0, 1)),
        *first,
    ]


_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


# Until opset 7, `output_sequence` said what the presence of the first output says.
@op("LSTM")
def lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    p: Array | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: bool = False,
    layout: bool = False,
    output_sequence: bool = False,
) -> tuple[Array, Array, Array]:
    passes = _DIRECTIONS[one_of("direction", direction, _DIRECTIONS)]
    if x.ndim != 3 or r.ndim != 3:
        raise PopartError(f"needs X and R of rank 3, got {x.type} and {r.type}")
    x = x.transpose(1, 0, 2) if layout else x
    (steps, batch, features), count, size = x.shape, len(passes), hidden_size or r.shape[2]
    w, r = shaped("W", w, count, 4 * size, features), shaped("R", r, count, 4 * size, size)
    b = zeros((count, 8 * size), x.dtype) if b is None else shaped("B", b, count, 8 * size)

    def state(name: str, given: Array | None) -> Array:
        if given is None:
            return zeros((count, batch, size), x.dtype)
        if layout:
            return shaped(name, given, batch, count, size).transpose(1, 0, 2)
        return shaped(name, given, count, batch, size)

    h, c = state("initial_h", initial_h), state("initial_c", initial_c)
    lengths = _lengths(sequence_lens, steps, batch)
    names = [name.lower() for name in activations] or _USUAL_ACTIVATIONS * count
    if len(names) != 3 * count:
        raise PopartError(f"needs 3 activations for each direction, got {list(activations)}")
    bound = _activations(names, activation_alpha, activation_beta)
    plain = p is None and clip is None and lengths is None and not input_forget
    results = []
    for i, reverse in enumerate(passes):
        operands = x, w[i], r[i], b[i, : 4 * size] + b[i, 4 * size :], h[i], c[i]
        if plain and names[3 * i : 3 * i + 3] == _USUAL_ACTIVATIONS:
            results.append(_usual_layer(*operands, reverse=reverse))
        else:
            peepholes = None if p is None else shaped("P", p, count, 3 * size)[i]
            gate, candidate, squash = bound[3 * i : 3 * i + 3]
            cell = _Cell(gate, candidate, squash, peepholes, clip, input_forget)
            last, stacks = _unroll(cell, operands, reverse, lengths)
            results.append([stacks[0], *last])
    y, h, c = (stack(parts, axis=-3) for parts in zip(*results, strict=True))
    if layout:
        return y.transpose(2, 0, 1, 3), h.transpose(1, 0, 2), c.transpose(1, 0, 2)
    return y, h, c


def _lengths(given: Array | None, steps: int, batch: int) -> Array | None:
    """The sequences' lengths, unless all are known to be whole."""
    if given is None or shaped("sequence_lens", given, batch).is_always(steps):
        return None
    check((given >= 0) & (given <= steps), given, f"needs sequence_lens in [0, {steps}]")
    return given
