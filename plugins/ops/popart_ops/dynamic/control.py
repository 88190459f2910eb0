"""If, Loop and Scan.

Each is one node where its subgraphs are functions of tensors with fixed shapes. Otherwise the
program is specialised on the way that the data takes, and those subgraphs are inlined.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from onnx import GraphProto

from popart import array
from popart.array import Array, arange, asarray, branch, flip, pad, stack, where, zeros
from popart.plugin import (
    BOOL,
    FLOAT32,
    INT64,
    Body,
    DeclaredType,
    Item,
    PopartError,
    Scope,
    Shape,
    TensorType,
    Value,
    op,
)
from popart_ops.common import single

Subgraph = Callable[..., list[Array]]

_ENDLESS = 2**62
_UNROLLING_LIMIT = 10_000
# A gradient keeps the carried values of as many iterations as a loop might run. Beyond this many,
# it is cheaper to count them first.
_SHORT_LOOP = 64


def _types(values: Sequence[Value]) -> list[TensorType]:
    return [value.type for value in values]


def _tensors(items: Sequence[Item]) -> list[Value]:
    tensors = [item for item in items if isinstance(item, Value)]
    if len(tensors) != len(items):
        raise PopartError("needs tensors here, got a sequence or an empty optional")
    return tensors


def _scalar(scope: Scope, name: str, item: Item) -> int:
    return int(single(name, asarray(scope.known(*_tensors([item]))[0])).value)  # type: ignore[arg-type]


@op("If")
def conditional(
    cond: Value, *, then_branch: GraphProto, else_branch: GraphProto, scope: Scope
) -> Sequence[Item]:
    branches = {"then": then_branch, "else": else_branch}
    if cond.constant is None:
        # What is wrong with a branch is raised below, if that branch is taken.
        with suppress(PopartError):
            bodies = [scope.trace(graph, [], label=label) for label, graph in branches.items()]
            types = _types(bodies[0].outputs)
            if types == _types(bodies[1].outputs):
                return scope.apply("chosen", partial(_choose, types), [cond], len(types), bodies)
    taken = "then" if _scalar(scope, "cond", cond) else "else"
    return scope.inline(taken, branches[taken], [])


def _choose(
    types: list[TensorType], then: Subgraph, otherwise: Subgraph, cond: Array
) -> list[Array]:
    holds = single("cond", cond)
    return branch(~holds, otherwise, branch(holds, then, [zeros(*each) for each in types]))


@op("Loop")
def loop(
    m: Value | None, cond: Value | None, *initial: Item, body: GraphProto, scope: Scope
) -> Sequence[Item]:
    if len(body.input) != 2 + len(initial) or len(body.output) < 1 + len(initial):
        raise PopartError(
            f"needs a body of {2 + len(initial)} inputs and at least {1 + len(initial)} outputs, "
            f"got {len(body.input)} and {len(body.output)}"
        )
    limit, going = m or scope.constant(np.array(_ENDLESS)), cond or scope.constant(np.array(True))
    # The iteration and the condition are scalars, or in some files vectors of one element.
    counter, flag = ((1,) * len(x.type.tensor_type.shape.dim) for x in body.input[:2])
    with suppress(PopartError):
        state = _tensors(initial)
        arguments = [TensorType(counter, INT64), np.full(flag, True), *_types(state)]
        traced = scope.trace(body, arguments, label="body")  # type: ignore[arg-type]
        if _types(traced.outputs[1 : 1 + len(state)]) == _types(state):
            return _compiled_loop(scope, traced, [limit, going, *state])

    carried, rows = list(initial), list[list[Item]]()
    for index in range(_scalar(scope, "M", limit)):
        if not _scalar(scope, "cond", going):
            break
        _check_unrolling(index)
        fixed = [scope.constant(np.full(counter, index)), scope.constant(np.full(flag, True))]
        results = scope.inline(str(index), body, [*fixed, *carried])
        (going,), carried = _tensors(results[:1]), results[1 : 1 + len(carried)]
        rows.append(results[1 + len(carried) :])
    return [*carried, *_stack_rows(scope, "stack", rows, body, 1 + len(carried))]


def _check_unrolling(iterations: int) -> None:
    if iterations >= _UNROLLING_LIMIT:
        raise PopartError(
            f"has shapes or sequences that change, so it is unrolled, which needs fewer than "
            f"{_UNROLLING_LIMIT} iterations; got more"
        )


def _stack_rows(
    scope: Scope, label: str, rows: list[list[Item]], body: GraphProto, first: int
) -> list[Value]:
    """Stack what each iteration gave for the body's outputs from `first` on."""
    stacks = []
    for index, info in enumerate(body.output[first:]):
        if rows:
            column = _tensors([row[index] for row in rows])
            stacks += scope.apply(f"{label}{index}", lambda *parts: stack(parts), column)
        else:
            typed = info.type.tensor_type.elem_type
            shape, dtype = DeclaredType.of(info) if typed else DeclaredType(None, FLOAT32)
            sizes = [size if isinstance(size, int) else 0 for size in shape or ()]
            stacks.append(scope.constant(np.zeros([0, *sizes], dtype)))
    return stacks


