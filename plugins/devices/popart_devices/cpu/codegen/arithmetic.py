"""The code for each elementwise primitive. Like the primitives, it is defined on all inputs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from popart import primitives as p
from popart.plugin import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, DType, is_half
from popart_devices.cpu.codegen import maths
from popart_devices.cpu.codegen.builder import Value, is_real, type_text

_UINT32 = np.dtype(np.uint32)


def apply(primitive: p.Primitive, operands: Sequence[Value], dtype: DType) -> Value:
    if primitive is p.CONVERT:
        return _convert(operands[0], dtype)
    if primitive in _LIBRARY and (dtype != FLOAT32 or primitive not in _RULES):
        return maths.library(_LIBRARY[primitive], *operands)
    if primitive is p.LOGISTIC and dtype != FLOAT32:
        return maths.logistic(operands[0], partial(maths.library, "exp"))
    return _RULES[primitive](*operands)


def _extreme(beats: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    """NaN in either operand gives NaN. Beside a constant that takes one instruction."""
    if not x.text.startswith("%"):
        x, y = y, x
    result = beats(y, x).select(y, x)
    return y.differs(y).select(y, result) if is_real(y.dtype) else result


def _divide(x: Value, y: Value) -> Value:
    if is_real(x.dtype):
        return x / y
    # The processor traps on a divisor of 0, and on the lowest integer divided by -1.
    negates = y.equals(-1) if x.dtype.kind == "i" else y.differs(y)
    quotient = x / (y.equals(0) | negates).select(1, y)
    return y.equals(0).select(0, negates.select(-x, quotient))


def _remainder(x: Value, y: Value) -> Value:
    return x % y if is_real(x.dtype) else y.equals(0).select(0, x - _divide(x, y) * y)


def _shift(move: Callable[[Value, Value], Value], x: Value, distance: Value) -> Value:
    """Shifting by the width or more is undefined in LLVM, so it takes two steps."""
    last = 8 * x.dtype.itemsize - 1
    inside = (distance <= last) & (distance.like(0) <= distance)
    return move(move(x, inside.select(distance, last)), inside.select(distance.like(0), 1))


def _convert(x: Value, dtype: DType) -> Value:
    builder, source = x.builder, x.dtype
    if source == dtype:
        return x
    if is_half(source):
        return _convert(_widen(x), dtype)
    if is_half(dtype):
        return _narrow(_convert(x, FLOAT32), dtype)
    if dtype == BOOL:
        return x.differs(0)
    is_signed = source.kind == "i"
    if is_real(source) and is_real(dtype):
        return x.cast("fpext" if source == FLOAT32 else "fptrunc", dtype)
    if is_real(source):
        name = "llvm.fptosi.sat" if dtype.kind == "i" else "llvm.fptoui.sat"
        return builder.call(name, [x], dtype, x.lanes)
    if is_real(dtype):
        return x.cast("sitofp" if is_signed else "uitofp", dtype)
    if source == BOOL or dtype.itemsize > source.itemsize:
        return x.cast("sext" if is_signed else "zext", dtype)
    return x.cast("trunc" if dtype.itemsize < source.itemsize else "bitcast", dtype)


def _widen(x: Value) -> Value:
    if x.dtype == BFLOAT16:
        return (x.cast("zext", INT32) << 16).cast("bitcast", FLOAT32)
    half = x.type.replace("i16", "half")
    typed = x.builder.named(f"bitcast {x} to {half}")
    return x.builder.emit(
        f"fpext {half} {typed} to {type_text(FLOAT32, x.lanes)}", FLOAT32, x.lanes
    )


def _narrow(x: Value, dtype: DType) -> Value:
    if dtype == FLOAT16:
        half = x.type.replace("float", "half")
        typed = x.builder.named(f"fptrunc {x} to {half}")
        return x.builder.emit(
            f"bitcast {half} {typed} to {type_text(dtype, x.lanes)}", dtype, x.lanes
        )
    bits = x.cast("bitcast", _UINT32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return x.differs(x).select(0x7FC0, nearest_even).cast("trunc", dtype)


_LIBRARY = {
    **{each: each.name for each in (p.EXP, p.EXPM1, p.LOG, p.LOG1P, p.TANH, p.ERF)},
    p.SIN: "sin",
    p.COS: "cos",
    p.ATAN2: "atan2",
    p.POWER: "pow",
}

_RULES: dict[p.Primitive, Callable[..., Value]] = {
    p.ADD: operator.add,
    p.SUBTRACT: operator.sub,
    p.MULTIPLY: operator.mul,
    p.DIVIDE: _divide,
    p.REMAINDER: _remainder,
    p.NEGATE: operator.neg,
    p.ABSOLUTE: lambda x: x.intrinsic("fabs") if is_real(x.dtype) else (x < 0).select(-x, x),
    p.SIGN: lambda x: (x > 0).select(1, (x < 0).select(-1, x)),
    p.MAXIMUM: partial(_extreme, operator.gt),
    p.MINIMUM: partial(_extreme, operator.lt),
    p.SQRT: lambda x: x.intrinsic("sqrt"),
    p.FLOOR: lambda x: x.intrinsic("floor"),
    p.CEIL: lambda x: x.intrinsic("ceil"),
    p.RINT: lambda x: x.intrinsic("rint"),
    p.EXP: maths.exp,
    p.EXPM1: maths.expm1,
    p.LOG: maths.log,
    p.LOG1P: maths.log1p,
    p.TANH: maths.tanh,
    p.LOGISTIC: maths.logistic,
    p.ERF: maths.erf,
    p.SIN: maths.sin,
    p.COS: maths.cos,
    p.POWER: maths.power,
    p.EQUAL: Value.equals,
    p.NOT_EQUAL: Value.differs,
    p.LESS: operator.lt,
    p.LESS_EQUAL: operator.le,
    p.AND: operator.and_,
    p.OR: operator.or_,
    p.XOR: operator.xor,
    p.NOT: lambda x: x ^ -1,
    p.SHIFT_LEFT: partial(_shift, operator.lshift),
    p.SHIFT_RIGHT: partial(_shift, operator.rshift),
    p.SELECT: Value.select,
    p.STOP_GRADIENT: lambda x: x,
}
