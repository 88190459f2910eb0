"""The thread pool, the kernel cache, and code for processors other than this one."""

import multiprocessing
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import popart
from popart import array as xp
from popart import primitives as p
from popart_devices.cpu.codegen import cache, compiler
from popart_devices.cpu.scheduling.stages import calls_in, plan
from popart_devices.cpu.target import Target

X = np.random.default_rng(0).standard_normal((300, 300), np.float32)


def layers(x):
    y = xp.tanh(x @ x.T)
    return [(y.T @ y).sum(0)]


def test_runs_repeat_bit_for_bit_from_any_number_of_callers(compiled):
    programs = [compiled(layers, [X], threads=3) for _ in range(4)]
    [expected] = programs[0](X)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda program: [program(X)[0] for _ in range(50)], programs):
            np.testing.assert_array_equal(results, [expected] * 50)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_run(compiled):
    program = compiled(layers, [X], threads=2)
    [expected] = program(X)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(program(X)[0], expected)
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("threads", ["0", "many", "100000"])
def test_a_bad_thread_count_is_refused(compiled, monkeypatch, threads):
    monkeypatch.setenv("POPART_THREADS", threads)
    with pytest.raises(popart.popart_exception, match=f"needs .*, got '?{threads}"):
        compiled(layers, [X])


def test_many_kernels_are_compiled_by_workers(compiled, monkeypatch, tmp_path):
    monkeypatch.setenv("POPART_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_kernel", None)
    results = compiled(lambda x: [x[:, :size] + 1 for size in range(1, 40)], [X], threads=2)(X)
    for size, result in enumerate(results, 1):
        np.testing.assert_array_equal(result, X[:, :size] + 1)


class TestCache:
    @pytest.fixture(autouse=True)
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.setenv("POPART_CACHE_DIR", str(tmp_path))
        return tmp_path / "kernels"

    @pytest.fixture
    def compilations(self, compiled, monkeypatch):
        """Builds the program, checks its result, and says how many kernels LLVM compiled."""
        seen, original = [], compiler.compile_kernel
        monkeypatch.setattr(compiler, "compile_kernel", lambda x: seen.append(x) or original(x))

        def build(**options):
            seen.clear()
            [result] = compiled(lambda x: [x + 1], [X], threads=1, **options)(X)
            np.testing.assert_array_equal(result, X + 1)
            return len(seen)

        return build

    def test_a_kernel_is_compiled_once_for_each_processor(self, compilations, folder):
        assert [compilations(lanes=n) for n in (4, 4, 8, 4)] == [1, 0, 1, 0]
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700

    @pytest.mark.parametrize(
        "damage",
        [lambda x: b"", lambda x: x[:-9], lambda x: x[:200] + bytes(b ^ 1 for b in x[200:])],
    )
    def test_a_damaged_entry_costs_a_recompile(self, compilations, folder, damage):
        compilations()
        [entry] = folder.iterdir()
        entry.write_bytes(damage(entry.read_bytes()))
        assert [compilations(), compilations()] == [1, 0]

    def test_a_folder_that_others_can_write_to_is_not_used(self, compilations, folder):
        compilations()
        folder.chmod(0o777)
        assert compilations() == 1

    def test_a_folder_that_cannot_be_made_costs_a_recompile(self, compilations, folder):
        folder.write_text("in the way")
        assert [compilations(), compilations()] == [1, 1]

    def test_old_entries_go_when_it_is_full(self, compilations, folder, monkeypatch):
        monkeypatch.setattr(cache, "_WRITES_BETWEEN_TRIMS", 1)
        monkeypatch.setattr(cache, "BYTE_LIMIT", 50_000)
        compilations(lanes=4)
        (folder / "old").write_bytes(np.random.default_rng(0).bytes(60_000))
        compilations(lanes=8)
        assert not (folder / "old").exists()
        assert compilations(lanes=8) == 0


@pytest.mark.parametrize(
    ("target", "machine"),
    [
        (Target("x86_64-unknown-linux-gnu", "x86-64", "", 16, 16), 62),
        (Target("x86_64-unknown-linux-gnu", "haswell", "", 32, 16), 62),
        (Target("x86_64-unknown-linux-gnu", "skylake-avx512", "", 64, 32), 62),
        (Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 16, 32), 183),
    ],
    ids=["sse2", "avx2", "avx512", "neon"],
)
def test_every_kind_of_kernel_compiles_for_other_processors(compiled, target, machine):
    geometry = p.Convolution((2, 5, 9, 9), (19, 5, 3, 3), (2, 2), (1, 1), ((1, 1), (1, 1)), 1)

    def function(x, w, at):
        y = xp.convolve(x, w, geometry)
        maths = xp.erf(y) + xp.sin(y) * xp.log1p(xp.exp(y)) ** y
        back = xp.convolve_transposed(maths.astype(np.float16).astype(x.dtype), w, geometry)
        return [
            back,
            xp.take(y, at, 3).max(1),
            xp.put_along_axis(y.sum((0, 2, 3)), at, w[:3, 0, 0, 0], 0),
        ]

    arrays = [
        np.zeros(geometry.input, np.float32),
        np.zeros(geometry.weight, np.float32),
        np.arange(3),
    ]
    kernels = {
        call.kernel for call in calls_in(plan(compiled(function, arrays).statements, 2, target))
    }
    assert any(kernel.nest.product for kernel in kernels)
    for kernel in kernels:
        code = compiler.compile_kernel(kernel)
        assert (code[:4], code[18]) == (b"\x7fELF", machine)
