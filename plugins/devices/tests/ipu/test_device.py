from pathlib import Path

import numpy as np
import pytest

import popart

Error = popart.popart_exception
manager = popart.DeviceManager()


def test_a_model_is_a_toy_until_it_names_a_chip():
    assert manager.createIpuModelDevice({}).tilesPerIPU == 4
    assert manager.createSimDevice({"tilesPerIPU": "8"}).tilesPerIPU == 8
    assert manager.createIpuModelDevice({"chip": "gc2"}).tilesPerIPU == 1216
    assert manager.createOfflineIpuFromSystemString("ipu21:POD16", 2).ipuVersion == "ipu21"


@pytest.mark.parametrize(
    "keys", [{"chip": "mk3"}, {"chip": "bow", "ipuVersion": "ipu1"}, {"tilesPerIPU": 9999}]
)
def test_bad_keys_are_refused(keys):
    with pytest.raises(Error, match=str([*keys.values()][-1])):
        manager.createIpuModelDevice(keys)


def test_full_size_ipus_are_on_offer_and_say_so_once(caplog):
    popart.api.devices._say_simulated.cache_clear()
    offered = manager.enumerateDevices(numIpus=4)
    device = manager.acquireDeviceById(offered[1].id)
    assert (device.driverIds, device.tilesPerIPU, device.isAttached) == ([4, 5, 6, 7], 1472, True)
    assert manager.tryAcquireAvailableDevice(3) is None
    assert caplog.text.count("simulated") == 1


def test_only_a_toy_runs_what_does_not_fit(start, tmp_path):
    start(width=512, device=manager.createIpuModelDevice({})).prepareDevice()
    device = manager.acquireAvailableDevice(1, 4)
    session = start(width=512, device=device, engineOptions={"autoReport.directory": tmp_path})
    with pytest.raises(popart.OutOfMemoryException, match=r"(?s)tile \d of IPU 0.*weight") as error:
        session.prepareDevice()
    assert "does not fit" in error.value.getSummaryReport()
    assert "does not fit" in Path(error.value.getProfilePath()).read_text()


def test_cpu_has_no_profile(start):
    with pytest.raises(Error, match="createIpuModelDevice"):
        start(device=manager.createCpuDevice()).profile()


def test_float16_saturates():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT16", [5])
    y = builder.aiOnnx.add([x, x])
    flow, device = popart.DataFlow(2, [y]), manager.createIpuModelDevice({})
    session = popart.InferenceSession(builder.getModelProto(), flow, device)
    anchors, data = session.initAnchorArrays(), [[4e4, -4e4, 3, -np.inf, np.nan]] * 2
    session.run(popart.PyStepIO({x: np.array(data, np.float16)}, anchors))
    np.testing.assert_array_equal(anchors[y], [[65504, -65504, 6, -np.inf, np.nan]] * 2)


def test_stochastic_rounding_is_unbiased():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [20_000])
    y = builder.aiOnnx.cast([x], "FLOAT16")
    session = popart.InferenceSession(
        builder.getModelProto(),
        popart.DataFlow(1, [y]),
        manager.createIpuModelDevice({}),
        userOptions=popart.SessionOptions(enableStochasticRounding=True),
    )
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({x: np.full(20_000, 1024.25, np.float32)}, anchors))
    assert set(anchors[y].tolist()) == {1024, 1025}
    assert anchors[y].astype(float).mean() == pytest.approx(1024.25, abs=0.015)
