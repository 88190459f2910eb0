import numpy as np
import pytest
import torch

DOMAIN = "ai.onnx.preview.training"


def test_gradient_is_taken_at_its_own_inputs_and_can_be_differentiated(case):
    model = case(f"""(double a, double b, double at)
        => (double first, double second, double zero) {{
        first, zero = {DOMAIN}.Gradient<xs = ["a", "at"], zs = ["b"], y = "c">(at, at, b)
        square = Mul(a, a) cube = Mul(square, a) c = Mul(cube, b)
        second = {DOMAIN}.Gradient<xs = ["square"], y = "c">(at)
    }}""").model
    inputs = {"a": 3, "b": 5, "at": 2}
    assert model.run(inputs) == {"first": 3 * 4 * 5, "second": 3 * 5, "zero": 0}
    assert model.gradients(inputs, "first") == {"a": 0, "b": 3 * 4, "at": 6 * 2 * 5}


def test_a_gradient_of_itself_is_refused(case, refused):
    text = f'(double a) => (double y) {{ y = {DOMAIN}.Gradient<xs = ["a"], y = "y">(a) }}'
    with refused("deep"):
        case(text).model.run({"a": 1})


@pytest.mark.parametrize(
    ("node", "first", "peer", "settings"),
    [
        (
            "Adagrad<decay_factor = 0.25, norm_coefficient = 0.5>",
            0,
            torch.optim.Adagrad,
            {"lr_decay": 0.25, "weight_decay": 0.5, "eps": 1e-6},
        ),
        (
            "Adam<epsilon = 0.0, norm_coefficient = 0.5>",
            1,
            torch.optim.Adam,
            {"weight_decay": 0.5, "eps": 0},
        ),
        (
            'Momentum<alpha = 0.75, beta = 0.5, mode = "standard", norm_coefficient = 0.5>',
            0,
            torch.optim.SGD,
            {"momentum": 0.75, "dampening": 0.5, "weight_decay": 0.5},
        ),
        (
            'Momentum<alpha = 0.75, beta = 1.0, mode = "nesterov", norm_coefficient = 0.0>',
            0,
            torch.optim.SGD,
            {"momentum": 0.75, "nesterov": True},
        ),
    ],
)
def test_an_optimizer_follows_pytorch(case, node, first, peer, settings):
    state = ["v", "h"] if node.startswith("Adam") else ["v"]
    declared, after = (", ".join(form.format(x) for x in state) for form in ("double[3] {}", "{}1"))
    model = case(f"""(double r, int64 t, double[3] x, double[3] g, {declared}) => (x1, {after}) {{
        x1, {after} = {DOMAIN}.{node}(r, t, x, g, {", ".join(state)})
    }}""").model
    values = {"x": np.array([1.0, -2, 3])} | {name: np.zeros(3) for name in state}
    weight = torch.tensor(values["x"])
    optimizer = peer([weight], lr=0.1, **settings)
    for step, gradient in enumerate(np.random.default_rng(0).standard_normal((4, 3)), first):
        results = model.run({"r": 0.1, "t": step, "g": gradient, **values})
        values = dict(zip(values, results.values(), strict=True))
        weight.grad = torch.tensor(gradient)
        optimizer.step()
        np.testing.assert_allclose(values["x"], weight, rtol=1e-9)
