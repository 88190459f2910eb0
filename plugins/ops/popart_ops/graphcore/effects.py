"""Ops that are run for what they do: printing, stopping, and writing a variable."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from popart.array import Array, Random, asarray, bind, check, host_call
from popart.plugin import (
    BOOL,
    GRADIENT,
    Item,
    NDArray,
    PopartError,
    Scope,
    TensorType,
    Value,
    is_float,
)
from popart.primitives import BARRIER
from popart_ops.common import graphcore_op, inner_op, single


def _at_run_time(x: Array, random: Random) -> Array:
    """`x`, tied to state so that what reads it is not evaluated while compiling."""
    return bind(BARRIER, x, random.state, tag=0)


@graphcore_op("Abort", builder_name="abort")
def abort(condition: Array | None = None, *, random: Random) -> tuple[()]:
    """Stops the run, always or if the condition is not zero."""
    given = asarray(1) if condition is None else single("a condition", condition)
    flag = _at_run_time(given, random)
    check(~flag.astype(BOOL), flag, "aborted the run, which needs a condition of zero to go on")
    return ()


@graphcore_op("CopyVarUpdate", builder_name="copyvarupdate", updates={0: "variable"})
def copy_to_variable(variable: Array, value: Array) -> Array:
    if value.type != variable.type:
        raise PopartError(f"needs a value of {variable.type}, got {value.type}")
    return value


class _Style(NamedTuple):
    threshold: int
    edge_items: int
    width: int
    digits: int
    float_format: int
    """Automatic, fixed, scientific or shortest."""
    separator: str
    brackets: str

    def number(self, x: float) -> str:
        places = max(self.digits - len(f"{abs(x):.0f}"), 0)
        fixed, scientific = f"{x:.{places}f}", f"{x:.{max(self.digits - 1, 0)}e}"
        automatic = fixed if x == 0 or 1e-4 <= abs(x) < 1e8 else scientific
        return (automatic, fixed, scientific, f"{x:.{self.digits}g}")[self.float_format]

    def show(self, title: str, data: NDArray) -> list[NDArray]:
        text = np.array2string(
            data.astype(float) if is_float(data.dtype) else data,
            max_line_width=self.width or sys.maxsize,
            threshold=self.threshold or sys.maxsize,
            edgeitems=self.edge_items,
            separator=self.separator,
            formatter={"float_kind": lambda x: self.number(float(x))},
        )
        # A name comes from a file, and must not steer the terminal.
        plain = "".join(x if x.isprintable() else repr(x)[1:-1] for x in title)
        print(f"{plain}: {text.translate(str.maketrans('[]', self.brackets))}", file=sys.stderr)
        return [data]


@inner_op("Print")
def _print(x: Array, *, title: str, style: _Style, random: Random) -> tuple[()]:
    def shown(data: NDArray) -> list[NDArray]:
        style.show(title, data)
        return [np.array(True)]

    (done,) = host_call(shown, [_at_run_time(x, random)], [TensorType((), BOOL)])
    check(done, done, "needs to print")  # Nothing else reads the call, which would be dropped.
    return ()


@inner_op("PrintGradient")
def _printing_gradient(x: Array, *, title: str, style: _Style) -> Array:
    return x


@_printing_gradient.gradient
def _printing_gradient_grad(dy: Array, *, title: str, style: _Style) -> Array:
    return host_call(partial(style.show, title), [dy], [dy.type])[0]


def _character(given: str | int) -> str:
    return given if isinstance(given, str) else chr(given)


@graphcore_op("PrintTensor", builder_name="printtensor")
def print_tensor(
    x: Value,
    *,
    print_gradient: bool = True,
    debug_context: str = "",
    title: str = "",
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 75,
    digits: int = 8,
    float_format: int = 0,
    separator: str | int = " ",
    open_bracket: str | int = "[",
    close_bracket: str | int = "]",
    scope: Scope,
) -> Sequence[Item]:
    """Writes to standard error in each micro-batch, even if nothing reads the result."""
    marks = _character(separator), _character(open_bracket) + _character(close_bracket)
    if float_format not in range(4) or len(marks[1]) != 2:
        raise PopartError(
            f"needs a floatFormat from 0 to 3 and two brackets, got {float_format} and {marks[1]!r}"
        )
    style = _Style(summarise_threshold, edge_items, max_line_width, digits, float_format, *marks)
    scope.effect(_print, [x], title=title or x.name, style=style)
    if not print_gradient:
        return [x]
    title = f"{title}_gradient" if title else GRADIENT + x.name
    return scope.apply("printed", partial(_printing_gradient, title=title, style=style), [x])
