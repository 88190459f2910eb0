"""PopART's enumerations."""

from enum import Enum

AccumulateOuterFragmentSchedule = Enum(
    "AccumulateOuterFragmentSchedule",
    "Scheduler Serial OverlapCycleOptimized OverlapMemoryOptimized",
    start=0,
)
AnchorReturnTypeId = Enum("AnchorReturnTypeId", "Final EveryN All Sum", start=0)
AutodiffStitchStrategy = Enum(
    "AutodiffStitchStrategy",
    "RecomputeMinimal RecomputeAllNonInputs AddFwdOutputs SafeAddFwdOutputs",
    start=0,
)
BatchSerializationBatchSchedule = Enum(
    "BatchSerializationBatchSchedule", "Scheduler Isomorphic OverlapOnIo OverlapOnCompute", start=0
)
BatchSerializationMethod = Enum(
    "BatchSerializationMethod", "UnrollDynamic UnrollStatic Loop", start=0
)
BatchSerializationTransformContext = Enum(
    "BatchSerializationTransformContext", {"Fwd": 0, "Bwd": 1, "Forward": 0, "Backward": 1}
)
DeviceConnectionType = Enum("DeviceConnectionType", "Always OnDemand Never", start=0)
DeviceSelectionCriterion = Enum("DeviceSelectionCriterion", "First Random", start=0)
DeviceType = Enum("DeviceType", "IpuModel Cpu Ipu OfflineIpu Sim", start=0)
ExchangeStrategy = Enum(
    "ExchangeStrategy", "JustInTime OverlapInnerLoop OverlapLoops OverlapStep", start=0
)
ExecutionPhaseIOSchedule = Enum("ExecutionPhaseIOSchedule", "Preload OnDemand", start=0)
ExecutionPhaseSchedule = Enum(
    "ExecutionPhaseSchedule", "Interleaving Batch BatchClusteredIO", start=0
)
GradientTensorTrackingMethod = Enum(
    "GradientTensorTrackingMethod",
    "AllNonViewChangingGradientTensors ConvAndMatmulGradients GradientsOfUserSpecifiedTensors",
    start=0,
)
Instrumentation = Enum("Instrumentation", "Outer Inner", start=0)
IrSerializationFormat = Enum("IrSerializationFormat", "JSON", start=0)
MeanReductionStrategy = Enum("MeanReductionStrategy", "Running Post", start=0)
MergeVarUpdateType = Enum("MergeVarUpdateType", "Off All AutoLoose AutoTight", start=0)
PatternsLevel = Enum("PatternsLevel", "NoPatterns Minimal Default All", start=0)
RecomputationType = Enum(
    "RecomputationType", "NoRecompute Standard NormOnly Pipeline RecomputeAll", start=0
)
RecomputeType = Enum("RecomputeType", "Undefined Checkpoint Recompute Recomputed", start=0)
ReplicatedTensorSharding = Enum("ReplicatedTensorSharding", "Off On", start=0)
ReplicatedStreamMode = Enum("ReplicatedStreamMode", "Replicate Broadcast", start=0)
SubgraphCopyingStrategy = Enum("SubgraphCopyingStrategy", "OnEnterAndExit JustInTime", start=0)
SyncPattern = Enum("SyncPattern", "Full SinglePipeline ReplicaAndLadder", start=0)
SyntheticDataMode = Enum("SyntheticDataMode", "Off Zeros RandomNormal RandomUniform", start=0)
TensorStorage = Enum("TensorStorage", "OnChip OffChip", start=0)
TileSet = Enum("TileSet", "Compute IO", start=0)
VariableRetrievalMode = Enum(
    "VariableRetrievalMode", "OnePerGroup AllReduceReplicas AllReplicas", start=0
)
VirtualGraphMode = Enum("VirtualGraphMode", "Off Manual Auto ExecutionPhases", start=0)

# A member's value is what a node's attribute holds.
ReductionType = Enum("ReductionType", {"Sum": "Sum", "Mean": "Mean", "NoReduction": "None"})
