"""What the `cpu` device fuses, what it never stores, and that state survives a failed run."""

import numpy as np
import pytest

import popart
from popart import array as xp
from popart import primitives as p
from popart.array import pull_back, trace_function
from popart_devices.cpu.expressions import Storage
from popart_devices.cpu.scheduling.stages import Stage, plan
from popart_devices.cpu.target import host_target


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def temporaries(statements):
    stored = {access.buffer for nest in statements for access in getattr(nest, "writes", ())}
    return [buffer.size for buffer in stored if buffer.storage is Storage.TEMPORARY]


def test_bias_and_activation_are_a_contractions_epilogue(compiled):
    def layer(x, w, b):
        y = x @ w.T + b
        return [y * (1 + xp.erf(y / 2**0.5)) / 2]

    [nest] = compiled(layer, [normal(40, 30), normal(64, 30), normal(64)]).statements
    assert nest.product


def test_the_update_is_the_weight_gradients_epilogue_and_in_place(compiled, agree):
    def step(w, velocity, x, dy):
        velocity = 0.9 * velocity + x.T @ dy
        return [w - 0.1 * velocity, velocity, dy @ w.T]

    arguments = step, [normal(20, 48), normal(20, 64)], [normal(48, 64), normal(48, 64, seed=1)]
    statements = compiled(*arguments).statements
    assert [bool(nest.product) for nest in statements] == [True, True]
    assert not temporaries(statements)
    agree(*arguments, steps=3, tolerance=1e-6)


def test_views_copy_nothing(compiled):
    def shuffled(x):
        return [x.reshape(6, 4, 32).transpose(1, 0, 2).reshape(24, 32)[::-1, 16:][None] * 2]

    def regrouped(x):
        return [x.reshape(6, 4, 32).transpose(1, 0, 2).reshape(2, 12, 32)[1:, :, 16:] * 2]

    assert len(compiled(regrouped, [normal(24, 32)]).statements) == 1
    # No strides reverse an axis that was merged from two, so that takes one copy.
    assert len(compiled(shuffled, [normal(24, 32)]).statements) == 2


def test_the_passes_of_a_large_softmax_share_one_block_of_cache(compiled):
    def softmax(x):
        weights = xp.exp(x - x.max(1, keepdims=True))
        return [weights / weights.sum(1, keepdims=True)]

    x = normal(2048, 1000)
    program = compiled(softmax, [x], threads=2)
    [stage] = plan(program.statements, 2, host_target())
    assert isinstance(stage, Stage)
    assert len(stage.tasks) == 2
    assert program.device.temporary_bytes < x.nbytes / 10
    np.testing.assert_allclose(
        program(x)[0], np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5
    )


def test_an_embeddings_gradient_is_not_stored_densely(compiled, agree):
    def step(table, ids, dy):
        lookup = trace_function(lambda t, i: [xp.take(t, i)], [table.type, ids.type])
        return [table - pull_back(lookup, [table, ids], [dy], [True, False])[0]]

    arguments = step, [np.array([[3, 999], [3, -1], [0, 3]]), normal(3, 2, 24)], [normal(1000, 24)]
    assert max(temporaries(compiled(*arguments).statements)) <= 1000
    agree(*arguments, steps=2)


@pytest.mark.parametrize("threads", [1, 2])
def test_long_sums_do_not_drift(compiled, threads):
    x = np.full((500_000, 16), 0.1, np.float32)
    columns, total = compiled(lambda x: [x.sum(0), x.sum()], [x], threads=threads)(x)
    np.testing.assert_allclose([*columns, total / 16], 500_000 * float(x[0, 0]), rtol=3e-5)


def test_normalising_over_a_long_axis(agree):
    def centred(x):
        return [x - x.mean(1, keepdims=True)]

    agree(centred, [normal(16, 50_176)], tolerance=1e-6, threads=2)


