import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def export():
    """A module as ONNX bytes with the input "x" and the output "y"."""

    def export(module, x, *, fixed=False, training=False, opset=17):
        file = io.BytesIO()
        state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module,
                (torch.from_numpy(x),),
                file,
                input_names=["x"],
                output_names=["y"],
                dynamic_axes=None if fixed else {"x": {0: "batch"}, "y": {0: "batch"}},
                dynamo=False,
                opset_version=opset,
                training=torch.onnx.TrainingMode(2 if training else 0),
                do_constant_folding=False,
            )
        module.load_state_dict(state)
        return file.getvalue()

    return export


@pytest.fixture
def parse():
    """A model from a graph in ONNX's text form, and its initializers."""

    def parse(graph, weights=None, opset=17):
        header = f'<ir_version: 8, opset_import: ["" : {opset}, "com.acme" : 1]>'
        model = onnx.parser.parse_model(f"{header} test {graph}")
        for name, data in (weights or {}).items():
            data = data if hasattr(data, "dtype") else np.float32(data)
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(data), name))
        return model

    return parse


@pytest.fixture
def net(_seeded):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


@pytest.fixture
def data(rng):
    """22 examples for `net`, which can be learned."""
    x = rng.standard_normal((22, 4), np.float32)
    return {"x": x, "labels": x[:, :3].argmax(1)}


@pytest.fixture
def model(export, net, data):
    return export(net, data["x"])


@pytest.fixture
def noisy_model(export, data):
    """In training mode, with running statistics and random numbers."""
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3)
    return export(nn.Sequential(*layers), data["x"], training=True)


@pytest.fixture
def assert_follows():
    """Train both sides on the same batches, and compare the losses and then the weights."""

    def check(trainer, module, loss_of, batches, optimizer=None, step=None):
        optimizer = optimizer or torch.optim.SGD(module.parameters(), trainer.learning_rate)
        losses = []
        for batch in batches:
            optimizer.zero_grad()
            loss = loss_of(module(torch.tensor(batch["x"])), torch.tensor(batch["labels"]))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if step is not False:
                assert trainer.step(batch) == pytest.approx(loss.item(), rel=1e-5)
        weights = trainer.weights
        for name, expected in module.named_parameters():
            np.testing.assert_allclose(weights[name], expected.detach(), rtol=1e-4, atol=1e-6)
        return losses

    return check
