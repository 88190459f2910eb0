"""The `aiGraphcore` ops, built as a PopART program builds them, against PyTorch and NumPy."""

from itertools import groupby, product

import numpy as np
import pytest
import torch
from torch.nn import functional

import popart

random = np.random.default_rng(0)


def real(*shape):
    return random.standard_normal(shape).astype(np.float32)


@pytest.fixture
def run(start):
    def run(method, arrays, *arguments, **keywords):
        builder = popart.Builder()
        feeds = {builder.addInputTensor(popart.TensorInfo(x)): x for x in map(np.asarray, arrays)}
        made = getattr(builder.aiGraphcore, method)(list(feeds), *arguments, **keywords)
        names = [made] if isinstance(made, str) else made
        results = start(builder, names).run(**feeds)
        return [results[name] for name in names]

    return run


X, Y, HALVES = real(3, 4), real(3, 4), np.float32([-2.5, -0.5, 0.4, 0.5, 1.5, 2.5])
T, WHOLE = torch.tensor(X), np.int32([5, -3, 12])
SIMPLE = [
    ("round", [HALVES], {}, [-3, -1, 0, 1, 2, 3]),
    ("nearbyint", [HALVES], {}, np.rint(HALVES)),
    ("atan2", [X, Y], {}, np.arctan2(X, Y)),
    ("fmod", [X, Y], {}, np.fmod(X, Y)),
    ("remainder", [X, Y], {}, np.remainder(X, Y)),
    ("bitwisexnor", [WHOLE, WHOLE + 1], {}, ~(WHOLE ^ (WHOLE + 1))),
    ("incrementmod", [WHOLE], {"increment": 2, "modulus": 4}, [3, -1, 2]),
    ("scaledadd", [X, Y], {"scale0": 2, "scale1": -1}, 2 * X - Y),
    ("subsample", [X], {"strides": [2, 3]}, X[::2, ::3]),
    ("reverse", [X], {"dimensions": [1]}, X[:, ::-1]),
    ("slice", [X], {"ends": [3], "starts": [1], "axes": [1]}, X[:, 1:3]),
    ("dynamicslice", [X, [1, 2]], {"axes": [0, 1], "sizes": [2, 2]}, X[1:, 2:]),
    ("dynamicupdate", [X, [2], Y[2:]], {"axes": [0], "sizes": [1]}, [*X[:2], Y[2]]),
    ("dynamicadd", [X, [2], Y[2]], {"axes": [0], "sizes": [1]}, [*X[:2], X[2] + Y[2]]),
    ("dynamiczero", [X, [1]], {"axes": [1], "sizes": [2]}, X * [1, 0, 0, 1]),
    ("sequenceslice", [X, Y, [2], [0], [1]], {}, [Y[0], X[0], X[1]]),
    ("bucketize", [HALVES, HALVES[1::2]], {"right": 1}, HALVES[1::2].searchsorted(HALVES, "right")),
    ("sort", [X], {"descending": 1}, T.sort(descending=True).values),
    ("reducemedian", [X], {"axes": [1], "keepdims": 0}, T.median(1).values),
    (
        "groupedgather",
        [X, [[0], [3], [1]]],
        {"axis": 1, "group_size": 3},
        X[[0, 1, 2], [0, 3, 1], None],
    ),
]


@pytest.mark.parametrize(("method", "arrays", "keywords", "expected"), SIMPLE)
def test_values(run, method, arrays, keywords, expected):
    found = run(method, arrays, **keywords)[0]
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found, expected, 1e-5, 1e-6)


@pytest.mark.parametrize(("ours", "theirs"), [("Sum", "sum"), ("Min", "amin"), ("Mul", "prod")])
def test_scatter_reduce_into_larger_initial_values(run, ours, theirs):
    index, initial = np.array([[1], [0], [1]]), real(2, 5)
    how = popart.ScatterReduction[ours]
    (found,) = run("scatterreduce", [X, index, initial], 2, 0, how)
    expected = torch.tensor(initial).scatter_reduce(0, torch.tensor(index).expand(3, 4), T, theirs)
    np.testing.assert_allclose(found, expected, 1e-5)


def test_a_dynamic_slice_beyond_the_end_is_an_error(run):
    with pytest.raises(popart.popart_exception, match="got 3"):
        run("dynamicslice", [X, [2]], [0], [2])


@pytest.mark.parametrize("reduction", ["Mean", "Sum"])
def test_ctc_loss(run, reduction):
    scores = torch.tensor(real(6, 3, 4)).log_softmax(2)
    rest = [[1, 1, 2], [3, 2, 0], [0, 0, 0]], [6, 4, 2], [3, 2, 0]
    (found,) = run("ctcloss", [scores, *rest], popart.ReductionType[reduction])
    expected = functional.ctc_loss(scores, *map(torch.tensor, rest), reduction=reduction.lower())
    np.testing.assert_allclose(found, expected, 1e-5)


