"""`SessionOptions`. The class that declares a field says what becomes of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from numbers import Integral

from popart.api.enums import (
    Instrumentation,
    MeanReductionStrategy,
    MergeVarUpdateType,
    RecomputationType,
    ReductionType,
    SubgraphCopyingStrategy,
    SyntheticDataMode,
    VirtualGraphMode,
)
from popart.api.logs import getLogger
from popart.api.settings import (
    AccumulateOuterFragmentSettings,
    AutodiffSettings,
    AutomaticLossScalingSettings,
    BatchSerializationSettings,
    DeveloperSettings,
    ExecutionPhaseSettings,
    ExperimentalSettings,
    ReplicatedCollectivesSettings,
    Settings,
    TensorLocation,
    TensorLocationSettings,
)
from popart.errors import PopartError
from popart.registry import registry


@dataclass(kw_only=True)
class EffectiveOptions(Settings):
    """The session itself acts on these."""

    compilationProgressLogger: Callable[[int, int], None] | None = None
    compilationProgressTotal: int = 100
    compileEngine: bool = True
    constantWeights: bool = True
    disableOptimizerStateTensorStreams: bool = False
    syntheticDataMode: SyntheticDataMode = SyntheticDataMode.Off


@dataclass(kw_only=True)
class TransformOptions(Settings):
    """These change a result or ask for an output. Setting one needs a transform that serves it."""

    accumulationFactor: int = 1
    automaticLossScalingSettings: AutomaticLossScalingSettings = field(
        default_factory=AutomaticLossScalingSettings
    )
    createImplicitPipeliningFwdOnlyProgram: bool = False
    customCodelets: list[str] = field(default_factory=list)
    dotChecks: set[str] = field(default_factory=set)
    enableDistributedReplicatedGraphs: bool = False
    enableFloatingPointChecks: bool = False
    enablePipelining: bool = False
    enableStochasticRounding: bool = False
    experimentalSettings: ExperimentalSettings = field(default_factory=ExperimentalSettings)
    exportPoplarComputationGraph: bool = False
    exportPoplarVertexGraph: bool = False
    globalReplicaOffset: int = 0
    globalReplicationFactor: int = 1
    groupNormStridedChannelGrouping: bool = False
    replicatedGraphCount: int = 1
    serializedPoprithmsAnnealGraphsDir: str = ""
    serializedPoprithmsShiftGraphsDir: str = ""
    updatableNamedBuffers: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class HintOptions(Settings):
    """None of these can change a result here. Transforms may read them."""

    # They only qualify one of the `TransformOptions`.
    accumulateOuterFragmentSettings: AccumulateOuterFragmentSettings = field(
        default_factory=AccumulateOuterFragmentSettings
    )
    accumulationAndReplicationReductionType: ReductionType = ReductionType.Sum
    customCodeletCompileFlags: str = ""
    disableGradAccumulationTensorStreams: bool = False
    dotOpNames: bool = False
    enableGradientAccumulation: bool = False
    enableReplicatedGraphs: bool = False
    finalDotOp: int = 10000
    firstDotOp: int = 0
    instrumentWithHardwareCycleCounter: bool = False
    hardwareInstrumentations: set[Instrumentation] = field(
        default_factory=lambda: {Instrumentation.Outer}
    )
    logDir: str = ""
    meanAccumulationAndReplicationReductionStrategy: MeanReductionStrategy = (
        MeanReductionStrategy.Post
    )
    replicatedCollectivesSettings: ReplicatedCollectivesSettings = field(
        default_factory=ReplicatedCollectivesSettings
    )
    separateCallOpPdfs: bool = True
    stashAllTensorsInferencePipeline: bool = False

    # Placement and memory.
    accumulatorTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    activationTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    aliasZeroCopy: bool = False
    autoRecomputation: RecomputationType = RecomputationType.NoRecompute
    batchSerializationSettings: BatchSerializationSettings = field(
        default_factory=BatchSerializationSettings
    )
    executionPhaseSettings: ExecutionPhaseSettings = field(default_factory=ExecutionPhaseSettings)
    explicitRecomputation: bool = False
    numIOTiles: int = 0
    optimizerStateTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    tensorLocationSettingsOverride: dict[str, TensorLocation] = field(default_factory=dict)
    virtualGraphMode: VirtualGraphMode = VirtualGraphMode.Off
    virtualGraphSplitRatios: list[float] = field(default_factory=list)
    weightTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )

    # Scheduling and the form of the code.
    autodiffSettings: AutodiffSettings = field(default_factory=AutodiffSettings)
    decomposeGradSum: bool = False
    delayVarUpdates: bool = True
    enableConstantFoldingOfMultipleConsumers: bool = True
    enableExplicitMainLoops: bool = False
    enableFullyConnectedPass: bool = True
    enableMergeExchange: bool = True
    enableOutlining: bool = True
    enableOutliningCopyCostPruning: bool = True
    enableSerializedMatmuls: bool = True
    kahnTieBreaker: str = "greedy"
    looseThresholdAtPeak: int = 8000
    mergeVarUpdate: MergeVarUpdateType = MergeVarUpdateType.Off
    mergeVarUpdateMemThreshold: int = 1000000
    outlineSequenceBreakCost: float = 10000.0
    outlineThreshold: float = 1.0
    scheduleNonWeightUpdateGradientConsumersEarly: bool = False
    subgraphCopyingStrategy: SubgraphCopyingStrategy = SubgraphCopyingStrategy.OnEnterAndExit
    swapLimitScheduler: int = 10**9
    timeLimitScheduler: float = 1e9
    transitiveClosureOptimizationThreshold: int = 100000
    useLoopCandidateCreator: bool = False

    # Transfers between host and device.
    bufferingDepthMap: dict[str, int] = field(default_factory=dict)
    defaultBufferingDepth: int = 1
    defaultPrefetchBufferingDepth: int = 111122  # PopART's mark for "not set".
    enableEfficientOverlapIOTopoCons: bool = False
    enablePrefetchDatastreams: bool = True
    groupHostSync: bool = False
    prefetchBufferingDepthMap: dict[str, int] = field(default_factory=dict)
    rearrangeAnchorsOnHost: bool = True
    rearrangeStreamsOnHost: bool = False
    useHostCopyOps: bool = False

    # Each session has a random state of its own in any case.
    _enableRngStateManagement: bool = False
    enableLoadAndOffloadRNGState: bool = False

    # Precision that PopART may trade for speed. Here the precise form is always used.
    enableNonStableSoftmax: bool = False
    enableStableNorm: bool = False
    enableSupportedDataTypeCasting: bool = True
    ensureFp32LossScaleTensor: bool = False
    partialsTypeMatMuls: str = ""

    # For Poplar, and for PopART's cache and its checks on itself.
    cachePath: str = "session_cache"
    convolutionOptions: dict[str, str] = field(default_factory=dict)
    developerSettings: DeveloperSettings = field(default_factory=DeveloperSettings)
    enableEngineCaching: bool = False
    enableInplaceAmbiguityChecking: bool = False
    enableVariablesCaching: bool = True
    engineOptions: dict[str, str] = field(default_factory=dict)
    gclOptions: dict[str, str] = field(default_factory=dict)
    lstmOptions: dict[str, str] = field(default_factory=dict)
    matmulOptions: dict[str, str] = field(default_factory=dict)
    opxAliasChecking: bool = False
    opxModifyChecking: bool = False
    reportOptions: dict[str, str] = field(default_factory=dict)
    strictOpVersions: bool = True
    throwIfLog2ScaleTensorNotInRange: bool = True


@dataclass(kw_only=True)
class SessionOptions(EffectiveOptions, TransformOptions, HintOptions):
    """Every option of PopART's, with its default."""

    def __setattr__(self, name: str, value: object) -> None:
        if name in _RENAMED and name in vars(self):
            getLogger().warn("%s has been deprecated; set %s", name, _RENAMED[name])
            setattr(self, _RENAMED[name], value)
        super().__setattr__(name, value)

    def enableExplicitIR(self, enable: bool) -> None:
        self.useHostCopyOps = self.enableExplicitMainLoops = self.explicitRecomputation = enable

    def check(self, *, training: bool) -> None:
        """Refuse options that contradict each other, or that nothing installed would act on."""
        _check(self, training)

    def getGlobalReplicationFactor(self) -> int:
        if self.enableDistributedReplicatedGraphs:
            return self.globalReplicationFactor
        return self.replicatedGraphCount if self.enableReplicatedGraphs else 1


