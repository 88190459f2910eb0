"""Writes docs/ops.md from the registry, ONNX's schemas and the list of node tests that miss."""

from __future__ import annotations

import tomllib
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from textwrap import fill

import onnx
from onnx.backend.test.case.node import collect_testcases

from popart.plugin import AnyOp, registry

PAGE = Path(__file__).with_name("ops.md")
MISSES = PAGE.parents[1] / "plugins/tools/tests/node_misses.toml"
OLDEST_OPSET = 6

INTRODUCTION = """# Ops

`python docs/generate_ops.py` writes this page, and a test keeps it current.

Each op runs at every version that ONNX {onnx} gives it, from opset {oldest} to {newest}.
A model with an op that is not listed here is refused, with the op's name.

| Gradient | Meaning |
|---|---|
| yes | The derivative, for each floating-point input that is not a compile-time argument. |
| straight through | That of the op without its rounding, and zero where it saturates. |
| zero | No result varies smoothly with an input. Training goes on along other paths. |
| none | Weights that reach the loss only through it are not trained, and a warning names them. |

"From its function" marks an op that runs as the function that ONNX defines it by.

## Limits

- Floats of 8 bits or fewer, and integers of 4 or 2 bits, can be fed, stored, moved, cast, quantised
  and dequantised. Conversions to and from them, `BitCast` of floats, `LabelEncoder`, the sort
  in a `TopK` or `Sort` of more than 32 elements, that in `ReduceMedian`, and `CtcBeamSearchDecoder`
  run in NumPy, between native calls.
- Complex tensors are refused.
- `DequantizePacked` refuses the formats that need a codebook: `gguf:iq1_*`, `iq2_*` and `iq3_*`.
- `RoiAlign` refuses a bin that spans more than 1,024 pixels and more than four times the image.
- `TopK` ranks NaN as infinity, and takes equal elements in the order of their indices.
- Quantisation scales are not trained by default. A gradient follows a quantised tensor through
  quantised products and ops that only move elements, until `DequantizeLinear` or `Cast`.
"""

# What has no derivative in spite of its types, which settle the rest.
ZERO = """Bernoulli Binarizer BitCast Ceil ConstantOfShape Detach EyeLike Floor Hardmax LabelEncoder
    MelWeightMatrix RandomNormalLike RandomUniformLike Range Round Sign TreeEnsemble
    Abort BitwiseAnd BitwiseNot BitwiseOr BitwiseXnor BitwiseXor Bucketize Init NearbyInt"""
STRAIGHT_THROUGH = """ConvInteger DynamicQuantizeLinear MatMulInteger QLinearConv QLinearMatMul
    QuantizeLinear"""


def _schemas() -> dict[str, dict[str, list[onnx.defs.OpSchema]]]:
    found: dict[str, dict[str, list[onnx.defs.OpSchema]]] = defaultdict(lambda: defaultdict(list))
    for each in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda x: x.since_version):
        found[each.domain or "ai.onnx"][each.name].append(each)
    return found


def _gradient(op_type: str, ops: list[AnyOp], schemas: list[onnx.defs.OpSchema]) -> str:
    if not all(op.differentiable for op in ops):
        return "none"
    if op_type in STRAIGHT_THROUGH.split():
        return "straight through"
    if op_type == "If":
        return "yes"  # Its branches read tensors that are not among its inputs.
    ends = [each for schema in schemas[-1:] for each in (schema.inputs, schema.outputs)]
    has_floats = all(any("float" in type for x in each for type in x.types) for each in ends)
    return "yes" if has_floats and op_type not in ZERO.split() else "zero"


def _rows(domain: str, schemas: dict[str, list[onnx.defs.OpSchema]]) -> Iterator[str]:
    defined = defaultdict(list)
    for (op_type, _), op in registry.ops(domain).items():
        defined[op_type].append(op)
    for op_type in sorted({*defined, *schemas}):
        ops, history = defined[op_type], schemas.get(op_type, [])
        versions = [each.since_version for each in history] or [op.since for op in ops]
        if domain == "ai.onnx":
            oldest = max((each for each in versions if each <= OLDEST_OPSET), default=0)
            versions = [each for each in versions if each >= oldest]
        if ops:
            versions, note = [each for each in versions if each >= ops[0].since], ""
        elif history[-1].has_function or history[-1].has_context_dependent_function:  # type: ignore[attr-defined]
            note = " (from its function)"
        elif op_type == "Constant":
            note = ""
        else:
            continue
        listed = ", ".join(map(str, versions))
        yield f"| {op_type}{note} | {listed} | {_gradient(op_type, ops, history)} |"


def _node_tests() -> Iterator[str]:
    with warnings.catch_warnings(action="ignore"):
        total = len(collect_testcases())
    groups = tomllib.loads(MISSES.read_text())["miss"]
    passed = total - sum(len(group["cases"]) for group in groups)
    yield "\n## ONNX's node tests\n"
    yield fill(
        f"{passed:,} of the {total:,} node tests of ONNX {onnx.__version__} ({passed / total:.1%}) "
        "pass on the `cpu` device through `popart.backend`, which is ONNX's backend interface. "
        "`pytest plugins/tools/tests/test_backend.py` runs them. "
        "The others run, but differ from the stored result:",
        100,
    )
    yield "\n| Cause | Tests |\n|---|---|"
    for group in groups:
        names = ", ".join(f"`{name.removeprefix('test_')}`" for name in group["cases"])
        yield f"| {group['cause']} | {names} |"


def page() -> str:
    newest, schemas = onnx.defs.onnx_opset_version(), _schemas()
    lines = [INTRODUCTION.format(onnx=onnx.__version__, oldest=OLDEST_OPSET, newest=newest).strip()]
    domains = {*registry.advertised("ops"), *schemas}
    for domain in sorted(domains, key=lambda name: (not name.startswith("ai.onnx"), name)):
        lines += [f"\n## {domain}\n", "| Op | Versions | Gradient |", "|---|---|---|"]
        lines += _rows(domain, schemas[domain])
    return "\n".join([*lines, *_node_tests(), ""])


if __name__ == "__main__":
    PAGE.write_text(page())
