"""`popart.testing`: checks for the authors of plugins. Each raises `AssertionError`."""

from popart_tools.testing.checks import check_op, check_pattern, usable_devices
from popart_tools.testing.device_suite import DeviceSuite

__all__ = ["DeviceSuite", "check_op", "check_pattern", "usable_devices"]