_RENAMED = {
    "prefetchBufferingDepthMap": "bufferingDepthMap",
    "defaultPrefetchBufferingDepth": "defaultBufferingDepth",
}
_SWITCHES = {
    "accumulationFactor": "enableGradientAccumulation",
    "replicatedGraphCount": "enableReplicatedGraphs",
    "globalReplicationFactor": "enableDistributedReplicatedGraphs",
}


def _check(options: SessionOptions, training: bool) -> None:
    for count, switch in _SWITCHES.items():
        if not isinstance(value := getattr(options, count), Integral) or int(value) < 1:
            raise PopartError(f"{count} must be a whole number of at least 1, got {value!r}")
        if value != 1 and not getattr(options, switch):
            raise PopartError(f"{count} is {value}, which needs {switch} to be set too")
    if options.enableGradientAccumulation and not training:
        raise PopartError("enableGradientAccumulation needs a TrainingSession")
    served = {name for each in registry.transforms().values() for name in each.options}
    defaults = TransformOptions()
    refused = [
        f"{name}={value!r}"
        for name in (each.name for each in fields(defaults) if each.name not in served)
        if (value := getattr(options, name)) != (default := getattr(defaults, name))
        and (value or default)  # An empty list is as good as an empty set.
    ]
    if refused:
        raise PopartError(f"no installed transform supports these options: {', '.join(refused)}")
