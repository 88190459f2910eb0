"""Every built-in device passes the suite that strangers' devices are given."""

import pytest

from popart import primitives as p
from popart.plugin import registry
from popart.testing import DeviceSuite
from popart_devices.reference import ReferenceDevice
from popart_tools.testing.device_suite import Compiled
from popart_tools.testing.programs import CASES


class TestReference(DeviceSuite):
    device = "reference"


class TestCpu(DeviceSuite):
    device = "cpu"


class TestXla(DeviceSuite):
    device = "xla"


def test_the_suite_holds_every_primitive_that_devices_meet():
    device = registry.device("reference")
    programs = [Compiled(device, case.function, case.inputs).program for case in CASES.values()]
    met = {equation.primitive for program in programs for equation in program.equations}
    every = {each for each in vars(p).values() if isinstance(each, p.Primitive)}
    # A check has a test of its own, and the other two end with differentiation.
    assert every - met == {p.CHECK, p.CUSTOM_GRADIENT, p.STOP_GRADIENT}


def test_the_suite_catches_a_device_that_keeps_the_callers_array(popart_register):
    class Careless(ReferenceDevice):
        name = "careless"

        def write(self, name, value):
            self._state[name] = value

    class Suite(DeviceSuite):
        device = "careless"

    popart_register(Careless)
    with pytest.raises(AssertionError, match="not equal"):
        Suite().test_state_is_copied_in_and_out()
