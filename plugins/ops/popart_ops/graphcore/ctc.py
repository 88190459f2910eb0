"""Connectionist temporal classification: its loss, and its decoder."""

from collections import defaultdict
from functools import partial

import numpy as np

import popart
from popart.array import (
    Array,
    arange,
    check,
    exp,
    host_call,
    log,
    loop,
    maximum,
    pad,
    stack,
    stop_gradient,
    take_along_axis,
    where,
)
from popart.plugin import INT64, NDArray, PopartError, TensorType
from popart_ops.common import at_least, element_type, graphcore_op, ranked, shaped, widened
from popart_ops.graphcore.losses import reduced

# The logarithm of an impossible path. It is finite so that gradients are too.
_NEVER = -1e30


def _log_sum(terms: Array) -> Array:
    peak = stop_gradient(terms.max(0))
    return peak + log(exp(terms - peak).sum(0))


def _lengths(name: str, lengths: Array, batch: int, most: int) -> Array:
    lengths = shaped(name, lengths, batch).astype(INT64)
    check((lengths >= 0) & (lengths <= most), lengths, f"needs {name} of at most {most}")
    return lengths


def _check_blank(blank: int, classes: int) -> None:
    if not 0 <= blank < classes:
        raise PopartError(f"needs a blank in [0, {classes}), got {blank}")


@graphcore_op("Ctc", builder_name="ctcloss")
def ctc_loss(
    log_probabilities: Array,
    targets: Array,
    input_lengths: Array,
    target_lengths: Array,
    *,
    reduction: str = "Mean",
    blank: int = 0,
    out_data_type: str | int = "UNDEFINED",
    zero_infinity: bool = False,
) -> Array:
    """As in PyTorch, a mean is taken of the losses divided by their targets' lengths."""
    steps, batch, classes = ranked("log-probabilities", log_probabilities, 3).shape
    longest = ranked("targets", targets, 2).shape[1]
    _check_blank(blank, classes)
    frames = _lengths("input lengths", input_lengths, batch, steps)[:, None]
    counts = _lengths("target lengths", target_lengths, batch, longest)[:, None]
    labels = shaped("targets", targets, batch, longest).astype(INT64)
    labels = where(arange(longest) < counts, labels, blank)
    # A path's states are the labels, with a blank before, between and after them.
    states = pad(pad(labels[:, :, None], [(1, 0)], blank).reshape(batch, -1), [(0, 1)], blank)
    may_skip = states != pad(states, [(2, -2)], blank)
    scores = maximum(take_along_axis(widened(log_probabilities), states[None], 2), _NEVER)
    places = arange(2 * longest + 1)

    def advance(carried: list[Array], items: list[Array]) -> tuple[list[Array], list[Array]]:
        (paths,), (step, score) = carried, items
        skipped = where(may_skip, pad(paths, [(2, -2)], _NEVER), _NEVER)
        moved = _log_sum(stack([paths, pad(paths, [(1, -1)], _NEVER), skipped])) + score
        return [where(step < frames, maximum(moved, _NEVER), paths)], []

    start = where(places == 0, 0, _NEVER).astype(scores.dtype).broadcast_to(states.shape)
    (paths,), _ = loop(advance, [start], [arange(steps), scores])
    is_end = (places == 2 * counts) | (places == 2 * counts - 1)
    losses = -_log_sum(where(is_end, paths, _NEVER).T)
    losses = where(losses > -_NEVER / 2, 0 if zero_infinity else np.inf, losses)
    if reduction == "Mean":
        losses = losses / maximum(counts[:, 0], 1)
    if isinstance(out_data_type, int):
        dtype = element_type(out_data_type) if out_data_type else None
    else:
        dtype = popart.DataType[out_data_type.upper()].dtype
    return reduced(losses, reduction).astype(dtype or log_probabilities.dtype)


def _best_prefixes(frames: NDArray, blank: int, width: int) -> list[tuple[float, tuple[int, ...]]]:
    # Each prefix has the log-probabilities of its paths that end in a blank, and in its last label.
    beam: dict[tuple[int, ...], list[float]] = {(): [0.0, -np.inf]}
    for frame in frames.tolist():
        grown: dict[tuple[int, ...], list[float]] = defaultdict(lambda: [-np.inf, -np.inf])
        for prefix, (closed, running) in beam.items():
            either = np.logaddexp(closed, running)
            moves = [(prefix, 0, either + frame[blank])]
            moves += [(prefix, 1, running + frame[last]) for last in prefix[-1:]]
            moves += [
                ((*prefix, label), 1, (closed if prefix[-1:] == (label,) else either) + score)
                for label, score in enumerate(frame)
                if label != blank
            ]
            for reached, ending, score in moves:
                grown[reached][ending] = np.logaddexp(grown[reached][ending], score)
        beam = dict(sorted(grown.items(), key=lambda item: -np.logaddexp.reduce(item[1]))[:width])
    return [(np.logaddexp.reduce(scores), prefix) for prefix, scores in beam.items()]


def _decode(
    blank: int, width: int, types: list[TensorType], frames: NDArray, lengths: NDArray
) -> list[NDArray]:
    scores, counts, labels = (np.zeros(*each) for each in types)
    scores[...] = -np.inf
    for row, length in enumerate(lengths):
        best = _best_prefixes(frames[:length, row], blank, width)[: scores.shape[1]]
        for rank, (score, prefix) in enumerate(best):
            scores[row, rank], counts[row, rank] = score, len(prefix)
            labels[row, rank, : len(prefix)] = prefix
    return [scores, counts, labels]


@graphcore_op("CtcBeamSearchDecoder", builder_name="ctcbeamsearchdecoder", differentiable=False)
def beam_search(
    log_probabilities: Array,
    lengths: Array,
    *,
    blank: int = 0,
    beam_width: int = 100,
    top_paths: int = 1,
) -> tuple[Array, Array, Array]:
    """The log-probabilities, lengths and labels of the likeliest label sequences."""
    steps, batch, classes = ranked("log-probabilities", log_probabilities, 3).shape
    _check_blank(blank, classes)
    at_least("beam_width", beam_width, at_least("top_paths", top_paths, 1))
    paths, whole = (batch, top_paths), np.dtype(np.uint32)
    types = [TensorType(paths, log_probabilities.dtype), TensorType(paths, whole)]
    types.append(TensorType((*paths, steps), whole))
    operands = [log_probabilities, _lengths("lengths", lengths, batch, steps)]
    scores, counts, labels = host_call(partial(_decode, blank, beam_width, types), operands, types)
    return scores, counts, labels
