from popart_tools.testing import DeviceSuite as DeviceSuite
from popart_tools.testing import check_op as check_op
from popart_tools.testing import check_pattern as check_pattern
from popart_tools.testing import usable_devices as usable_devices
