from contextlib import ExitStack

import numpy as np
import pytest

import popart


def make_options(micro_batches=1, replicas=1, **others):
    return popart.SessionOptions(
        enableGradientAccumulation=micro_batches > 1,
        accumulationFactor=micro_batches,
        enableReplicatedGraphs=replicas > 1,
        replicatedGraphCount=replicas,
        **others,
    )


class Run:
    """A session for a builder's model, and short ways to run it and to read it."""

    def __init__(
        self, builder, anchors, options, loss=None, optimizer=None, batches=1, device="cpu"
    ):
        manager = popart.DeviceManager()
        is_name = isinstance(device, str)
        info = manager.createDevice(device) if is_name else manager.createIpuModelDevice(device)
        given = builder.getModelProto(), popart.DataFlow(batches, anchors)
        if loss is None:
            self.session = popart.InferenceSession(*given, info, userOptions=options)
        else:
            optimizer = optimizer or popart.ConstSGD(0.1)
            self.session = popart.TrainingSession(
                *given, loss, optimizer, info, userOptions=options
            )
        self.session.weightsFromHost()
        self.ir, self._weights = self.session.ir, builder.getTrainableTensorIds()

    def __call__(self, **inputs):
        anchors = self.session.initAnchorArrays()
        self.session.run(popart.PyStepIO(inputs, anchors))
        return anchors

    def read(self, *names):
        infos = {name: self.session.getInfo(name) for name in names or self._weights}
        arrays = {name: np.empty(x.shape(), x.dtype) for name, x in infos.items()}
        self.session.weightsToHost()
        self.session.readWeights(popart.PyWeightsIO(arrays))
        return arrays


class Network:
    """Layers of width 4 with a connection round them all, the first and last sharing a weight.

    `places` has each layer's virtual graph, or that and its pipeline stage.
    """

    def __init__(self, rows, places=(None,) * 3, dropout=False, marks=(), dtype=np.float32):
        self.builder = builder = popart.Builder()
        random, ops = np.random.default_rng(0), builder.aiOnnx

        def weight(name, *shape):
            return builder.addInitializedInputTensor(
                (random.normal(size=shape) / 2).astype(dtype), name
            )

        x = builder.addInputTensor(popart.TensorInfo(np.zeros((rows, 4), dtype)), "x")
        tied, self.hidden = weight("tied", 4, 4), []
        for index, place in enumerate(places):
            with ExitStack() as stack:
                numbers = place if isinstance(place, tuple) else (place,)
                for mark, n in zip(
                    (builder.virtualGraph, builder.pipelineStage), numbers, strict=False
                ):
                    if n is not None:
                        stack.enter_context(mark(n))
                if index in marks:
                    stack.enter_context(builder.recomputeOutput(popart.RecomputeType.Recompute))
                matrix = tied if index in (0, len(places) - 1) else weight(f"w{index}", 4, 4)
                x = ops.tanh([ops.add([ops.matmul([x, matrix]), weight(f"b{index}", 4)])])
                if dropout:
                    x = ops.mul([x, ops.dropout([x], 1, 0.3)[0]])
                self.hidden.append(x)
                if index == len(places) - 1:
                    self.y = ops.add([x, self.hidden[0]])
                    self.loss = builder.aiGraphcore.identityloss([ops.mul([self.y, self.y])])

    def train(self, options=None, optimizer=None, anchors=None, **keywords):
        anchors = [self.loss] if anchors is None else anchors
        return Run(self.builder, anchors, options, self.loss, optimizer, **keywords)


@pytest.fixture(scope="session")
def options():
    return make_options


@pytest.fixture(scope="session")
def start():
    return Run


@pytest.fixture(scope="session")
def network():
    return Network


@pytest.fixture(scope="session")
def data():
    return lambda *shape: np.random.default_rng(1).standard_normal((*shape, 4), np.float32)


@pytest.fixture(scope="session")
def assert_close():
    def check(actual, expected, rtol=2e-5, atol=2e-6):
        assert actual.keys() == expected.keys()
        for name, array in actual.items():
            np.testing.assert_allclose(array, expected[name], rtol, atol, err_msg=name)

    return check
