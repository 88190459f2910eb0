"""LSTM, GRU and the plain recurrent layer."""

from collections.abc import Sequence
from dataclasses import dataclass

from popart.array import Array, concatenate, contract, logistic, loop, split, tanh
from popart.plugin import op
from popart_ops.common import inner_op, shaped
from popart_ops.onnx.recurrence import Activation, Layer, Step, recur


def _from_inputs(x: Array, w: Array) -> Array:
    return contract(x, "tbi", w, "gi", "tbg")


def _from_hidden(h: Array, r: Array) -> Array:
    return contract(h, "bh", r, "gh", "bg")


@dataclass(frozen=True, eq=False)
class _Cell:
    """An LSTM's gates are in ONNX's order: input, output, forget, candidate."""

    gate: Activation = logistic
    candidate: Activation = tanh
    squash: Activation = tanh
    peepholes: Array | None = None
    coupled: bool = False

    def __call__(self, sums: Array, c: Array) -> list[Array]:
        """The next hidden and cell states, then the four gates and the squashed cell state."""

        def gate(index: int, state: Array) -> Array:
            peeped = 0 if self.peepholes is None else split(self.peepholes, 3)[index] * state
            return self.gate(parts[index] + peeped)

        parts = split(sums, 4, axis=1)
        admit, candidate = gate(0, c), self.candidate(parts[3])
        retain = 1 - admit if self.coupled else gate(2, c)
        c = retain * c + admit * candidate
        emit, squashed = gate(1, c), self.squash(c)
        return [emit * squashed, c, admit, emit, retain, candidate, squashed]


def _unroll(operands: Sequence[Array], reverse: bool) -> Step:
    """The last states, and stacks of: the output, the states before each step, and the gates."""
    x, w, r, bias, *initial = operands

    def step(states: list[Array], items: list[Array]) -> Step:
        h, c, *gates = _Cell()(items[0] + _from_hidden(states[0], r), states[1])
        return [h, c], [h, *states, *gates]

    return loop(step, initial, [_from_inputs(x, w) + bias], reverse=reverse)


@inner_op("UsualLSTM")
def _usual_layer(
    x: Array, w: Array, r: Array, bias: Array, h: Array, c: Array, *, reverse: bool
) -> list[Array]:
    last, stacks = _unroll([x, w, r, bias, h, c], reverse)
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
    _, (_, hidden, *saved) = _unroll([x, w, r, bias, h, c], reverse)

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
) -> list[Array]:
    def run(layer: Layer) -> list[Array]:
        bias = layer.input_bias + layer.hidden_bias
        if layer.is_usual and p is None and not input_forget:
            operands = layer.x, layer.w, layer.r, bias, layer.states[0], layer.states[1]
            return _usual_layer(*operands, reverse=layer.reverse)
        size = layer.r.shape[1]
        peepholes = None if p is None else shaped("P", p, len(w), 3 * size)[layer.index]
        gate, candidate, _ = layer.clipped
        cell = _Cell(gate, candidate, layer.activations[2], peepholes, input_forget)
        return layer.unroll(
            lambda sums, states: cell(sums + _from_hidden(states[0], layer.r), states[1])[:2],
            _from_inputs(layer.x, layer.w) + bias,
        )

    return recur(
        run,
        (x, w, r, b, sequence_lens),
        {"initial_h": initial_h, "initial_c": initial_c},
        (activations, activation_alpha, activation_beta),
        gates=4,
        usual=("sigmoid", "tanh", "tanh"),
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        layout=layout,
    )


@op("GRU")
def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    linear_before_reset: bool = False,
    layout: bool = False,
    output_sequence: bool = False,
) -> list[Array]:
    def run(layer: Layer) -> list[Array]:
        (gate, activate), size = layer.clipped, layer.r.shape[1]

        def cell(inputs: Array, states: list[Array]) -> list[Array]:
            (h,), given = states, split(inputs, 3, axis=1)
            if linear_before_reset:
                hidden = split(_from_hidden(h, layer.r) + layer.hidden_bias, 3, axis=1)
                recalled = gate(given[1] + hidden[1]) * hidden[2]
            else:
                sums = _from_hidden(h, layer.r[: 2 * size]) + layer.hidden_bias[: 2 * size]
                hidden = split(sums, 2, axis=1)
                recalled = _from_hidden(gate(given[1] + hidden[1]) * h, layer.r[2 * size :])
                recalled = recalled + layer.hidden_bias[2 * size :]
            update, candidate = gate(given[0] + hidden[0]), activate(given[2] + recalled)
            return [candidate + update * (h - candidate)]

        return layer.unroll(cell, _from_inputs(layer.x, layer.w) + layer.input_bias)

    return recur(
        run,
        (x, w, r, b, sequence_lens),
        {"initial_h": initial_h},
        (activations, activation_alpha, activation_beta),
        gates=3,
        usual=("sigmoid", "tanh"),
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        layout=layout,
    )


@op("RNN")
def rnn(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    *,
    activations: Sequence[str] = ("Tanh", "Tanh"),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: bool = False,
    output_sequence: bool = False,
) -> list[Array]:
    def run(layer: Layer) -> list[Array]:
        return layer.unroll(
            lambda sums, states: [layer.clipped[0](sums + _from_hidden(states[0], layer.r))],
            _from_inputs(layer.x, layer.w) + (layer.input_bias + layer.hidden_bias),
        )

    # ONNX's default names two functions, whatever the direction.
    if direction != "bidirectional" and len(activations) == 2:
        activations = activations[:1]
    return recur(
        run,
        (x, w, r, b, sequence_lens),
        {"initial_h": initial_h},
        (activations, activation_alpha, activation_beta),
        gates=1,
        usual=("tanh",),
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        layout=layout,
    )
