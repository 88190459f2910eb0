"""`InferenceSession` and `TrainingSession`: one plan, at one set of shapes."""

from __future__ import annotations

import copy
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from popart import feeds, names
from popart.api.buffers import BROADCAST, Binding, PyStepIO, PyWeightsIO
from popart.api.callbacks import PyStepIOCallback
from popart.api.dataflow import DataFlow
from popart.api.devices import DeviceInfo
from popart.api.enums import IrSerializationFormat, SyntheticDataMode
from popart.api.host_weights import HostWeights
from popart.api.options import SessionOptions
from popart.api.patterns import Patterns
from popart.api.reports import Reports
from popart.api.serialisation import serialise
from popart.api.tensors import InputShapeInfo, TensorInfo
from popart.definitions.optimizer import Optimizer
from popart.errors import PopartError, blame
from popart.ir.graph import Graph
from popart.onnx_io.exporter import save_model
from popart.onnx_io.model import ModelSource, OnnxModel
from popart.plan import Plan
from popart.processes import ALONE
from popart.registry import registry
from popart.saved_state import with_state
from popart.session import Session
from popart.tensor_type import NDArray, TensorType, is_float


@dataclass(frozen=True)
class Streams:
    """The names of the tensors that a step takes and returns, and that `weightsToHost` fetches."""

    from_host: tuple[str, ...]
    to_host_anchors: tuple[str, ...]
    to_host_weights: tuple[str, ...]


