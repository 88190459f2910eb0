"""Runs programs that hold strings on devices that know only numbers.

A string is its number in a table, so moving and comparing strings is generated code like any
other. Only host calls, which are what read or make text, see the strings themselves.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from popart import primitives as p
from popart.array import Array, record, replay, trace_function
from popart.definitions.device import Device, Executable, StepProgram
from popart.errors import PopartError
from popart.tensor_type import INT64, NDArray, TensorType

STRING = np.dtype(object)

_MOVES = {
    *(p.BROADCAST, p.CONCATENATE, p.GATHER, p.RESHAPE, p.SLICE, p.TRANSPOSE),
    *(p.EQUAL, p.NOT_EQUAL, p.SELECT, p.SCATTER, p.PAD),
}


def compile_step(device: Device, step: StepProgram) -> Executable:
    return _WithStrings(device, step) if _has_strings(step.program) else device.compile(step)


def _has_strings(program: p.Program) -> bool:
    bodies = (each.parameters["body"] for each in program.equations if each.primitive is p.LOOP)
    made = (var for each in program.equations for var in each.outputs)
    variables = (*program.inputs, *program.read_variables, *made)
    return any(var.dtype.hasobject for var in variables) or any(map(_has_strings, bodies))


def _numbered(type: TensorType) -> TensorType:
    return TensorType(type.shape, INT64) if type.dtype == STRING else type


class _WithStrings(Executable):
    def __init__(self, device: Device, step: StepProgram) -> None:
        self._strings, self._numbers = [""], {"": 0}
        self._inner = device.compile(replace(step, program=self._convert(step.program)))

    def _encode(self, data: NDArray) -> NDArray:
        if data.dtype != STRING:
            return data
        numbers = []
        for each in data.flat:
            text = each or ""  # NumPy's zeros, for padding.
            if text not in self._numbers:
                self._numbers[text] = len(self._strings)
                self._strings.append(text)
            numbers.append(self._numbers[text])
        return np.array(numbers, INT64).reshape(data.shape)

    def _decode(self, numbers: NDArray) -> NDArray:
        return np.array([self._strings[n] for n in numbers.flat], STRING).reshape(numbers.shape)

    def _constant(self, var: p.Var) -> p.Var:
        is_text = var.value is not None and var.dtype == STRING
        return p.Var.constant(self._encode(np.asarray(var.value))) if is_text else var

    def _convert(self, program: p.Program) -> p.Program:
        def function(*arguments: Array) -> list[Array]:
            results = replay(program, [x.var for x in arguments], self._rewrite)
            return [Array(self._constant(var)) for var in results]

        return trace_function(function, [_numbered(var.type) for var in program.inputs])

    def _rewrite(self, equation: p.Equation, operands: Sequence[p.Var]) -> Sequence[p.Var]:
        primitive, parameters = equation.primitive, dict(equation.parameters)
        operands = list(map(self._constant, operands))
        if primitive is p.LOOP:
            parameters["body"] = self._convert(parameters["body"])
        elif any(var.dtype == STRING for var in (*equation.inputs, *equation.outputs)):
            if primitive is p.HOST_CALL:
                parameters["function"] = partial(self._call, equation)
                parameters["results"] = tuple(map(_numbered, parameters["results"]))
            elif primitive not in _MOVES or parameters.get("combine"):
                raise PopartError(f"{equation.origin}: {primitive} needs numbers, got strings")
            elif primitive is p.PAD:
                parameters["fill"] = self._encode(np.array(parameters["fill"], STRING)).item()
        return record(primitive, operands, **parameters)

    def _call(self, equation: p.Equation, *operands: NDArray) -> list[NDArray]:
        pairs = zip(operands, equation.inputs, strict=True)
        arguments = [self._decode(x) if var.dtype == STRING else x for x, var in pairs]
        return list(map(self._encode, replace(equation, origin="").evaluate(arguments)))

    def run(self, inputs: Sequence[NDArray], anchors: Sequence[NDArray]) -> None:
        constants = len(self._strings)
        try:
            numbers = [np.empty(x.shape, INT64) if x.dtype == STRING else x for x in anchors]
            self._inner.run(list(map(self._encode, inputs)), numbers)
            for anchor, result in zip(anchors, numbers, strict=True):
                if anchor is not result:
                    anchor[...] = self._decode(result)
        finally:
            while len(self._strings) > constants:
                del self._numbers[self._strings.pop()]
