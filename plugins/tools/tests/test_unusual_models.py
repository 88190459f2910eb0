"""Models whose shapes, axes or gradients are not the usual ones."""

import numpy as np
import pytest

import popart

W = np.arange(12, dtype=np.float32).reshape(4, 3) / 10


def test_a_checkpoint_loads_when_the_data_decides_shapes(parse, rng, tmp_path):
    graph = "(float[N,4] x, bool[N] keep) => (float[M,3] y) "
    model = parse(graph + "{kept = Compress<axis=0>(x, keep) y = MatMul(kept, w)}", {"w": W})
    batch = {"x": rng.normal(size=(5, 4)), "keep": np.arange(5) % 2 == 0, "labels": np.ones((3, 3))}
    first, second, third = (popart.Trainer(model, "mse") for _ in range(3))
    first.step(batch)
    for source, target in (first, second), (second, third):
        source.save_checkpoint(tmp_path / "state")
        target.load_checkpoint(tmp_path / "state")
    assert third.step(batch) == first.step(batch)
    np.testing.assert_array_equal(third.weights["w"], first.weights["w"])


@pytest.mark.parametrize("method", ["save", "save_checkpoint"])
def test_nan_weights_do_not_replace_a_good_file(parse, tmp_path, method):
    graph = (
        "(float[N,4] x) => (float[N,3] y) {a = MatMul(x, w) square = Mul(a, a) y = Sqrt(square)}"
    )
    trainer, path = popart.Trainer(parse(graph, {"w": W}), "mse"), tmp_path / "file"
    trainer.step({"x": np.ones((2, 4)), "labels": np.ones((2, 3))})
    getattr(trainer, method)(path)
    good = path.read_bytes()
    assert trainer.step({"x": np.zeros((2, 4)), "labels": np.ones((2, 3))}) == 1
    with pytest.raises(popart.popart_exception, match="weight 'w' NaN"):
        getattr(trainer, method)(path)
    assert path.read_bytes() == good


@pytest.mark.parametrize("size", ["N", "4"])
def test_examples_may_lie_along_another_axis_of_an_output(parse, rng, size):
    graph = f"(float[{size},4] x) => (float[3,{size}] y) {{a = MatMul(x, w) y = Transpose(a)}}"
    trainer = popart.Trainer(parse(graph, {"w": W}), lambda outputs, _: outputs["y"].mean())
    x = rng.normal(size=(10, 4))
    np.testing.assert_allclose(trainer.predict({"x": x}, 4)["y"], (x @ W).T, atol=1e-6)
    assert trainer.evaluate({"x": x}, 4)["loss"] == pytest.approx((x @ W).mean(), abs=1e-6)


def test_an_output_with_no_axis_of_examples_is_not_cut(parse):
    graph = "(float[4,4] x) => (float[12] y) {a = MatMul(x, w) y = Reshape(a, flat)}"
    model = parse(graph, {"w": W, "flat": np.array([12])})
    trainer = popart.Trainer(model, lambda outputs, _: outputs["y"].mean())
    for method in trainer.predict, trainer.evaluate:
        with pytest.raises(popart.popart_exception, match="one axis of 'y' to hold 4 example"):
            method({"x": np.ones((6, 4))})


def test_a_sequence_is_not_cut_along_time(parse):
    graph = "(float[T,N,4] x) => (float[T,1,N,3] y) {y = RNN<hidden_size=3>(x, w, r)}"
    model = parse(graph, {"w": W.T[None], "r": W[None, :3]})
    batch = {"x": np.ones((6, 2, 4)), "labels": np.ones((6, 1, 2, 3))}
    popart.Trainer(model, "mse").fit([batch])
    options = popart.SessionOptions(enableGradientAccumulation=True, accumulationFactor=2)
    for run in popart.Trainer(model, "mse").fit, popart.Trainer(model, "mse", options=options).step:
        with pytest.raises(popart.popart_exception, match="RNN reads time there"):
            run(batch)
