"""Loops, checks, and calls out of the primitive world."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from popart.errors import PopartError, blame
from popart.primitives.program import Primitive, Program, require
from popart.tensor_type import BOOL, NDArray, TensorType


def _infer_loop(
    *operands: TensorType, body: Program, length: int, carries: int, guarded: bool, **_: Any
) -> list[TensorType]:
    """Runs `body` `length` times.

    The operands, and the body's inputs, are the carried values, then sequences (of which the body
    sees one item), then values that do not change. The body returns the next carried values, then
    items; the loop returns the last carried values, then those items stacked. `reverse` goes
    from the last item to the first. A `guarded` loop stops as soon as its first carried value, a
    boolean, is false, and leaves zeros in the rest of each stack.
    """
    require(not guarded or operands[0] == ((), BOOL), lambda: "a loop's guard must be one boolean")
    for before, after in zip(operands[:carries], body.outputs[:carries], strict=True):
        if before != after.type:
            raise PopartError(f"a loop carries {before}, but its body gives {after.type}")
    stacked = [TensorType((length, *item.shape), item.dtype) for item in body.outputs[carries:]]
    return [*operands[:carries], *stacked]


def _loop(
    *operands: NDArray,
    body: Program,
    length: int,
    carries: int,
    sequences: int,
    reverse: bool,
    guarded: bool,
) -> list[NDArray]:
    carried = list(operands[:carries])
    stacks = [np.zeros((length, *item.shape), item.dtype) for item in body.outputs[carries:]]
    for index in reversed(range(length)) if reverse else range(length):
        if guarded and not carried[0]:
            break
        items = [sequence[index, ...] for sequence in operands[carries : carries + sequences]]
        results = body.evaluate([*carried, *items, *operands[carries + sequences :]])
        carried = results[:carries]
        for stack, item in zip(stacks, results[carries:], strict=True):
            stack[index] = item
    return [*carried, *stacks]


LOOP = Primitive("loop", _infer_loop, _loop)


def _check(failed: NDArray, witness: NDArray, *, message: str) -> list[NDArray]:
    """Stops the run, before the enclosing program updates any state, if `failed` is true."""
    if failed:
        raise PopartError(f"{message}, got {witness}")
    return []


CHECK = Primitive("check", lambda failed, witness, message: [], _check)


def _host_call(
    *operands: NDArray, function: Callable[..., Any], results: tuple[TensorType, ...]
) -> list[NDArray]:
    name = getattr(function, "__name__", "the host function")
    # The function is a stranger's: it gets copies, so that it cannot write to the device's memory.
    with blame(name):
        returned = function(*(np.array(operand) for operand in operands))
        returned = returned if isinstance(returned, tuple | list) else [returned]
        arrays = [np.array(item) for item in returned]
    shapes, declared = [each.shape for each in arrays], [each.shape for each in results]
    require(
        shapes == declared,
        lambda: f"{name} declared results of shapes {declared}, but gave {shapes}",
    )
    return arrays


HOST_CALL = Primitive("host_call", lambda *_, function, results: list(results), _host_call)

# Its first operand as a new variable: work that is repeated on it is not shared with the original,
# and does not start before the second operand exists. `tag` keeps two barriers apart.
BARRIER = Primitive("barrier", lambda x, after, tag: x, lambda x, after, tag: x)

# Stands for `body`, differentiated by `gradient`. Like STOP_GRADIENT, no device ever sees it.
CUSTOM_GRADIENT = Primitive(
    "custom_gradient",
    lambda *_, body, gradient: [output.type for output in body.outputs],
    lambda *operands, body, gradient: body.evaluate(operands),
)
