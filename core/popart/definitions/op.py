"""An op is one Python function. Its types, folding, gradient and code follow from tracing it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar, cast

import numpy as np

from popart.array import Array, Random, flatten, pull_back, replay, sum_to, trace_function
from popart.array.functions import zeros_like
from popart.array.gradients import Gradients, with_gradient
from popart.definitions.signature import Output, Signature
from popart.errors import PopartError
from popart.primitives import Program, Var
from popart.tensor_type import NDArray, TensorType, is_half

ONNX_DOMAIN = "ai.onnx"

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
AnyOp: TypeAlias = "Op[..., Any]"


@dataclass(eq=False)
class Op(Generic[P, R]):
    """One version of an op type. Calling it from another op keeps its gradient in force."""

    function: Callable[P, R]
    op_type: str
    domain: str = ONNX_DOMAIN
    since: int = 1
    differentiable: bool = True
    settings: tuple[str, ...] = ()
    updates: Mapping[int, str] = field(default_factory=dict)
    builder_name: str | None = None
    gradient_function: Callable[..., Any] | None = None
    inference_function: Callable[..., None] | None = None

    @classmethod
    def from_program(cls, op_type: str, program: Program) -> AnyOp:
        """An unregistered op for a node that a pass makes, such as a gradient or an update."""

        def function(*inputs: Array) -> list[Array]:
            return list(map(Array, replay(program, [x.var for x in inputs])))

        return Op(function, op_type, domain="")

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.function)

    def gradient(self, function: F) -> F:
        """Decorates a hand-written gradient.

        Its positional parameters are the gradients of the op's results, in order, mixed freely
        with inputs (by their names in the op) and results (annotated `Output`, in order). Only
        what it reads is kept from the forward pass. It returns a gradient, or None, for each
        input in order; broadcasting is undone for it.
        """
        self.gradient_function = function
        return function

    def for_inference(self, function: F) -> F:
        """Decorates `function(node, constant)`, which takes a `NodeProto` out of training mode.

        `constant(array)` adds a constant to the model and returns its name.
        """
        self.inference_function = function
        return function

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R:
        if self.gradient_function is None and self.differentiable:
            return self.function(*arguments, **keywords)
        bound = inspect.signature(self.function).bind(*arguments, **keywords)
        bound.apply_defaults()
        slots: list[Any] = list(bound.args)
        returned_one = False

        def refill(present: Sequence[Array]) -> list[Array | None]:
            remaining = iter(present)
            return [None if slot is None else next(remaining) for slot in slots]

        def forward(*present: Array) -> list[Array]:
            nonlocal returned_one
            function: Callable[..., Any] = self.function
            results = function(*refill(present), **bound.kwargs)
            returned_one = isinstance(results, Array)
            return _as_list(results)

        def backward(gradients: Gradients, present: list[Array], results: list[Array]) -> Gradients:
            shares = self._apply_gradient(gradients, refill(present), results, bound.kwargs)
            return [share for share, slot in zip(shares, slots, strict=True) if slot is not None]

        results = with_gradient(forward, backward, [x for x in slots if x is not None])
        return cast(R, results[0] if returned_one else tuple(results))

    def _apply_gradient(
        self,
        gradients: Gradients,
        inputs: list[Array | None],
        results: list[Array],
        keywords: Mapping[str, Any],
    ) -> Gradients:
        if self.gradient_function is None:
            return [None] * len(inputs)
        signature = Signature(self.gradient_function)
        named = dict(zip(self.signature.array_names, inputs, strict=False))
        unread, pending = iter(results), list(zip(gradients, results, strict=True))
        arguments: list[Array | None] = []
        for parameter in signature.arrays:
            if parameter.name in named:
                arguments.append(named[parameter.name])
            elif Output in parameter.kinds:
                arguments.append(next(unread, None))
            else:
                dy, y = pending.pop(0) if pending else (None, None)
                absent = dy is None and y is not None and not parameter.optional
                arguments.append(zeros_like(y) if absent and y is not None else dy)
        if signature.variadic:
            arguments += inputs[len(named) :]
        if any(dy is not None for dy, _ in pending):
            raise PopartError(f"the loss reads a result of {self.op_type} that has no gradient")
        wanted = [*signature.statics, *filter(None, [signature.random])]
        shares = _as_list(self.gradient_function(*arguments, **{k: keywords[k] for k in wanted}))
        shares += [None] * (len(inputs) - len(shares))
        return [
            None if dx is None or x is None else sum_to(dx, x.shape).astype(x.dtype)
            for dx, x in zip(shares, inputs, strict=False)
        ]


def op(
    op_type: str,
    *,
    domain: str = ONNX_DOMAIN,
    since: int = 1,
    differentiable: bool = True,
    settings: Sequence[str] = (),
    updates: Mapping[int, str] | None = None,
    builder_name: str | None = None,
) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Define an op.

    Positional parameters are the traced inputs. Keyword-only ones are known at compile time,
    and are matched by snake_case name with the node's attributes and inputs; `num_outputs`
    gets the number of outputs that the node has.

    Args:
        since: The first opset that this definition serves. It lasts until the next one.
        differentiable: False declares that the op has no gradient, which blocks training.
        settings: Inputs that are statistics or settings, and so are not trained by default.
        updates: For results that are the next value of an input, their index and its name.
        builder_name: The method that builds it, for a domain that has a view in `Builder`.
    """
    return lambda function: Op(
        function,
        op_type,
        domain,
        since,
        differentiable,
        tuple(settings),
        updates or {},
        builder_name,
    )


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


