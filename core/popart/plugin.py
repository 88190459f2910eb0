"""The public plugin API, together with `popart.array` and `popart.primitives`."""

from popart.collection import collection_paused
from popart.definitions.device import Device, Executable, OutOfMemoryException, StepProgram
from popart.definitions.op import AnyOp, Op, op
from popart.definitions.optimizer import (
    ACCUMULATOR_TYPE,
    CLIP_NORMS,
    ClipNorm,
    Hyper,
    Hyperparameter,
    Optimizer,
    Snapshot,
    UpdateRule,
    optimizer,
)
from popart.definitions.passes import Pattern, Transform, pattern, transform
from popart.definitions.signature import Output
from popart.errors import PopartError, PopartWarning, blame, not_found, quoted
from popart.feeds import as_array, convert, input_types
from popart.files import replacing
from popart.hooks import hookimpl
from popart.ir.graph import Graph, Item
from popart.ir.nodes import Node, Placement, Root, Value
from popart.names import (
    GRADIENT,
    LOSS_SCALE_FACTOR,
    MEAN_LOSS,
    RESERVED_PREFIXES,
    RESIDUAL,
    camel_case,
)
from popart.onnx_io.bodies import Body
from popart.onnx_io.model import DeclaredType, ModelSource, OnnxModel
from popart.onnx_io.protos import graphs_in, reads
from popart.onnx_io.scope import Scope
from popart.passes.autodiff import GradientFlow, trace_flow
from popart.passes.patterns import Rewriter
from popart.passes.pipeline import is_setting
from popart.passes.updates import Step
from popart.plan import Anchor, Plan
from popart.processes import ALONE, Ranks
from popart.registry import API_VERSION, defined_in, registry
from popart.session import Session
from popart.specialisation import Specialisation
from popart.strings import STRING
from popart.tensor_type import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    DType,
    NDArray,
    Shape,
    TensorType,
    extremes,
    is_float,
    is_half,
    is_integer,
)

__all__ = [
    "ACCUMULATOR_TYPE",
    "ALONE",
    "API_VERSION",
    "BFLOAT16",
    "BOOL",
    "CLIP_NORMS",
    "FLOAT16",
    "FLOAT32",
    "FLOAT64",
    "GRADIENT",
    "INT32",
    "INT64",
    "LOSS_SCALE_FACTOR",
    "MEAN_LOSS",
    "RESERVED_PREFIXES",
    "RESIDUAL",
    "STRING",
    "Anchor",
    "AnyOp",
    "Body",
    "ClipNorm",
    "DType",
    "DeclaredType",
    "Device",
    "Executable",
    "GradientFlow",
    "Graph",
    "Hyper",
    "Hyperparameter",
    "Item",
    "ModelSource",
    "NDArray",
    "Node",
    "OnnxModel",
    "Op",
    "Optimizer",
    "OutOfMemoryException",
    "Output",
    "Pattern",
    "Placement",
    "Plan",
    "PopartError",
    "PopartWarning",
    "Ranks",
    "Rewriter",
    "Root",
    "Scope",
    "Session",
    "Shape",
    "Snapshot",
    "Specialisation",
    "Step",
    "StepProgram",
    "TensorType",
    "Transform",
    "UpdateRule",
    "Value",
    "as_array",
    "blame",
    "camel_case",
    "collection_paused",
    "convert",
    "defined_in",
    "extremes",
    "graphs_in",
    "hookimpl",
    "input_types",
    "is_float",
    "is_half",
    "is_integer",
    "is_setting",
    "not_found",
    "op",
    "optimizer",
    "pattern",
    "quoted",
    "reads",
    "registry",
    "replacing",
    "trace_flow",
    "transform",
]
