"""The project works as users install it: away from the checkout, and with its extension built."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
CLASSIFIER = """
<ir_version: 8, opset_import: ["" : 17]>
classifier (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {0, 1, 1, 0}> { y = MatMul(x, w) }
"""


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of what git would publish, so that no stale build product can help."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "source" / name)
    return tmp_path / "source"


def wheel(source):
    # With neither --sdist nor --wheel, this builds the sdist and then the wheel from that.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "../dist", cwd=source)
    [path] = (source.parent / "dist").glob("*.whl")
    return path


def git_url(source):
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.com"
    run(*git, "init", cwd=source)
    run(*git, "add", ".", cwd=source)
    run(*git, "commit", "--no-gpg-sign", "--message", "Snapshot", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_popart_train_works_when_installed_from(package, source, tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    # Python does not follow the .pth files in a folder that a .pth file adds. So the dependencies
    # are seen, but the editable installation is not.
    [packages] = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python = home / "bin" / "python"
    options = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"
    run(python, "-m", "pip", "install", *options, package(source), cwd=tmp_path)
    example = shutil.move(source / "examples" / "popart-acme", tmp_path)
    shutil.rmtree(source)
    where = run(python, "-c", "import popart; print(popart.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(home)

    x = np.random.default_rng(0).standard_normal((64, 2), np.float32)
    np.savez(tmp_path / "data.npz", x=x, labels=x.argmax(1))
    onnx.save(onnx.parser.parse_model(CLASSIFIER), tmp_path / "model.onnx")
    arguments = "train model.onnx data.npz --loss cross_entropy --epochs 20 --lr 0.1 -o tuned.onnx"
    run(home / "bin" / "popart", *arguments.split(" "), cwd=tmp_path)
    [y] = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"x": x})
    assert np.mean(y.argmax(1) == x.argmax(1)) > 0.95  # It began with every answer wrong.

    if package is wheel:
        run(python, "-m", "pip", "install", *options, example, cwd=tmp_path)
        assert "popart-acme" in run(home / "bin" / "popart", "plugins", cwd=tmp_path)
        run(python, "-m", "pytest", Path(example, "tests"), cwd=tmp_path)
