from setuptools import setup

setup(
    cffi_modules=[
        "plugins/devices/popart_devices/cpu/runtime/build_pool.py:ffi",
        "plugins/devices/popart_devices/ipu/simulator/build_simulator.py:ffi",
    ]
)