def test_a_wide_beam_finds_the_likeliest_labels(run):
    scores, totals = torch.tensor(real(4, 1, 3)).log_softmax(2).numpy(), {}
    for path in product(range(3), repeat=4):
        labels = tuple(label for label, _ in groupby(path) if label)
        totals[labels] = totals.get(labels, 0) + np.exp(scores[range(4), 0, path].sum())
    score, length, labels = run("ctcbeamsearchdecoder", [scores, [4]])
    assert tuple(labels[0, 0, : length.item()]) == max(totals, key=totals.get)
    assert np.exp(score.item()) == pytest.approx(max(totals.values()), 1e-5)


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_splines_reproduce_a_straight_line(run, degree):
    pseudo = random.uniform(size=(5, 2)).astype(np.float32)
    basis, index = run("splinebasis", [pseudo, [6, 5], [1, 1]], degree)
    plane = np.float32(np.arange(30) % 6 + 10 * (np.arange(30) // 6)).reshape(30, 1, 1)
    (found,) = run("splineweighting", [np.ones((5, 1), np.float32), plane, basis, index])
    places = pseudo * [6 - degree, 5 - degree] + (degree - 1) / 2
    np.testing.assert_allclose(found[:, 0], places @ [1, 10], 1e-5)


def test_lstm(run):
    x, layer = real(3, 2, 4), torch.nn.LSTM(4, 5).requires_grad_(False)
    gates = torch.cat([layer.weight_ih_l0, layer.weight_hh_l0], 1).reshape(4, 5, 9).mT
    biases, order = (layer.bias_ih_l0 + layer.bias_hh_l0).reshape(4, 5), [1, 0, 2, 3]
    y, cell = run("lstm", [x, gates[order], biases[order]])
    expected, (_, last) = layer(torch.tensor(x))
    np.testing.assert_allclose(y, expected, atol=1e-6)
    np.testing.assert_allclose(cell, last[0], atol=1e-6)


def test_multiconv(builder, start):
    arrays = real(1, 2, 5), real(3, 2, 2), real(1, 1, 4, 4), real(2, 1, 2, 2), real(2)
    ids = [builder.addInitializedInputTensor(x) for x in arrays]
    names = builder.aiGraphcore.multiconv([ids[:2], ids[2:]], strides=[[2], [1, 2]])
    tensors, found = list(map(torch.tensor, arrays)), start(builder, names).run()
    np.testing.assert_allclose(found[names[0]], functional.conv1d(*tensors[:2], stride=2), 1e-4)
    np.testing.assert_allclose(found[names[1]], functional.conv2d(*tensors[2:], (1, 2)), 1e-4)


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4, 5], [0, 2, 4, 1, 3, 5]])
def test_group_norm_with_either_grouping(builder, start, order):
    x, scale, bias = real(2, 6, 3), real(6), real(6)
    ids = [builder.addInitializedInputTensor(each) for each in (x, scale, bias)]
    y, _, _ = builder.aiGraphcore.groupnormalization(ids, 2)
    options = popart.SessionOptions(groupNormStridedChannelGrouping=order[1] == 2)
    found = start(builder, [y], userOptions=options).run()[y]
    x, scale, bias = map(torch.tensor, (x[:, order], scale[order], bias[order]))
    np.testing.assert_allclose(found[:, order], functional.group_norm(x, 2, scale, bias), 1e-4)


def test_shaped_dropout_drops_whole_rows_and_only_in_training(builder, start):
    x = builder.addInitializedInputTensor(np.ones((64, 3), np.float32))
    y = builder.aiGraphcore.shapeddropout([x], [64, 1])
    assert (start(builder, [y]).run()[y] == 1).all()
    rows = start(builder, [y], loss=builder.aiGraphcore.identityloss([y])).run()[y]
    assert set(map(tuple, rows)) == {(0, 0, 0), (2, 2, 2)}


def test_printing_happens_in_each_batch_even_if_nothing_reads_it(builder, start, capfd):
    x = builder.addInputTensor("INT32", [2], "x\x1b")
    builder.aiGraphcore.printtensor([x])
    runner = start(builder, [x], batches=2)
    runner.run(**{x: np.int32([[1, 2], [3, 4]])})
    assert capfd.readouterr().err == "x\\x1b: [1 2]\nx\\x1b: [3 4]\n"


def test_abort_stops_a_run_before_its_update(scaling):
    stop = scaling.builder.addInputTensor("INT32", [], "stop")
    scaling.builder.aiGraphcore.abort([stop])
    runner = scaling.train()
    with pytest.raises(popart.poplar_runtime_error, match="aborted"):
        runner.run(x=scaling.x, stop=np.int32(1))
    np.testing.assert_array_equal(runner.weight("w"), scaling.w)
    runner.run(x=scaling.x, stop=np.int32(0))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_copyvarupdate_counts_even_with_constant_weights(builder, start, dtype):
    count = builder.addInitializedInputTensor(np.zeros(1, dtype))
    following = builder.aiOnnx.add([count, builder.aiOnnx.constant(np.ones(1, dtype))])
    builder.aiGraphcore.copyvarupdate([count, following])
    assert start(builder, [following], batches=3).run()[following].tolist() == [[1], [2], [3]]


def test_atan2_has_a_finite_gradient_at_the_origin(builder, start):
    y, x = (builder.addInitializedInputTensor(np.float32([0, n])) for n in (1, 2))
    loss = builder.aiOnnx.reducesum([builder.aiGraphcore.atan2([y, x])])
    found = start(builder, ["Gradient___" + y], loss=loss).run()["Gradient___" + y]
    np.testing.assert_allclose(found, [0, 0.4])