class Call:
    """An op with everything that tracing it depends on. Equal calls are traced once.

    Each of `inputs` is a type, a small constant, or None for an input that is left out. An op
    that draws random numbers has the random state as one more input, at the end.
    """

    def __init__(
        self,
        op: AnyOp,
        inputs: Sequence[TensorType | NDArray | None],
        attributes: Mapping[str, Any],
        outputs: int | None,
        stream: int,
    ) -> None:
        self.op, self.inputs, self.attributes, self.outputs = op, inputs, attributes, outputs
        self.stream = stream if op.signature.random else 0
        frozen = tuple(map(_freeze, (*inputs, *attributes.values())))
        self._key = op, frozen, outputs, self.stream

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def types(self) -> list[TensorType]:
        present = [x for x in self.inputs if x is not None]
        return [x if isinstance(x, TensorType) else TensorType.of(x) for x in present]

    def trace(self, varying: Sequence[bool] = ()) -> Program:
        """The op as a program of the inputs that are present. `varying` ones are not folded."""

        def function(*traced: Array) -> list[Array]:
            present = enumerate(traced)
            arguments: list[Array | None] = []
            for given in self.inputs:
                index, array = (0, None) if given is None else next(present)
                folded = isinstance(given, np.ndarray) and not (varying and varying[index])
                arguments.append(Array(Var.constant(np.asarray(given))) if folded else array)
            keywords = dict(self.attributes)
            if self.op.signature.random:
                arguments.pop()
                keywords[self.op.signature.random] = Random(traced[-1], self.stream)
            results = _as_list(self.op(*arguments, **keywords))
            if not all(isinstance(result, Array) for result in results):
                raise PopartError(f"an op must return traced arrays, got {results}")
            if len(results) < (self.outputs or 0):
                raise PopartError(f"has {len(results)} output(s), but {self.outputs} are asked for")
            return results[: self.outputs]

        return trace_function(function, self.types)


def _freeze(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    # The type is part of the key because 1, 1.0 and True are equal.
    return (type(value), value) if isinstance(value, Hashable) else repr(value)


def forward_program(call: Call) -> Program:
    # Ops that passes make are used once, and may hold large constants: they are not cached.
    return _cached_forward(call) if call.op.domain else flatten(call.trace())


@lru_cache(maxsize=1024)
def _cached_forward(call: Call) -> Program:
    return flatten(call.trace())


@lru_cache(maxsize=1024)
def gradient_program(
    call: Call, given: tuple[bool, ...], wanted: tuple[bool, ...]
) -> tuple[Program, tuple[bool, ...]]:
    """The program from (gradients of the `given` outputs, inputs, outputs) to input gradients.

    Also says which inputs it returns a gradient for: the `wanted` ones, less those that are zero.
    """
    forward = call.trace(wanted)
    results = [var.type for var in forward.outputs]
    incoming = [each for each, is_given in zip(results, given, strict=True) if is_given]
    found: list[bool] = []

    def backward(*traced: Array) -> list[Array]:
        remaining = iter(traced)
        gradients = [next(remaining) if is_given else None for is_given in given]
        inputs = [next(remaining) for _ in forward.inputs]
        # A half-precision result has been rounded, so it no longer equals what it was made from.
        outputs = [None if is_half(y.dtype) else y for y in remaining]
        shares = pull_back(forward, inputs, gradients, wanted, outputs)
        found.extend(share is not None for share in shares)
        return [share for share in shares if share is not None]

    program = trace_function(backward, [*incoming, *call.types, *results])
    return flatten(program, keep_checks=False), tuple(found)
