import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import popart
from popart_tools.cli import main


@pytest.fixture(autouse=True)
def _files(model, data, parse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(model)
    Path("notes.txt").write_text("These are my notes.")
    Path("tuned.onnx").write_text("an earlier result")
    graph = "(float[2] x) => (float[2] y) { t = Frobnicate(x) y = com.acme.Twiddle(t) }"
    onnx.save(parse(graph), "unknown.onnx")
    np.savez("data.npz", **data)
    np.savez("unlabelled.npz", x=data["x"])
    np.savez("unnamed.npz", *data.values())
    np.savez("narrow.npz", **data | {"x": data["x"][:, :3]})
    np.savez("from_one.npz", **data | {"labels": data["labels"] + 1})
    np.savez("pickled.npz", **data | {"labels": data["labels"].astype(object)})
    np.savez("escapes.npz", **data, **{"\x1b[2J\n": data["x"]})
    np.save("single.npy", data["x"])


def run(line):
    return main(["train", "-o", "tuned.onnx", *line.split()])


def test_trains_a_model_that_onnx_runtime_runs(data, capsys):
    assert run("model.onnx data.npz --loss cross_entropy --epochs 40 --lr 0.05") == 0
    [logits] = onnxruntime.InferenceSession("tuned.onnx").run(None, {"x": data["x"]})
    np.testing.assert_array_equal(logits.argmax(1), data["labels"])
    out, err = capsys.readouterr()
    assert "epoch 40/40  loss " in out
    assert err == ""


def test_options_reach_the_trainer(model, data, capsys):
    np.savez_compressed("doubles.npz", x=data["x"].astype(float), labels=data["labels"] * 1.0)
    options = "--optimizer sgd --learning-rate 0.2 --train *.weight --train 2.* --freeze 0.*"
    fitting = "--epochs 2 --batch-size 5 --seed 3 --validation data.npz --device cpu -v"
    assert run(f"model.onnx doubles.npz {options} {fitting}") == 0
    trainer = popart.Trainer(model, "cross_entropy", "sgd", 0.2, train="2.*", seed=3)
    history = trainer.fit(data, 2, 5, data)
    saved = onnx.load("tuned.onnx").graph.initializer
    np.testing.assert_equal({x.name: onnx.numpy_helper.to_array(x) for x in saved}, trainer.weights)
    out = capsys.readouterr().out
    assert f"validation accuracy {history[1]['validation_accuracy']:.2%}" in out
    assert "frozen  '0.weight': matches freeze='0.*'" in out


def test_a_share_is_held_out_and_not_trained_on(parse, capsys):
    graph = "(float[N, 4] x) => (float[N, 1] y) { y = MatMul(x, w) }"
    onnx.save(parse(graph, {"w": np.zeros((4, 1), "f")}), "lookup.onnx")
    np.savez("rows.npz", x=np.eye(4), labels=np.ones(4))
    assert run("lookup.onnx rows.npz --loss mse --validation 0.25") == 0
    [weight] = onnx.load("tuned.onnx").graph.initializer
    assert np.count_nonzero(onnx.numpy_helper.to_array(weight)) == 3
    assert "validation loss 1\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        ("notes.txt data.npz", ["'notes.txt'", "not an ONNX model"]),
        ("data.npz model.onnx", ["'data.npz'", "not an ONNX model"]),
        ("absent.onnx data.npz", ["'absent.onnx'", "cannot be read"]),
        ("unknown.onnx data.npz", ["'Frobnicate'", "'Twiddle'"]),
        ("model.onnx unlabelled.npz", ["missing input", "'labels'"]),
        ("model.onnx unnamed.npz", ["needs 'x'", "'arr_0'"]),
        ("model.onnx narrow.npz", ["'x' needs float32[batch, 4]", "3]"]),
        ("model.onnx from_one.npz", ["from 0 to 2", "got 3"]),
        ("model.onnx data.npz --validation from_one.npz", ["validation", "got 3"]),
        ("model.onnx data.npz --validation 1.5", ["validation share", "1.5"]),
        ("model.onnx pickled.npz", ["'pickled.npz'", "'labels' needs a plain array"]),
        ("model.onnx escapes.npz", [r"'\x1b[2J\n'"]),
        ("model.onnx single.npy", ["not an .npz file"]),
        ("model.onnx absent.npz", ["'absent.npz'", "cannot be read"]),
        ("model.onnx data.npz --lr 1e38 --batch-size 4", ["step ", "must be finite"]),
        ("model.onnx data.npz -o absent/tuned.onnx", ["cannot write 'absent/tuned.onnx'"]),
        ("model.onnx data.npz -o .", ["cannot write '.'"]),
        ("model.onnx data.npz -o data.npz", ["overwrite the data"]),
        ("model.onnx data.npz --history model.onnx", ["overwrite the model"]),
        ("model.onnx data.npz --checkpoint tuned.onnx", ["overwrite another"]),
        ("model.onnx data.npz --checkpoint notes.txt", ["'notes.txt' exists", "--resume"]),
        ("model.onnx data.npz --resume", ["--resume needs --checkpoint"]),
        ("model.onnx data.npz --plot loss.doc", [".png", "'loss.doc'"]),
        ("model.onnx data.npz --lora 0", ["rank", "got 0"]),
        ("model.onnx data.npz --label y", ["need a table"]),
        ("model.onnx data.npz --loss mse --loss l1", ["their own output"]),
    ],
)
def test_an_error_is_one_line_and_touches_no_file(line, parts, capsys):
    def files():
        return {path: path.read_bytes() for path in Path().iterdir()}

    before = files()
    assert run(line) == 1
    out, err = capsys.readouterr()
    [message] = err.splitlines()
    assert message.startswith("popart: error: ")
    assert [part for part in parts if part not in message] == []
    assert (out, files()) == ("", before)