@pytest.mark.parametrize(
    ("use", "bad", "message"),
    [
        (lambda x, i: xp.take(x, i), 5, r"needs indices in \[-5, 5\), got 5"),
        (lambda x, i: xp.take(x, i), -(2**62), r"got -4611686018427387904"),
        (lambda x, i: xp.put_along_axis(x, i, x[:2], 0), 7, r"needs indices in \[-5, 5\), got 7"),
        (lambda x, i: xp.divide(10, i), 0, "divisor other than zero, got 0"),
        (lambda x, i: xp.fmod(10, i), 0, "divisor other than zero, got 0"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_failed_check_writes_no_state(compiled, device, use, bad, message):
    weight, good = normal(5), np.array([1, 2])
    program = compiled(lambda w, i: [w + 1, use(w, i)], [good], [weight], device=device)
    with pytest.raises(popart.popart_exception, match=message):
        program(np.array([1, bad]))
    np.testing.assert_array_equal(program.state[0], weight)
    program(good)
    np.testing.assert_array_equal(program.state[0], weight + 1)


@pytest.mark.parametrize(
    "dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64]
)
def test_integer_arithmetic_is_total(agree, dtype):
    limits = np.iinfo(dtype)
    values = [limits.min, limits.max, 0, 1, 2, 7, 31, 64, 65, *([-1, -7] if limits.min else [])]
    x, y = (np.ravel(each) for each in np.meshgrid(*[np.array(values, dtype)] * 2))
    binary = [
        p.ADD,
        p.MULTIPLY,
        p.DIVIDE,
        p.REMAINDER,
        p.SHIFT_LEFT,
        p.SHIFT_RIGHT,
        p.MAXIMUM,
        p.LESS,
    ]
    agree(
        lambda x, y: [*(xp.bind(each, x, y) for each in binary), abs(x), -x, ~x, xp.sign(x)], [x, y]
    )


def test_conversions_and_comparisons_at_extremes(agree):
    values = [
        np.nan,
        np.inf,
        3e38,
        2.0**63,
        2.0**31,
        65520,
        300.7,
        2.5,
        1.00390625,
        0.5,
        1e-7,
        1e-42,
        0,
    ]
    x = np.array([*values, *np.negative(values)], np.float32)
    types = [np.bool_, np.uint8, np.int8, np.int32, np.uint32, np.int64, np.uint64, np.float64]
    halves = [popart.plugin.FLOAT16, popart.plugin.BFLOAT16]

    def function(x):
        pairs = [xp.maximum(x, x[:, None]), xp.minimum(x, 1), x <= x[:, None], x != x[:, None]]
        rounded = [xp.floor(x), xp.ceil(x), xp.rint(x), xp.sign(x), x[1:].max(), x.min()]
        return [
            *map(x.astype, types),
            *(x.astype(t).astype(x.dtype) for t in halves),
            *pairs,
            *rounded,
        ]

    agree(function, [x])


def test_a_host_call_runs_between_kernels_and_its_error_loses_nothing(compiled):
    def cubed(x):
        if x[0] < 0:
            raise ValueError("negative")
        return x**3

    def step(w, x):
        return [w + xp.host_call(cubed, [x + 1], [x.type])[0]]

    x = np.arange(4, dtype=np.float32)
    program = compiled(step, [x], [np.zeros_like(x)])
    program(x)
    with pytest.raises(popart.popart_exception, match="cubed: ValueError: negative"):
        program(x - 5)
    np.testing.assert_array_equal(program.state[0], [1, 8, 27, 64])


def test_the_profile_accounts_for_a_products_arithmetic(compiled):
    x, w = normal(64, 32), normal(32, 48)
    program = compiled(lambda x, w: [x @ w], [x, w])
    with popart.KernelProfile() as profile:
        program(x, w)
        program(x, w)
    program(x, w)
    [kernel] = profile.kernels
    assert kernel.flops == 2 * 64 * 32 * 48
    assert kernel.bytes == 4 * (64 * 32 + 32 * 48 + 64 * 48)
    assert kernel.seconds > 0
    assert "contract 64x48 over 32" in str(profile)


def test_programs_share_a_large_constant_and_make_no_wider_copy_of_it(compiled):
    table = np.arange(200 * 100).reshape(200, 100).astype(np.uint8)

    def product(x):
        return [x @ xp.asarray(table).T.astype(np.float32)]

    first = compiled(product, [normal(3, 100)])
    second = first.device.compile(compiled(product, [normal(5, 100)]).step)
    [constant] = first.executable.table.lasting
    assert constant.nbytes == table.nbytes
    assert second.table.lasting == {constant}