def _require(argument: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise PopartError(f"{argument} needs a popart.{kind.__name__}, got {type(value).__name__}")


def _synthesise(mode: SyntheticDataMode, name: str, type: TensorType) -> NDArray:
    random = np.random.default_rng(zlib.crc32(name.encode()))
    data: Any
    if mode is SyntheticDataMode.Zeros:
        data = np.zeros(*type)
    elif not is_float(type.dtype):
        data = random.integers(2, size=type.shape)  # Labels and indices have to be in range.
    elif mode is SyntheticDataMode.RandomNormal:
        data = random.standard_normal(type.shape)
    else:
        data = random.uniform(-1, 1, type.shape)
    return np.asarray(data, type.dtype)


def _input_types(model: OnnxModel, given: InputShapeInfo) -> dict[str, TensorType]:
    infos = {
        name: TensorInfo(declared.dtype, [-1 if size is None else size for size in declared.shape])
        for name, declared in model.inputs.items()
        if declared.shape is not None
    } | given.infos
    examples = {}
    for name, info in infos.items():
        with blame(f"input {name!r}, whose shape inputShapeInfo can give"):
            examples[name] = np.broadcast_to(np.zeros((), info.dtype), info.fixed_shape())
        if name in model.inputs and info.dtype != model.inputs[name].dtype:
            raise PopartError(f"input {name!r} needs {model.inputs[name]}, got {info.dtype}")
    with blame("inputShapeInfo"):
        return feeds.input_types(model.inputs, examples, ())


class _Session:
    def __init__(
        self,
        model: ModelSource,
        data_flow: DataFlow,
        device: DeviceInfo,
        shapes: InputShapeInfo | None,
        patterns: Patterns | None,
        options: SessionOptions | None,
        name: str,
        loss: str | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        shapes, patterns = shapes or InputShapeInfo(), patterns or Patterns()
        options = options or SessionOptions()
        _require("dataFlow", data_flow, DataFlow)
        _require("deviceInfo", device, DeviceInfo)
        _require("inputShapeInfo", shapes, InputShapeInfo)
        _require("patterns", patterns, Patterns)
        _require("userOptions", options, SessionOptions)
        if optimizer is None and not data_flow.anchors():
            raise PopartError("inference needs at least one anchor in its DataFlow, got none")
        options.check(training=optimizer is not None)
        self.name, self.dataFlow, self._options = name, copy.copy(data_flow), copy.copy(options)
        self.accumulationFactor = options.accumulationFactor
        self.replicationFactor = options.replicatedGraphCount
        self._report_progress(0)
        mode = options.syntheticDataMode
        ranks = registry.export("ranks")() if options.enableDistributedReplicatedGraphs else ALONE
        self._constant_weights = options.constantWeights and optimizer is None
        self._session = Session(model, device.create(), constant_weights=self._constant_weights)
        plan = Plan(
            {anchor: data_flow.art(anchor).anchor for anchor in data_flow.anchors()},
            data_flow.batchesPerStep(),
            loss=loss,
            optimizer=optimizer,
            patterns=patterns.selected(),
            options=vars(self._options),
            synthetic=None if mode is SyntheticDataMode.Off else partial(_synthesise, mode),
            ranks=ranks,
            anchors_follow_updates=True,
            ipus=self._session.device.ipus,
        )
        self._compiled = self._session.specialise(plan, _input_types(self._session.model, shapes))
        self._host = HostWeights(self._session, self._compiled.graph)
        keys = (each.key for each in self._session.model.proto.metadata_props)
        self._broadcast = {x.removeprefix(BROADCAST) for x in keys if x.startswith(BROADCAST)}
        self._awaits_weights = optimizer is not None and bool(self._session.weight_names)

    def _report_progress(self, done: int) -> None:
        if logger := self._options.compilationProgressLogger:
            logger(done, self._options.compilationProgressTotal)

    @property
    def ir(self) -> Graph:
        """The graph after every pass."""
        return self._compiled.graph

    @property
    def streams(self) -> Streams:
        step, synthetic = self._compiled.step, self._compiled.plan.synthetic
        weights = () if synthetic else (*self._session.weight_names, *self._host.state_names)
        return Streams(step.inputs, step.anchors, weights)

    def _serializeIr(self, format: IrSerializationFormat = IrSerializationFormat.JSON) -> str:
        return serialise(self.ir, accumulates=self.accumulationFactor > 1)

    def getInfo(self, tensorId: str) -> TensorInfo:
        """A tensor's type for one batch."""
        initializers = self._session.model.initializers
        found = initializers[tensorId] if tensorId in initializers else self.ir.tensor(tensorId)
        return TensorInfo(found.dtype, found.shape)

    def getAllTensorIds(self) -> set[str]:
        return set(self.ir.tensors)

    getTensorIds = getAllTensorIds

    def initAnchorArrays(self) -> dict[str, NDArray]:
        """An array of zeros for each anchor. Leading axes of size 1 are left out."""
        arrays = {}
        plan = self._compiled.plan
        for name, anchor in plan.anchors.items():
            shape, dtype = self.ir.anchors[name].value.type
            leading = [self.replicationFactor]
            if anchor.kind in ("All", "EveryN"):
                leading[:0] = plan.batches_per_step // anchor.period, self.accumulationFactor
            arrays[name] = np.zeros([*(size for size in leading if size != 1), *shape], dtype)
        return arrays

    def prepareDevice(self, loadEngine: bool = True) -> None:
        """Compile now. Otherwise the first run does."""
        if self._options.compileEngine:
            self._compiled.prepare()
        self._report_progress(self._options.compilationProgressTotal)

    def run(self, stepio: PyStepIO | PyStepIOCallback, debugName: str = "") -> None:
        if self._awaits_weights:
            raise PopartError("call weightsFromHost() before run(), to send the weights to train")
        if self._compiled.plan.synthetic:
            self._host.device_has_run = True
            self._compiled.run((), ())
            return
        if isinstance(stepio, PyStepIOCallback):
            self._host.device_has_run = True
            stepio.run(self._compiled, self._broadcast)
            return
        _require("run", stepio, PyStepIO)
        binding = stepio.binding
        if binding is None or binding.compiled is not self._compiled:
            initializers = self._session.model.initializers
            binding = stepio.binding = Binding(
                stepio, self._compiled, initializers, self._broadcast
            )
        self._host.device_has_run = True
        binding.run()

    def setRandomSeed(self, seedValue: int) -> None:
        with blame("setRandomSeed"):
            self._session.set_random_seed(seedValue.__index__())

    def getRandomSeed(self) -> int:
        low, high, _ = map(int, self._session.read(names.RANDOM_SEED))
        return high << 32 | low

    def getRNGState(self) -> list[int]:
        """All that decides the random numbers of later runs."""
        return list(map(int, self._session.read(names.RANDOM_SEED)))

    def setRNGState(self, rngValue: Sequence[int]) -> None:
        self._session.write({names.RANDOM_SEED: np.array(rngValue)})

    def loadEngineAndConnectStreams(self) -> None:
        self._compiled.prepare()

    def weightsFromHost(self) -> None:
        """Give the device the host's copy of the weights and of the optimizer's state."""
        self._host.to_device()
        if (ranks := self._compiled.plan.ranks).count > 1:
            shared = [*self._session.weight_names, *self._host.state_names]
            self._session.write({x: ranks.broadcast(self._session.read(x)) for x in shared})
            self._host.from_device()
        self._awaits_weights = False

    def weightsToHost(self) -> None:
        """Bring the host's copy up to date."""
        self._host.from_device()

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        """Fill the arrays from the host's copy."""
        _require("readWeights", weightsIo, PyWeightsIO)
        self._host.read(weightsIo.weights)

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        """Change the host's copy. `weightsFromHost` then sends it."""
        _require("writeWeights", weightsIo, PyWeightsIO)
        self._check_writable()
        self._host.write(weightsIo.weights)

    def resetHostWeights(
        self,
        modelProtoOrFilename: ModelSource,
        ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False,
    ) -> None:
        """Take the host's copy from a model's initializers."""
        self._check_writable()
        model = OnnxModel.load(modelProtoOrFilename)
        self._host.reset(model, ignoreWeightsInModelWithoutCorrespondingHostWeight)
        self._awaits_weights = self._session.optimizer is not None

    def _check_writable(self) -> None:
        if self._constant_weights:
            raise PopartError(
                "the weights are compiled in; set the option constantWeights to False"
            )

    def modelToHost(self, filename: str | os.PathLike[str]) -> None:
        """Save the model, atomically, with the device's weights and optimizer state."""
        self._host.check_sent()
        self._host.from_device()  # As in PopART: a later weightsFromHost must not undo training.
        self._compiled.plan.ranks.on_first(partial(self._save, filename))

    def _save(self, filename: str | os.PathLike[str]) -> None:
        state = [*self._host.state_names, *self._host.random_state]
        saved = [] if self._options.disableOptimizerStateTensorStreams else state
        model = with_state(self._session.model, {name: self._session.read(name) for name in saved})
        save_model(model, self._session.weights(), filename, typed=True)


class InferenceSession(Reports, _Session):
    def __init__(
        self,
        fnModel: ModelSource,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        super().__init__(fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, name)


class TrainingSession(Reports, _Session):
    def __init__(
        self,
        fnModel: ModelSource,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        if not isinstance(loss, str):
            raise PopartError(f"loss needs the name of a tensor, got {loss!r}")
        _require("optimizer", optimizer, Optimizer)
        common = fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, name
        super().__init__(*common, loss, optimizer)

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        """Change the hyperparameters that are not constant, from the next update on."""
        _require("updateOptimizerFromHost", optimizer, Optimizer)
        self._session.update_optimizer(optimizer)
