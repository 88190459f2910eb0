"""Traces a primitive program with JAX: its loops, its checks and its calls to the host."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

from popart import primitives as p
from popart.array import is_narrow
from popart.plugin import DType, NDArray, PopartError, TensorType
from popart_devices.xla.rules import RULES

_HOST_FAILED = -1
_WORD = np.dtype(np.uint32)


class Failure(NamedTuple):
    """XLA cannot stop a run, so the first failure is carried to its end."""

    code: jax.Array
    """0 if all is well, a check's number from 1, or `_HOST_FAILED`."""
    witnesses: tuple[jax.Array, ...]
    """One for each check."""


def _programs(program: p.Program) -> Iterator[p.Program]:
    yield program
    for each in program.equations:
        if each.primitive is p.LOOP:
            yield from _programs(each.parameters["body"])


def _runs_on_host(equation: p.Equation) -> bool:
    """XLA has its own rules for a value that a narrow type cannot hold."""
    is_narrowing = equation.primitive is p.CONVERT and is_narrow(equation.outputs[0].dtype)
    return is_narrowing or equation.primitive is p.HOST_CALL


class Translation:
    def __init__(self, program: p.Program) -> None:
        self._program = program
        equations = dict.fromkeys(x for each in _programs(program) for x in each.equations)
        read = dict.fromkeys(var for each in equations for var in each.inputs)
        self.constants = [x for x in read if x.value is not None and x.type.size > p.SMALL_CONSTANT]
        """Those that `trace` takes as arguments."""
        self._checks = [each for each in equations if each.primitive is p.CHECK]
        self.can_fail = bool(self._checks) or any(map(_runs_on_host, equations))
        self._host_error: BaseException | None = None

    def trace(
        self, arguments: Sequence[Any], constants: Sequence[Any]
    ) -> tuple[list[Any], Failure]:
        witnesses = tuple(jnp.zeros(*each.inputs[1].type) for each in self._checks)
        known = dict(zip(self.constants, constants, strict=True))
        return self._run(self._program, arguments, known, Failure(jnp.int32(0), witnesses))

    def report(self, failure: Failure) -> None:
        """Raise the error that the other devices would."""
        if (code := int(failure.code)) == _HOST_FAILED:
            error, self._host_error = self._host_error, None
            assert error is not None
            raise error
        self._checks[code - 1].evaluate([np.array(True), np.array(failure.witnesses[code - 1])])

    def _run(
        self,
        program: p.Program,
        arguments: Sequence[Any],
        known: dict[p.Var, Any],
        failure: Failure,
    ) -> tuple[list[Any], Failure]:
        values = known | dict(zip(program.inputs, arguments, strict=True))

        def read(variables: Sequence[p.Var]) -> list[Any]:
            return [values[var] if var in values else jnp.asarray(var.value) for var in variables]

        for equation in program.equations:
            primitive, operands = equation.primitive, read(equation.inputs)
            if primitive is p.CHECK:
                results, failure = list[Any](), self._check(equation, operands, failure)
            elif primitive is p.LOOP:
                results, failure = self._loop(operands, known, failure, **equation.parameters)
            elif _runs_on_host(equation):
                results, failure = self._host_call(equation, operands, failure)
            elif primitive not in RULES:
                raise PopartError(f"{equation.origin}: cannot run the primitive {primitive}")
            elif not equation.outputs[0].type.size:
                results = [jnp.zeros(*equation.outputs[0].type)]
            else:
                results = [RULES[primitive](*operands, **equation.parameters)]
            values.update(zip(equation.outputs, results, strict=True))
        return read(program.outputs), failure

    def _check(self, equation: p.Equation, operands: Sequence[Any], failure: Failure) -> Failure:
        index, witnesses = self._checks.index(equation), list(failure.witnesses)
        is_first = operands[0].reshape(()) & (failure.code == 0)
        witnesses[index] = jnp.where(is_first, operands[1], witnesses[index])
        return Failure(jnp.where(is_first, index + 1, failure.code), tuple(witnesses))

    def _loop(
        self,
        operands: list[Any],
        known: dict[p.Var, Any],
        failure: Failure,
        *,
        body: p.Program,
        length: int,
        carries: int,
        sequences: int,
        reverse: bool,
        guarded: bool,
    ) -> tuple[list[Any], Failure]:
        scanned, fixed = operands[carries : carries + sequences], operands[carries + sequences :]

        def turn(before: Any, items: Any) -> Any:
            results, after = self._run(body, [*before[0], *items, *fixed], known, before[1])
            return (results[:carries], after), results[carries:]

        if not guarded or not length:
            start = operands[:carries], failure
            (last, failure), stacks = lax.scan(turn, start, scanned, length, reverse)
            return [*last, *stacks], failure

        def goes_on(progress: Any) -> Any:
            count, (carried, failed), _ = progress
            return (count < length) & carried[0] & (failed.code == 0)

        def guarded_turn(progress: Any) -> Any:
            count, before, stacks = progress
            index = length - 1 - count if reverse else count
            after, items = turn(before, [each[index] for each in scanned])
            return (
                count + 1,
                after,
                [x.at[index].set(y) for x, y in zip(stacks, items, strict=True)],
            )

        empty = [jnp.zeros((length, *x.shape), x.dtype) for x in body.outputs[carries:]]
        first = jnp.int64(0), (operands[:carries], failure), empty
        _, (last, failure), stacks = lax.while_loop(goes_on, guarded_turn, first)
        return [*last, *stacks], failure

    def _host_call(
        self, equation: p.Equation, operands: Sequence[Any], failure: Failure
    ) -> tuple[list[Any], Failure]:
        returned = [_in_words(var.type) for var in equation.outputs]

        def call(code: Any, *sent: Any) -> tuple[NDArray, list[NDArray]]:
            if not code:
                try:
                    pairs = zip(sent, equation.inputs, strict=True)
                    results = equation.evaluate([_viewed(x, var.type) for x, var in pairs])
                    return np.asarray(code), list(map(_viewed, results, returned))
                except BaseException as error:  # It is raised again once the state is safe.
                    self._host_error, code = error, np.int32(_HOST_FAILED)
            return np.asarray(code), [np.zeros(*each) for each in returned]

        # Ordered, because collectives must meet in the same order in every process.
        code, results = io_callback(
            call,
            (jax.ShapeDtypeStruct((), np.int32), [jax.ShapeDtypeStruct(*x) for x in returned]),
            failure.code,
            *(_cast_bits(x, _in_words(TensorType(x.shape, x.dtype)).dtype) for x in operands),
            ordered=True,
        )
        pairs = zip(results, equation.outputs, strict=True)
        return [_cast_bits(x, var.dtype) for x, var in pairs], failure._replace(code=code)


def _in_words(type: TensorType) -> TensorType:
    """A callback runs on a thread of XLA's, where JAX would cut 64-bit values down to 32."""
    return TensorType((*type.shape, 2), _WORD) if type.dtype.itemsize == 8 else type


def _cast_bits(x: Any, dtype: DType) -> Any:
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def _viewed(data: Any, type: TensorType) -> NDArray:
    return np.ravel(np.asarray(data)).view(type.dtype).reshape(type.shape)
