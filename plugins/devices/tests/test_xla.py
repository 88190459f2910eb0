"""What is particular to the `xla` device. The conformance suite covers the rest."""

import jax
import numpy as np
import pytest

import popart
from benchmarks.contenders import TOLERANCE, disagreement
from benchmarks.workloads import WORKLOADS
from popart.plugin import registry


@pytest.mark.parametrize("name", ["mlp-small", "cnn-mnist", "transformer", "lstm", "recommender"])
def test_losses_match_the_cpu_device(name):
    batches = WORKLOADS[name].batches(4)
    ours, theirs = (WORKLOADS[name].trainer_step(device) for device in ("xla", "cpu"))
    assert disagreement(list(map(ours, batches)), list(map(theirs, batches))) <= TOLERANCE


def test_state_is_donated_and_the_users_jax_is_left_alone(compiled):
    step = compiled(lambda w, x: [w + x], [np.ones(64)], [np.ones(64)], device="xla")
    step(np.ones(64))
    before = step.device._runtime.state["state0"]
    step(np.ones(64))
    assert before.is_deleted()
    np.testing.assert_array_equal(step.state[0], np.full(64, 3.0), strict=True)
    assert jax.numpy.asarray(1.0).dtype == np.float32


@pytest.mark.parametrize("tf32", [False, True])
def test_products_ask_for_full_precision_unless_told_otherwise(compiled, tf32):
    step = compiled(lambda x: [x @ x], [np.ones((32, 32), "f")], device="xla", tf32=tf32)
    assert ("{highest,highest}" in step.executable._compiled.as_text()) != tf32


def test_an_absent_platform_is_refused():
    with pytest.raises(popart.popart_exception, match=r"device 'xla'.*abacus"):
        registry.device("xla", platform="abacus")
