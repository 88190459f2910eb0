"""PopART's Python API. These classes only translate to core's own."""

from popart.api.optimizers import ClipNormSettings, OptimizerValue
from popart.api.tensors import DataType, InputShapeInfo, TensorInfo
from popart.errors import PopartError as popart_exception

__all__ = [
    "ClipNormSettings",
    "DataType",
    "InputShapeInfo",
    "OptimizerValue",
    "TensorInfo",
    "popart_exception",
]
