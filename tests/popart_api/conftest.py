import numpy as np
import pytest

import popart


class Runner:
    """A session with its weights sent, and short ways to run it and to read it."""

    def __init__(self, model, anchors=(), *, loss=None, optimizer=None, batches=1, **keywords):
        source = model.getModelProto() if isinstance(model, popart.Builder) else model
        flow = popart.DataFlow(batches, anchors)
        device = popart.DeviceManager().createCpuDevice()
        if loss is None:
            self.session = popart.InferenceSession(source, flow, device, **keywords)
        else:
            optimizer = optimizer or popart.ConstSGD(0.5)
            self.session = popart.TrainingSession(source, flow, loss, optimizer, device, **keywords)
        self.session.weightsFromHost()

    def run(self, **inputs):
        anchors = self.session.initAnchorArrays()
        self.session.run(popart.PyStepIO(inputs, anchors))
        return anchors

    def on_host(self, name):
        info = self.session.getInfo(name)
        array = np.empty(info.shape(), info.data_type_lcase())
        self.session.readWeights(popart.PyWeightsIO({name: array}))
        return array

    def weight(self, name):
        self.session.weightsToHost()
        return self.on_host(name)


@pytest.fixture
def start():
    return Runner


@pytest.fixture
def builder():
    return popart.Builder()


class Scaling:
    """y = x * w for x of shape [2, 3], with the sum of y as a loss."""

    def __init__(self):
        self.builder = builder = popart.Builder()
        self.w = np.array([1, 2, 3], np.float32)
        x = builder.addInputTensor("FLOAT", [2, 3], "x")
        self.y = builder.aiOnnx.mul([x, builder.addInitializedInputTensor(self.w, "w")])
        builder.addOutputTensor(self.y)
        self.loss = builder.aiGraphcore.identityloss([self.y], popart.ReductionType.Sum)
        self.x = np.arange(6, dtype=np.float32).reshape(2, 3)

    def infer(self, **keywords):
        return Runner(self.builder, [self.y], **keywords)

    def train(self, optimizer=None, source=None, **keywords):
        model = source or self.builder
        return Runner(model, [self.y], loss=self.loss, optimizer=optimizer, **keywords)


@pytest.fixture
def scaling():
    return Scaling()
