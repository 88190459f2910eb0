import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import popart


def test_runs_like_onnx_runtime_at_any_batch_size(model, data):
    ours, theirs = popart.Model(model), onnxruntime.InferenceSession(model)
    for size in (1, 5, 22, 5):
        inputs = {"x": data["x"][:size]}
        assert_allclose(ours.run(inputs)["y"], theirs.run(None, inputs)[0], atol=1e-6)
    assert (str(ours.inputs["x"]), ours.outputs) == ("float32[batch, 4]", ["y"])


def test_takes_a_path_bytes_or_a_proto(model, net, data, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(model)
    expected = net(torch.tensor(data["x"])).detach()
    for source in (path, str(path), model, onnx.load(path)):
        assert_allclose(popart.Model(source).run({"x": data["x"]})["y"], expected, atol=1e-6)


def test_returns_any_tensor_and_its_gradient(model, net, data):
    x = torch.tensor(data["x"], requires_grad=True)
    hidden = net[:2](x)
    tensors = {"x": x, "0.weight": net[0].weight, "/1/Tanh_output_0": hidden}
    expected = torch.autograd.grad(net[2](hidden).sum(), list(tensors.values()))
    ours, inputs = popart.Model(model), {"x": data["x"]}
    values, gradients = ours.run(inputs, tensors), ours.gradients(inputs, "y", tensors)
    for (name, value), gradient in zip(tensors.items(), expected, strict=True):
        assert_allclose(values[name], value.detach(), atol=1e-6)
        assert_allclose(gradients[name], gradient, atol=1e-5)
    assert_allclose(ours.gradients(inputs)["x"], expected[0], atol=1e-5)


def test_gradient_for_what_a_tensor_does_not_depend_on_is_zero(model, data):
    gradients = popart.Model(model).gradients({"x": data["x"]}, "/1/Tanh_output_0", "2.bias")
    assert_array_equal(gradients["2.bias"], np.zeros(3))


def test_a_model_exported_for_training_runs_in_inference_mode(noisy_model, data):
    ours = popart.Model(noisy_model)
    whole = ours.run({"x": data["x"]})["y"]
    assert_allclose(ours.run({"x": data["x"][:2]})["y"], whole[:2], atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: m.run({}), r"missing input: needs 'x' \(float32\[batch, 4\]\)"),
        (lambda m, x: m.run({"x": x[:, :3]}), r"needs float32\[batch, 4\], got shape \[22, 3\]"),
        (lambda m, x: m.run(x), "needs arrays by name"),
        (lambda m, x: m.run({"x": x}, ["0.weigth"]), "did you mean '0.weight'"),
        (lambda m, x: m.gradients({"x": x}, of="z"), "no tensor named 'z'"),
        (lambda m, x: m.gradients({"x": x}, wrt=["z"]), "no tensor named 'z'"),
    ],
)
def test_bad_requests(model, data, call, message):
    with pytest.raises(popart.popart_exception, match=message):
        call(popart.Model(model), data["x"])
