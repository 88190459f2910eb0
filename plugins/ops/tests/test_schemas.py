"""Each op takes all that ONNX's schemas give it, in every opset, with the same defaults."""

import re

import onnx
import pytest

from popart.plugin import registry

OP_TYPES = sorted({op_type for op_type, _ in registry.ops("ai.onnx")})


def snake_case(name):
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()


@pytest.mark.parametrize("op_type", OP_TYPES)
def test_every_input_and_attribute_has_a_parameter(op_type):
    opsets = range(6, onnx.defs.onnx_opset_version() + 1)
    for opset in (each for each in opsets if onnx.defs.has(op_type, each)):
        schema = onnx.defs.get_schema(op_type, opset)
        signature = registry.op("ai.onnx", op_type, opset).signature
        if signature.scope:
            continue
        traced = [each for each in schema.inputs if each.name.lower() not in signature.statics]
        assert len(traced) <= len(signature.arrays)
        for name, attribute in schema.attributes.items():
            if snake_case(name) in signature.array_names:
                continue
            parameter = signature.statics[snake_case(name)]
            if attribute.default_value.name:
                default = onnx.helper.get_attribute_value(attribute.default_value)
                expected = (
                    default.decode() if isinstance(default, bytes) else pytest.approx(default)
                )
                if isinstance(default, list):
                    expected = tuple(x.decode() if isinstance(x, bytes) else x for x in default)
                found = parameter.default
                assert (int(found) if isinstance(found, bool) else found) == expected, (name, opset)
