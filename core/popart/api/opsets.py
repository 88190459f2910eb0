"""A builder's views of a domain, whose methods are made from schemas and from op definitions."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any, get_args, get_origin

import onnx
from onnx import AttributeProto, helper

from popart.api.draft import Draft, make_attribute
from popart.api.tensors import DataType, as_dtype
from popart.definitions.op import ONNX_DOMAIN, AnyOp
from popart.definitions.signature import Parameter
from popart.errors import PopartError, UnknownAttribute, blame, not_found, quoted
from popart.names import camel_case
from popart.onnx_io.protos import snake_case
from popart.registry import registry

GRAPHCORE_DOMAIN = "ai.graphcore"
COMM_GROUP = "__collectiveCommGroup"


def _bind(
    parameters: Sequence[str],
    required: Collection[str],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    keyword_only: Collection[str] = (),
) -> dict[str, Any]:
    """Python's own binding will not do: one name is `lambda`, and keywords have two spellings."""
    if len(arguments) > len(parameters):
        raise PopartError(f"takes {quoted(parameters)}, got {len(arguments)} arguments")
    bound = dict(zip(parameters, arguments, strict=False))
    spellings = {snake_case(name): name for name in (*parameters, *keyword_only)}
    for keyword, value in keywords.items():
        alias = "debug_context" if keyword in ("name", "debugPrefix") else ""
        name = spellings.get(snake_case(keyword)) or spellings.get(alias)
        if name is None:
            raise not_found("argument", keyword, spellings.values())
        if name in bound:
            raise PopartError(f"got {name!r} twice")
        bound[name] = value
    if missing := [name for name in required if bound.get(name) is None]:
        raise PopartError(f"needs {quoted(missing)}, which was left out")
    return {name: value for name, value in bound.items() if value is not None}


class Opset(ABC):
    """Each method adds a node, and returns its output's name, or a list if it can have several."""

    def __init__(self, draft: Draft, version: int) -> None:
        self._draft, self.version = draft, version

    @abstractmethod
    def _definitions(self) -> Mapping[str, Any]:
        """What each method is made from."""

    @abstractmethod
    def _add(self, definition: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any: ...

    def __dir__(self) -> list[str]:
        return ["version", *self._definitions()]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        definitions = {} if name.startswith("_") else self._definitions()
        if name not in definitions:
            raise UnknownAttribute(*not_found("op of this opset", name, definitions).args)
        return lambda *arguments, **keywords: self._add(definitions[name], arguments, keywords)


@cache
def _schemas(version: int) -> dict[str, onnx.defs.OpSchema]:
    found = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda x: x.since_version):
        if not schema.domain and schema.since_version <= version:
            name = schema.name.lower()
            found[f"logical_{name}" if name in ("if", "and", "or", "not", "xor") else name] = schema
    return found


def _schema_parameters(schema: onnx.defs.OpSchema) -> tuple[list[str], list[str]]:
    """In PopART's order: those that are required, and then the others."""
    if schema.name == "Constant":
        return ["value"], ["is_value_sparse"] * (schema.since_version >= 11)
    attributes = {name: each.required for name, each in sorted(schema.attributes.items())}
    required = ["args"] * (schema.max_input > 0)
    required += ["num_outputs"] * (schema.min_output != schema.max_output)
    required += [name for name, is_required in attributes.items() if is_required]
    return required, [name for name in attributes if name not in (*required, "auto_pad")]


# What is left of these reductions when they combine nothing. Of the others, nothing is left.
_UNREDUCED = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log", "ReduceSumSquare": "Mul"}