def _compiled_loop(scope: Scope, body: Body, inputs: list[Value]) -> list[Value]:
    limit, going, *state = inputs
    stacks, counter = len(body.outputs) > 1 + len(state), body.inputs[0].shape
    never_breaks = body.outputs[0].constant is not None and body.outputs[0].constant.all()
    bound = _ENDLESS if limit.constant is None else max(_scalar(scope, "M", limit), 0)

    def count_trips(step: Subgraph, limit: Array, going: Array, *state: Array) -> Array:
        if never_breaks:
            trips = where(single("cond", going), array.maximum(single("M", limit), 0), 0)
        else:
            trips = _iterate(counter, bound, True, False, step, limit, going, *state)[0]
        # Rounded up, so that few programs serve all counts.
        powers = 2 ** np.arange(63)
        return trips if stacks else where(trips <= powers, powers, _ENDLESS).min()

    exact = bool(never_breaks) and limit.constant is not None and going.constant is not None
    if exact:
        length = min(bound, _ENDLESS) * _scalar(scope, "cond", going)
    elif stacks or (scope.differentiated and bound > _SHORT_LOOP):
        trips = scope.apply("trips", count_trips, inputs, bodies=[body])[0]
        length, exact = _scalar(scope, "the trip count", trips), stacks
    else:
        length = min(bound, _ENDLESS)
    iterate = partial(_iterate, counter, length, not exact, True)
    return scope.apply("last", lambda *xs: iterate(*xs)[1:], inputs, len(body.outputs) - 1, [body])


def _iterate(
    counter: Shape,
    length: int,
    guarded: bool,
    stacking: bool,
    step: Subgraph,
    limit: Array,
    going: Array,
    *state: Array,
) -> list[Array]:
    """The number of iterations that ran, the last state and, if `stacking`, the stacks."""
    limit = single("M", limit)

    def body(carried: list[Array], _: list[Array]) -> tuple[list[Array], list[Array]]:
        index = carried[1]
        again, *results = step(index.reshape(counter), *carried[2:], iteration=index)
        following = [single("cond", again) & (index + 1 < limit), index + 1, *results[: len(state)]]
        return following, results[len(state) :] if stacking else []

    start = [single("cond", going).astype(BOOL) & (limit > 0), asarray(0, INT64), *state]
    last, stacks = array.loop(body, start, length=length, guarded=guarded)
    return [*last[1:], *stacks]


def _settings(name: str, given: Sequence[int], number: int) -> Sequence[int]:
    if given and len(given) != number:
        raise PopartError(f"needs {number} values in {name}, got {list(given)}")
    return given or [0] * number


def _rearranged(
    scope: Scope, label: str, values: Sequence[Value], function: Callable[[int, Array], Array]
) -> list[Value]:
    return [
        scope.apply(f"{label}{index}", partial(function, index), [value])[0]
        for index, value in enumerate(values)
    ]


