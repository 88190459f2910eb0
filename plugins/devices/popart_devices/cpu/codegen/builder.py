"""Writes one function of LLVM IR as text. No name from a model ever reaches it."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import TypeAlias

import numpy as np

from popart.plugin import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType

Number: TypeAlias = "Value | float"


def is_real(dtype: DType) -> bool:
    return dtype in (FLOAT32, FLOAT64)


@cache
def type_text(dtype: DType, lanes: int = 1) -> str:
    """Types without arithmetic of their own, such as float16, are carried as their bits."""
    names = {BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}
    element = names.get(dtype, f"i{8 * dtype.itemsize}")
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _operator(real: str, signed: str, unsigned: str = "") -> Callable[[Value, Number], Value]:
    def method(self: Value, other: Number) -> Value:
        x, y = self.builder.matched(self, other)
        opcode = real if is_real(x.dtype) else signed if x.dtype.kind == "i" else unsigned or signed
        dtype = BOOL if "cmp" in opcode else x.dtype
        return self.builder.emit(f"{opcode} {x}, {y.text}", dtype, x.lanes)

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector. Operators mix the two, and take Python numbers too."""

    builder: Builder
    text: str
    dtype: DType
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_text(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    __add__, __sub__ = _operator("fadd", "add"), _operator("fsub", "sub")
    __mul__, __truediv__ = _operator("fmul", "mul"), _operator("fdiv", "sdiv", "udiv")
    __mod__ = _operator("frem", "srem", "urem")
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr", "lshr")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    equals, differs = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")

    def __neg__(self) -> Value:
        if is_real(self.dtype):
            return self.builder.emit(f"fneg {self}", self.dtype, self.lanes)
        return self.like(0) - self

    def like(self, number: float) -> Value:
        return self.builder.constant(number, self.dtype, self.lanes)

    def cast(self, opcode: str, dtype: DType) -> Value:
        return self.builder.emit(
            f"{opcode} {self} to {type_text(dtype, self.lanes)}", dtype, self.lanes
        )

    def select(self, chosen: Number, otherwise: Number) -> Value:
        x, y = self.builder.matched(chosen, otherwise, lanes=self.lanes)
        return self.builder.emit(f"select {self.splat(x.lanes)}, {x}, {y}", x.dtype, x.lanes)

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        if not self.text.startswith("%"):
            return Value(self.builder, f"splat ({self})", self.dtype, lanes)
        vector = type_text(self.dtype, lanes)
        first = self.builder.emit(
            f"insertelement {vector} poison, {self}, i32 0", self.dtype, lanes
        )
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: Value, picks: Sequence[int]) -> Value:
        mask = self.builder.vector(picks, INT32)
        return self.builder.emit(f"shufflevector {self}, {other}, {mask}", self.dtype, len(picks))

    def lane(self, index: int) -> Value:
        if self.lanes == 1:
            return self
        return self.builder.emit(f"extractelement {self}, i32 {index}", self.dtype)

    def intrinsic(self, name: str, *others: Number) -> Value:
        operands = self.builder.matched(self, *others)
        return self.builder.call(f"llvm.{name}", operands, self.dtype, operands[0].lanes)


@dataclass(frozen=True)
class Variable:
    """A value that changes in a loop. LLVM turns it into a register."""

    pointer: str
    initial: Value

    def get(self) -> Value:
        first = self.initial
        return first.builder.emit(
            f"load {first.type}, ptr {self.pointer}", first.dtype, first.lanes
        )

    def set(self, value: Value) -> None:
        value.builder.line(f"store {value}, ptr {self.pointer}")


