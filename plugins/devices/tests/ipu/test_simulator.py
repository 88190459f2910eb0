import subprocess
from pathlib import Path

import pytest

import popart
from popart_devices.ipu import simulator
from popart_devices.ipu.chips import CHIPS


def test_the_c_tests_pass_under_the_sanitizers(tmp_path):
    folder, binary = Path(simulator.__file__).parent, tmp_path / "test"
    flags = "-std=c11 -O1 -Wall -Wextra -fsanitize=address,undefined -fno-sanitize-recover=all"
    sources = Path(__file__).with_suffix(".c"), folder / "simulator.c"
    subprocess.run(["cc", *flags.split(), f"-I{folder}", *sources, "-o", binary], check=True)
    subprocess.run([binary], check=True)


def test_an_error_names_the_instruction():
    program = [simulator.Instruction(simulator.Kind.SUPERSTEP, ipu=3)]
    with pytest.raises(popart.popart_exception, match=r"out of range.*ipu=3"):
        simulator.simulate(CHIPS["bow"], 2, program)