class AiOnnx(Opset):
    def _definitions(self) -> Mapping[str, onnx.defs.OpSchema]:
        return _schemas(self.version)

    def _add(
        self, definition: onnx.defs.OpSchema, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> str | list[str]:
        op_type, known = definition.name, definition.attributes
        with blame(op_type):
            required, optional = _schema_parameters(definition)
            parameters = [*required, *optional, "debugContext"]
            given = _bind(parameters, required, arguments, keywords, known.keys() & {"auto_pad"})
            inputs, name = given.pop("args", []), given.pop("debugContext", "")
            outputs = given.pop("num_outputs", definition.min_output)
            _check_counts(definition, inputs, outputs)
            if isinstance(sparse := given.pop("is_value_sparse", False), str):
                name = sparse  # Until opset 11, the name came in this place.
            elif sparse:
                raise PopartError("sparse constants are not supported")
            if "num_outputs" in known and not any(inputs[1:]):
                given["num_outputs"] = outputs
            attributes = [_typed(key, value, known[key].type) for key, value in given.items()]
        empty = {each.name for each in attributes if helper.get_attribute_value(each) == []}
        if op_type.startswith("Reduce") and "axes" in empty:
            # PopART then reduces nothing, but other tools read empty axes as all of them.
            op_type, attributes = _UNREDUCED.get(op_type, "Identity"), []
            inputs = [*inputs, *inputs] if op_type == "Mul" else inputs
        # An empty list is how PopART's positional calls leave an attribute out.
        attributes = [
            each for each in attributes if each.name not in empty or each.name in required
        ]
        made = self._draft.add_node(
            ONNX_DOMAIN,
            op_type,
            inputs,
            attributes,
            outputs=outputs,
            name=name,
            stem=definition.name,
        )
        return made if definition.max_output > 1 else made[0]


def _check_counts(schema: onnx.defs.OpSchema, inputs: Sequence[str], outputs: int) -> None:
    if isinstance(inputs, str):
        raise PopartError(f"needs a list of inputs, got {inputs!r}")
    for kind, count, low, high in (
        ("input", len(inputs), schema.min_input, schema.max_input),
        ("output", outputs, schema.min_output, schema.max_output),
    ):
        if not low <= count <= high:
            needed = low if low == high else f"at least {low}" if count < low else f"at most {high}"
            raise PopartError(f"needs {needed} {kind}(s), got {count}")


def _typed(name: str, value: Any, schema_type: Any) -> AttributeProto:
    kind = int(schema_type)
    if kind == AttributeProto.INT and isinstance(value, str | DataType):
        value = helper.np_dtype_to_tensor_dtype(as_dtype(value))
    return make_attribute(name, value, kind)


class AiGraphcore(Opset):
    def _definitions(self) -> Mapping[str, AnyOp]:
        ops = registry.ops(GRAPHCORE_DOMAIN).values()
        return {op.builder_name: op for op in ops if op.builder_name and op.since <= self.version}

    def _add(
        self, definition: AnyOp, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> str | list[str]:
        signature = definition.signature
        statics = {camel_case(name): each for name, each in signature.statics.items()}
        leading = ["args"] if signature.arrays or signature.variadic else []
        required = [name for name, each in statics.items() if each.required]
        returned = inspect.get_annotations(definition.function, eval_str=True).get("return")
        fixed = len(get_args(returned)) if get_origin(returned) is tuple else 1
        parameters = list(dict.fromkeys([*leading, *statics, "debugContext"]))
        if 0 < len(arguments) <= len(parameters) and isinstance(arguments[-1], str):
            # A name may follow the last argument that is given.
            meant = statics.get(parameters[len(arguments) - 1])
            if meant and str not in meant.kinds:
                arguments, keywords = arguments[:-1], keywords | {"debugContext": arguments[-1]}
        with blame(definition.op_type):
            given = _bind(parameters, required, arguments, keywords)
            inputs, name = given.pop("args", []), given.pop("debugContext", "")
            outputs = given.pop("numOutputs", fixed)
            if inputs and all(isinstance(each, list | tuple) for each in inputs):
                outputs, width = len(inputs), max(map(len, inputs))  # A group for each output.
                inputs = [x for each in inputs for x in (*each, *[""] * (width - len(each)))]
            attributes = [_static(key, x, statics[key]) for key, x in given.items()]
            if "commGroup" in statics and "commGroup" not in given:
                scoped = self._draft.scoped_attributes.get(COMM_GROUP)
                attributes += [make_attribute("commGroup", scoped)] if scoped else []
        self._draft.use_opset(GRAPHCORE_DOMAIN, self.version)
        made = self._draft.add_node(
            GRAPHCORE_DOMAIN, definition.op_type, inputs, attributes, outputs=outputs, name=name
        )
        return made if fixed != 1 or "numOutputs" in statics else made[0]


def _static(name: str, value: Any, parameter: Parameter) -> AttributeProto:
    if isinstance(value, list) and all(isinstance(each, list | tuple) for each in value):
        value = [x for each in value for x in each]
    return make_attribute(name, value, AttributeProto.FLOAT if float in parameter.kinds else None)
