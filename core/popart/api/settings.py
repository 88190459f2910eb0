"""The groups of settings inside `SessionOptions`."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np

from popart.api import enums
from popart.errors import PopartError, not_found


@dataclass
class Settings:
    """Refuses a misspelt field, and a value of a kind that would be misread, when it is set."""

    def __setattr__(self, name: str, value: Any) -> None:
        owner = type(self).__name__
        if name not in self.__dataclass_fields__:
            raise not_found(f"field of {owner}", name, (each.name for each in fields(self)))
        default = self.__dataclass_fields__[name].default
        if isinstance(default, Enum) and not isinstance(value, type(default)):
            needed = f"a popart.{type(default).__name__}"
            raise PopartError(f"{owner}.{name} needs {needed}, got {value!r}")
        if isinstance(default, Real) and not isinstance(value, Real | np.bool_):
            needed = "True or False" if isinstance(default, bool) else "a number"
            raise PopartError(f"{owner}.{name} needs {needed}, got {value!r}")
        super().__setattr__(name, value)


@dataclass
class AccumulateOuterFragmentSettings(Settings):
    schedule: enums.AccumulateOuterFragmentSchedule = enums.AccumulateOuterFragmentSchedule.Serial
    excludedVirtualGraphs: list[int] = field(default_factory=list)


@dataclass
class AutodiffSettings(Settings):
    stitchStrategy: enums.AutodiffStitchStrategy = (
        enums.AutodiffStitchStrategy.RecomputeAllNonInputs
    )


@dataclass
class AutomaticLossScalingSettings(Settings):
    enabled: bool = False
    toTrackTensors: list[str] | None = None
    binEdgeLocation: float = 0.125
    thresholdUpperCountProportion: float = 1e-7
    updatePeriod: int = 1
    gradientTensorTrackingMethod: enums.GradientTensorTrackingMethod = (
        enums.GradientTensorTrackingMethod.AllNonViewChangingGradientTensors
    )


@dataclass
class BatchSerializationSettings(Settings):
    factor: int = 0
    concatOnVirtualGraphChange: bool = True
    concatOnExecutionPhaseChange: bool = True
    concatOnPipelineStageChange: bool = True
    transformContext: enums.BatchSerializationTransformContext = (
        enums.BatchSerializationTransformContext.Fwd
    )
    method: enums.BatchSerializationMethod = enums.BatchSerializationMethod.UnrollDynamic
    batchSchedule: enums.BatchSerializationBatchSchedule = (
        enums.BatchSerializationBatchSchedule.Isomorphic
    )


@dataclass
class DeveloperSettings(Settings):
    timePartitionLoggerThresholdPercentage: float = 1.0


@dataclass
class ExecutionPhaseSettings(Settings):
    phases: int = 0
    stages: int = 2
    weightIOSchedule: enums.ExecutionPhaseIOSchedule = enums.ExecutionPhaseIOSchedule.Preload
    activationIOSchedule: enums.ExecutionPhaseIOSchedule = enums.ExecutionPhaseIOSchedule.Preload
    optimizerStateIOSchedule: enums.ExecutionPhaseIOSchedule = (
        enums.ExecutionPhaseIOSchedule.OnDemand
    )
    accumulatorIOSchedule: enums.ExecutionPhaseIOSchedule = enums.ExecutionPhaseIOSchedule.Preload
    schedule: enums.ExecutionPhaseSchedule = enums.ExecutionPhaseSchedule.Interleaving


@dataclass
class ExperimentalSettings(Settings):
    customTransformApplierSettings: dict[str, list[str]] = field(default_factory=dict)
    createHostTransferableTensorWithOffset: bool = False


@dataclass
class ReplicatedCollectivesSettings(Settings):
    prepareScheduleForMergingCollectives: bool = False
    mergeAllReduceCollectives: bool = False
    mergeReduceScatterCollectives: bool = False
    mergeAllGatherCollectives: bool = False


@dataclass(init=False)
class Overloaded(Settings):
    """PopART has several constructors for these, so an argument's type says which field it is."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        unset = {each.name: each.default for each in fields(self)}
        vars(self).update(unset)
        for value in arguments:
            kind = type(value) if isinstance(value, Enum) else type(None)
            name = next((name for name, default in unset.items() if type(default) is kind), None)
            if name is None:
                raise PopartError(f"{type(self).__name__} has no further field for {value!r}")
            del unset[name]
            setattr(self, name, value)
        for name, value in keywords.items():
            setattr(self, name, value)


@dataclass(init=False)
class TensorLocation(Overloaded):
    storage: enums.TensorStorage = enums.TensorStorage.OnChip
    loadTileSet: enums.TileSet = enums.TileSet.Compute
    storageTileSet: enums.TileSet = enums.TileSet.Compute
    replicatedTensorSharding: enums.ReplicatedTensorSharding = enums.ReplicatedTensorSharding.Off
    shardingDomain: tuple[int, int] | None = None


@dataclass(init=False)
class InputSettings(Overloaded):
    """The tile set and the exchange strategy are hints."""

    tileSet: enums.TileSet = enums.TileSet.Compute
    exchangeStrategy: enums.ExchangeStrategy = enums.ExchangeStrategy.JustInTime
    replicatedStreamMode: enums.ReplicatedStreamMode = enums.ReplicatedStreamMode.Replicate


@dataclass(init=False)
class VariableSettings(Overloaded):
    sharedVariableDomain: tuple[int, int] | None = None
    retrievalMode: enums.VariableRetrievalMode = enums.VariableRetrievalMode.OnePerGroup

    def check(self) -> None:
        each_replica = self.retrievalMode is enums.VariableRetrievalMode.AllReplicas
        if each_replica or (self.sharedVariableDomain or [0])[0]:
            raise PopartError(f"all replicas share one value of a weight, which rules out {self}")


@dataclass
class TensorLocationSettings(Settings):
    location: TensorLocation | enums.TensorStorage = field(default_factory=TensorLocation)
    minElementsForOffChip: int = 2
    minElementsForReplicatedTensorSharding: int = 8192

    def __post_init__(self) -> None:
        if isinstance(self.location, enums.TensorStorage):
            self.location = TensorLocation(self.location)