class Builder:
    """Builds a function of some pointers, which are `%p0`, `%p1` and so on."""

    def __init__(self, attributes: str, pointers: int, caller: Builder | None = None) -> None:
        self.attributes = attributes
        self.parameters = [f"%p{number}" for number in range(pointers)]
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = caller._declarations if caller else {}
        self._helpers: dict[str, str] = caller._helpers if caller else {}
        self._numbers = count()

    def _definition(self) -> str:
        parameters = ", ".join(f"ptr {name}" for name in self.parameters)
        header = f"({parameters}) nounwind noinline {self.attributes} {{"
        return "\n".join([header, *self._allocations, *self._lines, "ret void\n}"])

    def module(self, name: str) -> str:
        helpers = [f"define internal void @{each}{text}" for text, each in self._helpers.items()]
        return "\n".join(
            [f"define void @{name}{self._definition()}", *helpers, *self._declarations]
        )

    @contextmanager
    def outlined(self, pointers: Sequence[str]) -> Iterator[Builder]:
        """Call a function of `pointers` that is built inside the block. Equal ones are shared."""
        helper = Builder(self.attributes, len(pointers), self)
        yield helper
        name = self._helpers.setdefault(helper._definition(), f"helper{len(self._helpers)}")
        self.line(f"call void @{name}({', '.join(f'ptr {each}' for each in pointers)})")

    def line(self, text: str) -> None:
        self._lines.append(text)

    def named(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def emit(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        return Value(self, self.named(instruction), dtype, lanes)

    def call_text(self, name: str, operands: Sequence[object], result: str) -> str:
        """LLVM declares its own intrinsics, and works out their type suffixes, by itself."""
        if not name.startswith("llvm."):
            types = ", ".join(str(each).split()[0] for each in operands)
            self._declarations[f"declare {result} @{name}({types})"] = None
        return f"call {result} @{name}({', '.join(map(str, operands))})"

    def call(self, name: str, operands: Sequence[object], dtype: DType, lanes: int = 1) -> Value:
        return self.emit(self.call_text(name, operands, type_text(dtype, lanes)), dtype, lanes)

    def constant(self, number: float, dtype: DType, lanes: int = 1) -> Value:
        if is_real(dtype):
            text = "0x" + struct.pack(">d", float(dtype.type(number))).hex()
        else:
            text = str(bool(number)).lower() if dtype == BOOL else str(int(number))
        return Value(self, text, dtype).splat(lanes)

    def from_bytes(self, data: bytes, dtype: DType) -> Value:
        stored = dtype if is_real(dtype) or dtype.kind in "biu" else np.dtype(f"u{dtype.itemsize}")
        return self.constant(np.frombuffer(data, stored)[0], dtype)

    def vector(self, numbers: Sequence[int], dtype: DType) -> Value:
        elements = ", ".join(str(self.constant(each, dtype)) for each in numbers)
        return Value(self, f"<{elements}>", dtype, len(numbers))

    def matched(self, *numbers: Number, lanes: int = 1) -> list[Value]:
        values = [each for each in numbers if isinstance(each, Value)]
        lanes = max(lanes, *(each.lanes for each in values))
        return [
            each.splat(lanes)
            if isinstance(each, Value)
            else self.constant(each, values[0].dtype, lanes)
            for each in numbers
        ]

    def variable(self, initial: Value) -> Variable:
        variable = Variable(f"%v{next(self._numbers)}", initial)
        self._allocations.append(f"{variable.pointer} = alloca {initial.type}")
        variable.set(initial)
        return variable

    def offset(self, pointer: str, distance: Value | int) -> str:
        """`distance` is in bytes."""
        if isinstance(distance, int):
            return (
                self.named(f"getelementptr i8, ptr {pointer}, i64 {distance}")
                if distance
                else pointer
            )
        return self.named(f"getelementptr i8, ptr {pointer}, {distance}")

    @contextmanager
    def if_any(self, mask: Value) -> Iterator[None]:
        label = next(self._numbers)
        found = mask if mask.lanes == 1 else self.call("llvm.vector.reduce.or", [mask], BOOL)
        self.line(f"br {found}, label %then{label}, label %done{label}\nthen{label}:")
        yield
        self.line(f"br label %done{label}\ndone{label}:")

    def blocks(self, size: int, step: int) -> Iterator[tuple[Value | int, int]]:
        """Yields `(start, length)` inside a loop over the whole blocks, and again for the rest."""
        whole = size - size % step
        if whole > step:
            counter, label = self.variable(self.constant(0, INT64)), next(self._numbers)
            self.line(f"br label %loop{label}\nloop{label}:")
            start = counter.get()
            yield start, step
            counter.set(following := start + step)
            self.line(f"br {following.differs(whole)}, label %loop{label}, label %done{label}")
            self.line(f"done{label}:")
        elif whole:
            yield 0, step
        if whole < size:
            yield whole, size - whole
