"""Ops that NumPy also has, over many shapes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

quickly = settings(max_examples=120, derandomize=True, deadline=None, database=None)


def real(*shape):
    return np.random.default_rng(shape).normal(size=shape)


@st.composite
def einsums(draw):
    sizes = {"a": 2, "b": 3, "C": 4, "d": 1, "e": 0}
    subscripts = draw(st.lists(st.text("aabbCCde", max_size=3), min_size=1, max_size=4))
    batches = [draw(st.sampled_from([None, (), (2,), (3, 1)])) for _ in subscripts]
    operands = [
        real(*batch or (), *map(sizes.get, x)) for x, batch in zip(subscripts, batches, strict=True)
    ]
    equation = ",".join(
        x if b is None else f"...{x}" for x, b in zip(subscripts, batches, strict=True)
    )
    if draw(st.booleans()):
        letters = draw(st.permutations(sorted(set("".join(subscripts)))))
        equation += " -> " + "".join(letters[draw(st.integers(0, 2)) :]) + "..."
    return equation, operands


@quickly
@given(einsums())
def test_einsum(one_node, drawn):
    equation, operands = drawn
    (y,) = one_node("Einsum", operands, {"equation": equation}).run()
    np.testing.assert_allclose(y, np.einsum(equation, *operands), atol=1e-12, strict=True)


@pytest.mark.parametrize("length", [1, 7, 128, 131, 400, 2 * 131])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_fourier_transform(one_node, device, name, length):
    x = real(2, 150, 2, 1 if name == "rfft" else 2)
    attributes = {"inverse": int(name[0] == "i"), "onesided": int("r" in name)}
    (y,) = one_node("DFT", [x, length, 1], attributes).run(device)
    expected = getattr(np.fft, name)(x[..., 0] if name == "rfft" else x @ [1, 1j], length, 1)
    np.testing.assert_allclose(y @ [1, 1j][: y.shape[-1]], expected, atol=1e-11)


@quickly
@given(st.data(), st.sampled_from([np.float32, np.int8, np.uint8]), st.booleans())
def test_top_k_takes_equal_elements_in_order(one_node, data, dtype, largest):
    values = (
        [-np.inf, -0.0, 0, 1, np.inf]
        if dtype is np.float32
        else [np.iinfo(dtype).min, 1, np.iinfo(dtype).max]
    )
    x = data.draw(arrays(dtype, (36, 2), elements=st.sampled_from(values)))
    k = data.draw(st.sampled_from([0, 1, 5, 32, 33, 36]))
    node = one_node("TopK", [x, [k]], {"axis": 0, "largest": int(largest)}, outputs=2, fed=[0])
    found, places = node.run()
    expected = np.argsort(-x.astype(float) if largest else x, 0, kind="stable")[:k]
    np.testing.assert_array_equal(places, expected, strict=True)
    np.testing.assert_array_equal(found, np.take_along_axis(x, expected, 0), strict=True)


@quickly
@given(st.integers(1, 5).flatmap(lambda n: arrays(int, (2, n, n), elements=st.integers(-2, 2))))
def test_determinant_and_its_gradient_also_when_singular(one_node, matrices):
    node, size = one_node("Det", [np.float64(matrices)]), matrices.shape[-1]
    np.testing.assert_allclose(node.run()[0], np.linalg.det(matrices), atol=1e-9)
    # A determinant is linear in each element, so a whole step gives the exact slope.
    moved = matrices[:, None, None] + np.eye(size * size).reshape([size] * 4)
    cofactors = np.linalg.det(moved) - np.linalg.det(matrices)[:, None, None]
    np.testing.assert_allclose(node.gradients()[0], cofactors, atol=1e-9)


@quickly
@given(st.data(), st.integers(1, 5), st.integers(0, 9), st.integers(0, 3))
def test_grouped_product_however_the_rows_choose(one_node, data, groups, rows, choices):
    chosen = data.draw(arrays(int, (rows, choices), elements=st.integers(0, groups - 1)))
    x, weights = real(rows, 3), real(groups, 3, 2)
    (y,) = one_node("GroupedMatMul", [x, weights, chosen], opset=29, fed=[0, 2]).run()
    np.testing.assert_allclose(y, np.einsum("mk,mskn->msn", x, weights[chosen]), strict=True)