def test_a_closed_pipe_does_not_lose_the_training():
    code = "from popart_tools.cli import main; exit(main())"
    command = [sys.executable, "-c", code, "train", "model.onnx", "data.npz", "-o", "tuned.onnx"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    onnx.checker.check_model("tuned.onnx")


def test_help_imports_nothing_heavy():
    code = "from popart_tools.cli import main; main(['train', '--help'])"
    command = [sys.executable, "-X", "importtime", "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "--epochs" in result.stdout
    assert imported & {"argparse", "numpy", "onnx", "llvmlite", "rich"} == {"argparse"}


def printed_json(line, capsys):
    assert main([*line.split(), "--json"]) == 0
    return [json.loads(each) for each in capsys.readouterr().out.splitlines()]


def test_history_and_plot_span_a_resumed_run(capsys):
    line = "train model.onnx data.npz -o tuned.onnx --validation data.npz --checkpoint state"
    line += " --resume --history history.csv --plot loss.png"
    epochs = [x for n in (1, 3) for x in printed_json(f"{line} --epochs {n}", capsys)]
    assert [each["epoch"] for each in epochs] == [1, 2, 3]
    rows = np.genfromtxt("history.csv", delimiter=",", names=True)
    assert [dict(zip(rows.dtype.names, row, strict=True)) for row in rows] == epochs
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("fixed", [False, True])
def test_run_agrees_with_onnx_runtime(export, net, data, fixed, capsys):
    [expected] = onnxruntime.InferenceSession("model.onnx").run(None, {"x": data["x"]})
    Path("other.onnx").write_bytes(export(net, data["x"][:4], fixed=fixed))
    [printed] = printed_json("run other.onnx data.npz -o out.npz", capsys)
    assert main(["run", "other.onnx", "data.npz", "-o", "out.csv", "--batch-size", "5"]) == 0
    table = np.loadtxt("out.csv", delimiter=",", skiprows=1)
    for result in (printed["y"], np.load("out.npz")["y"], table):
        np.testing.assert_allclose(result, expected, atol=1e-6)


def test_inspect_says_what_trains_and_what_is_unsupported(noisy_model, capsys):
    Path("noisy.onnx").write_bytes(noisy_model)
    [found] = printed_json("inspect noisy.onnx --freeze 0.*", capsys)
    assert found["inputs"] == {"x": "float32[batch, 4]"}
    assert set(found["trained"]) == {"1.weight", "1.bias", "3.weight", "3.bias"}
    assert found["frozen"]["1.running_mean"] == "a running statistic"
    assert main(["inspect", "model.onnx", "--lora", "2"]) == 0
    assert "would train: 4 tensors, 46 parameters" in capsys.readouterr().out
    [found] = printed_json("inspect unknown.onnx", capsys)
    assert found["unsupported"] == {"Frobnicate": 1, "com.acme:Twiddle": 1}
    assert "'Frobnicate'" in found["cannot_train"]


def test_lists_plugins(capsys):
    assert main(["plugins"]) == 0
    assert "adamw" in capsys.readouterr().out
    [statuses] = printed_json("plugins", capsys)
    assert {"cpu", "xla"} <= {x["name"] for x in statuses if x["kind"] == "devices"}
