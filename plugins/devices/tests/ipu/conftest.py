import numpy as np
import pytest

import popart


@pytest.fixture
def start():
    """A session for a stack of dense layers, which are dealt out in order to the IPUs."""

    def start(
        layers=4, batch=64, width=128, *, ipus=1, device=None, train=False, dtype=np.float32,
        name="weight", batches=1, **options,
    ):  # fmt: skip
        builder = popart.Builder()
        x = builder.addInputTensor(popart.TensorInfo(np.dtype(dtype), [batch, width]))
        for layer in range(layers):
            with builder.virtualGraph(layer * ipus // layers):
                weight = builder.addInitializedInputTensor(np.zeros((width, width), dtype), name)
                x = builder.aiOnnx.tanh([builder.aiOnnx.matmul([x, weight], name)])
                if train and layer == layers - 1:
                    x = builder.aiGraphcore.l1loss([x], 1.0)
        if ipus > 1:
            options["virtualGraphMode"] = popart.VirtualGraphMode.Manual
        count = ipus * options.get("replicatedGraphCount", 1)
        manager = popart.DeviceManager()
        device = device or manager.createIpuModelDevice({"chip": "bow", "numIPUs": count})
        common = builder.getModelProto(), popart.DataFlow(batches, [x])
        chosen = popart.SessionOptions(**options)
        if train:
            return popart.TrainingSession(*common, x, popart.Adam({}), device, userOptions=chosen)
        return popart.InferenceSession(*common, device, userOptions=chosen)

    return start


@pytest.fixture
def pipeline(start):
    def pipeline(count, **options):
        accumulation = {"enableGradientAccumulation": True, "accumulationFactor": count}
        return start(ipus=4, train=True, enablePipelining=True, **accumulation, **options)

    return pipeline
