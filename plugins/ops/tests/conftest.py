from dataclasses import dataclass, field

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from popart.plugin import GRADIENT, Anchor, Plan, Session


@dataclass
class OneNode:
    """A model of one node. Float inputs are fed, others are initializers, and None is left out."""

    op_type: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    opset: int = 21
    outputs: int = 1
    domain: str = ""
    fed: tuple | None = None
    """The positions of the inputs to feed, if not the float ones."""

    def __post_init__(self):
        self.names = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        self.results = [f"y{i}" for i in range(self.outputs)]
        arrays = {i: np.asarray(x) for i, x in enumerate(self.inputs) if x is not None}
        if self.fed is None:
            self.fed = [i for i, x in arrays.items() if x.dtype.kind not in "iub"]
        self.feeds = {f"x{i}": arrays.pop(i) for i in self.fed}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        node = helper.make_node(
            self.op_type, self.names, self.results, domain=self.domain, **self.attributes
        )
        graph = helper.make_graph(
            [node],
            "one_node",
            declared,
            [helper.make_empty_tensor_value_info(name) for name in self.results],
            [numpy_helper.from_array(x, f"x{i}") for i, x in arrays.items()],
        )
        opsets = {"": self.opset} | (
            {self.domain: 5 if self.domain == "ai.onnx.ml" else 1} if self.domain else {}
        )
        imports = [helper.make_opsetid(*each) for each in opsets.items()]
        self.model = helper.make_model(graph, opset_imports=imports, ir_version=10)

    def run(self, device="reference"):
        plan = Plan(dict.fromkeys(self.results, Anchor()))
        return list(Session(self.model, device).run(plan, self.feeds).values())

    def run_in_onnx_runtime(self):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        session = onnxruntime.InferenceSession(self.model.SerializeToString(), options)
        return session.run(None, self.feeds)

    def gradient_plan(self, weights):
        """For the gradient, by each float input, of the sum of the outputs times `weights`."""

        def objective(*values):
            pairs = zip(values, weights, strict=False)
            return sum((y * np.asarray(weight, y.dtype)).sum() for y, weight in pairs)

        def extend(graph):
            results = [graph.tensor(name) for name in self.results]
            graph.apply("Objective", objective, results, outputs=["loss"])

        floats = [name for name, x in self.feeds.items() if x.dtype.kind not in "iub"]
        return Plan({GRADIENT + name: Anchor() for name in floats}, extend=extend, loss="loss")

    def gradients(self, weights=(1,), device="reference"):
        session = Session(self.model, device)
        return list(session.run(self.gradient_plan(weights), self.feeds).values())


@pytest.fixture(scope="session")
def one_node():
    return OneNode


@pytest.fixture(params=["reference", "cpu"])
def device(request):
    return request.param