@op("Scan", since=9)
def scan(
    *inputs: Value,
    body: GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    scope: Scope,
) -> Sequence[Item]:
    kept = _state_count(inputs, body, num_scan_inputs)
    axes = _settings("scan_input_axes", scan_input_axes, num_scan_inputs)
    backward = _settings("scan_input_directions", scan_input_directions, num_scan_inputs)
    places = _settings("scan_output_axes", scan_output_axes, len(body.output) - kept)
    prepended = _settings("scan_output_directions", scan_output_directions, len(places))

    def to_front(i: int, x: Array) -> Array:
        return (flip(x, axes[i]) if backward[i] else x).moveaxis(axes[i], 0)

    def to_place(i: int, y: Array) -> Array:
        return (flip(y, 0) if prepended[i] else y).moveaxis(0, places[i])

    sequences = _rearranged(scope, "input", inputs[kept:], to_front)
    results = _scan_first_axis(scope, "", body, inputs[:kept], sequences)
    return [*results[:kept], *_rearranged(scope, "output", results[kept:], to_place)]


def _state_count(inputs: Sequence[Value], body: GraphProto, scanned: int) -> int:
    if not 1 <= scanned <= len(inputs) or len(body.output) < len(inputs) - scanned:
        raise PopartError(
            f"needs something to scan and a body that returns the state, got {len(inputs)} "
            f"input(s), {scanned} of them scanned, and {len(body.output)} output(s)"
        )
    return len(inputs) - scanned


def _scan_first_axis(
    scope: Scope, label: str, body: GraphProto, state: Sequence[Value], sequences: Sequence[Value]
) -> list[Value]:
    length, kept = sequences[0].shape[0], len(state)
    if any(each.shape[0] != length for each in sequences):
        raise PopartError(f"needs scanned inputs of one length, got {_types(sequences)}")

    def whole(step: Subgraph, *arrays: Array) -> list[Array]:
        def one(carried: list[Array], items: list[Array]) -> tuple[list[Array], list[Array]]:
            results = step(*carried, *items[1:], iteration=items[0])
            return results[:kept], results[kept:]

        last, stacks = array.loop(one, arrays[:kept], [arange(length), *arrays[kept:]])
        return [*last, *stacks]

    with suppress(PopartError):
        items = [TensorType(each.shape[1:], each.dtype) for each in sequences]
        traced = scope.trace(body, [*_types(state), *items], label=f"{label}body")
        return scope.apply(f"{label}last", whole, [*state, *sequences], len(body.output), [traced])

    _check_unrolling(length)
    rows = []
    for index in range(length):
        step = f"{label}{index}"
        parts = _rearranged(scope, f"{step}item", sequences, lambda _, x, at=index: x[at])  # type: ignore[misc]
        results = scope.inline(step, body, [*state, *parts])
        state = _tensors(results[:kept])
        rows.append(results[kept:])
    return [*state, *_stack_rows(scope, f"{label}stack", rows, body, kept)]


@op("Scan", since=8)
def batched_scan(
    *inputs: Value,
    sequence_lens: Sequence[int] = (),
    body: GraphProto,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scope: Scope,
) -> Sequence[Item]:
    kept = _state_count(inputs, body, num_scan_inputs)
    backward = [0] * kept + [*_settings("directions", directions, num_scan_inputs)]
    batch, longest = inputs[kept].shape[:2]
    lengths = sequence_lens or [longest] * batch
    if len(lengths) != batch or not all(0 <= each <= longest for each in lengths):
        raise PopartError(f"needs {batch} lengths of at most {longest}, got {list(lengths)}")

    def example(row: int, i: int, x: Array) -> Array:
        return x[row] if i < kept else x[row, : lengths[row]][:: -1 if backward[i] else 1]

    def padded(i: int, y: Array) -> Array:
        return y if i < kept else pad(y, [(0, longest - len(y)), *[(0, 0)] * (y.ndim - 1)])

    rows: list[list[Item]] = []
    for row in range(batch):
        parts = _rearranged(scope, f"{row}:input", inputs, partial(example, row))
        results = _scan_first_axis(scope, f"{row}:", body, parts[:kept], parts[kept:])
        rows.append([*_rearranged(scope, f"{row}:output", results, padded)])
    return _stack_rows(scope, "stack", rows, body, 0)
