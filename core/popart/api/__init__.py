"""PopART's Python API. These classes only translate to core's own."""

from popart.api.buffers import PyStepIO, PyWeightsIO
from popart.api.builder import Builder
from popart.api.callbacks import PyStepIOCallback
from popart.api.dataflow import AnchorReturnType, DataFlow
from popart.api.devices import DeviceInfo, DeviceManager
from popart.api.draft import DEFAULT_ONNX_OPSET
from popart.api.enums import (
    AccumulateOuterFragmentSchedule,
    AnchorReturnTypeId,
    AutodiffStitchStrategy,
    BatchSerializationBatchSchedule,
    BatchSerializationMethod,
    BatchSerializationTransformContext,
    DeviceConnectionType,
    DeviceSelectionCriterion,
    DeviceType,
    ExchangeStrategy,
    ExecutionPhaseIOSchedule,
    ExecutionPhaseSchedule,
    GradientTensorTrackingMethod,
    Instrumentation,
    IrSerializationFormat,
    MeanReductionStrategy,
    MergeVarUpdateType,
    PatternsLevel,
    RecomputationType,
    RecomputeType,
    ReductionType,
    ReplicatedStreamMode,
    ReplicatedTensorSharding,
    SubgraphCopyingStrategy,
    SyncPattern,
    SyntheticDataMode,
    TensorStorage,
    TileSet,
    VariableRetrievalMode,
    VirtualGraphMode,
)
from popart.api.logs import closePoplarDebugInfo, getLogger, initializePoplarDebugInfo
from popart.api.optimizers import ClipNormSettings, OptimizerValue
from popart.api.options import SessionOptions
from popart.api.patterns import Patterns
from popart.api.prefixes import PREFIX_FUNCTIONS
from popart.api.sessions import InferenceSession, TrainingSession
from popart.api.settings import (
    AccumulateOuterFragmentSettings,
    AutodiffSettings,
    AutomaticLossScalingSettings,
    BatchSerializationSettings,
    DeveloperSettings,
    ExecutionPhaseSettings,
    ExperimentalSettings,
    InputSettings,
    ReplicatedCollectivesSettings,
    TensorLocation,
    TensorLocationSettings,
    VariableSettings,
)
from popart.api.tensors import DataType, InputShapeInfo, TensorInfo
from popart.definitions.device import OutOfMemoryException
from popart.definitions.optimizer import Optimizer
from popart.errors import PopartError as popart_exception

# There is no Poplar, and one kind of error serves for all.
popart_internal_exception = popart_runtime_error = popart_exception
poplar_exception = poplar_runtime_error = poplibs_exception = popart_exception

defaultAiOnnxOpset = DEFAULT_ONNX_OPSET
defaultAiGraphcoreOpset = 1

__all__ = [
    "AccumulateOuterFragmentSchedule",
    "AccumulateOuterFragmentSettings",
    "AnchorReturnType",
    "AnchorReturnTypeId",
    "AutodiffSettings",
    "AutodiffStitchStrategy",
    "AutomaticLossScalingSettings",
    "BatchSerializationBatchSchedule",
    "BatchSerializationMethod",
    "BatchSerializationSettings",
    "BatchSerializationTransformContext",
    "Builder",
    "ClipNormSettings",
    "DataFlow",
    "DataType",
    "DeveloperSettings",
    "DeviceConnectionType",
    "DeviceInfo",
    "DeviceManager",
    "DeviceSelectionCriterion",
    "DeviceType",
    "ExchangeStrategy",
    "ExecutionPhaseIOSchedule",
    "ExecutionPhaseSchedule",
    "ExecutionPhaseSettings",
    "ExperimentalSettings",
    "GradientTensorTrackingMethod",
    "InferenceSession",
    "InputSettings",
    "InputShapeInfo",
    "Instrumentation",
    "IrSerializationFormat",
    "MeanReductionStrategy",
    "MergeVarUpdateType",
    "Optimizer",
    "OptimizerValue",
    "OutOfMemoryException",
    "Patterns",
    "PatternsLevel",
    "PyStepIO",
    "PyStepIOCallback",
    "PyWeightsIO",
    "RecomputationType",
    "RecomputeType",
    "ReductionType",
    "ReplicatedCollectivesSettings",
    "ReplicatedStreamMode",
    "ReplicatedTensorSharding",
    "SessionOptions",
    "SubgraphCopyingStrategy",
    "SyncPattern",
    "SyntheticDataMode",
    "TensorInfo",
    "TensorLocation",
    "TensorLocationSettings",
    "TensorStorage",
    "TileSet",
    "TrainingSession",
    "VariableRetrievalMode",
    "VariableSettings",
    "VirtualGraphMode",
    "closePoplarDebugInfo",
    "defaultAiGraphcoreOpset",
    "defaultAiOnnxOpset",
    "getLogger",
    "initializePoplarDebugInfo",
    "popart_exception",
    "popart_internal_exception",
    "popart_runtime_error",
    "poplar_exception",
    "poplar_runtime_error",
    "poplibs_exception",
]

globals().update(PREFIX_FUNCTIONS)
__all__ += list(PREFIX_FUNCTIONS)
