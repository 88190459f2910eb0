import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from popart.plugin import Anchor, Plan, Session, op, registry


@op("Bowl", domain="test.optimizers")
def bowl(x, first, second):
    return ((first - x) ** 2).sum() / 2 + (second**4).sum() / 4


class Problem:
    """Two weights, one of them of rank 0, whose gradients are known in closed form."""

    def __init__(self, optimizer, dtype=np.float32):
        random = np.random.default_rng(0)
        self.initial = {"a": random.normal(size=(3, 7)).astype(dtype), "b": np.array(0.8, dtype)}
        self.batches = random.normal(size=(20, 3, 7)).astype(dtype)
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        graph = helper.make_graph(
            [helper.make_node("Bowl", ["x", "a", "b"], ["loss"], domain="test.optimizers")],
            "bowl",
            [helper.make_tensor_value_info("x", element, (3, 7))],
            [helper.make_tensor_value_info("loss", TensorProto.FLOAT, ())],
            [numpy_helper.from_array(data, name) for name, data in self.initial.items()],
        )
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid("test.optimizers", 1)]
        self.session = Session(helper.make_model(graph, opset_imports=opsets))
        self.plan = Plan({"loss": Anchor()}, loss="loss", optimizer=optimizer)

    @staticmethod
    def gradient(name, weight, x):
        return weight - x if name == "a" else weight**3

    def step(self, x):
        self.session.run(self.plan, {"x": x})

    def train(self):
        for x in self.batches:
            self.step(x)
        return self.session.weights()

    def assert_weights(self, expected):
        for name, weight in self.session.weights().items():
            np.testing.assert_allclose(weight, expected[name], rtol=2e-5, atol=2e-6, err_msg=name)


@pytest.fixture
def problem():
    with registry.registered(bowl):
        yield Problem
