import csv
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import popart
from popart_tools.cli import main
from popart_tools.csv_files import Table

CLEAN = "a,b,Kind,c,d\n1.5,2,rose,0.25,-1\n0.5,1e-2,iris,3,4\n2.25,0,lily,-0.5,1\n"
X, LABELS = [[1.5, 2, 0.25, -1], [0.5, 0.01, 3, 4], [2.25, 0, -0.5, 1]], [2, 0, 1]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(autouse=True)
def _files(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(model)


def train(text, options="", model="model.onnx"):
    Path("data.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return main(f"train {model} data.csv --label Kind -o tuned.onnx {options}".split())


def saved_weights():
    return {
        x.name: onnx.numpy_helper.to_array(x) for x in onnx.load("tuned.onnx").graph.initializer
    }


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        EUROPEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n,,,,\n"),
        "Flowers, spring; north\n\n" + CLEAN,
        "Flowers;;;;\n" + EUROPEAN,
        CLEAN.replace("Kind", "KIND "),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        re.sub(r"(-?\d)\.(\d+)", r'"\1,\2"', CLEAN),
        "," + CLEAN.replace("\n", "\n7,", 3),
    ],
)
def test_a_file_as_people_save_it_trains_as_its_arrays_do(model, text):
    trainer = popart.Trainer(model, device="reference")
    trainer.fit({"x": np.array(X), "labels": np.array(LABELS)})
    assert train(text, "--device reference") == 0
    np.testing.assert_equal(saved_weights(), trainer.weights)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1e-2", ""), "row 3, column 'b' is empty"),
        ("Title\n\n" + CLEAN.replace("iris", ""), "row 5, column 'Kind' is empty"),
        (CLEAN.replace("1e-2", "n/a"), "row 3, column 'b' needs a finite number, got 'n/a'"),
        (CLEAN.replace("1e-2", "NaN"), "row 3, column 'b' needs a finite number"),
        (CLEAN.replace("rose", "1").replace("iris", "0"), "row 4, column 'Kind' needs a finite"),
        (CLEAN.replace("lily", "Rose"), "'Rose', 'rose' differ only in letter case"),
        (CLEAN + "0,0,daisy,0,0\n", "has 4 classes"),
        (CLEAN.replace("1e-2", "1,000"), "row 3 has '4' in column 6"),
        (
            EUROPEAN.replace("1e-2", "1.234,5"),
            "row 3, column 'b' needs a number with a decimal comma",
        ),
        ("a;b;Kind;c;d\n1,234;2;rose;3;4\n", "row 2, column 'a': in '1,234'"),
        (CLEAN.replace("Kind", "Kinds"), "did you mean 'Kinds'"),
        (CLEAN.replace("a,b", "a,A"), "has 'a' twice"),
        (CLEAN.replace("iris", '"iris'), "stray quote"),
        (CLEAN.replace("\n", ",7\n"), "needs float32[batch, 4], but there are 5 columns"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.splitlines()[0], "no example"),
        ("", "empty file"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause(text, message, capsys):
    assert train(text) == 1
    assert message in capsys.readouterr().err
    assert not Path("tuned.onnx").exists()


def test_the_tuned_model_knows_its_columns_and_classes(capsys):
    assert train(CLEAN.replace("\n", ",id\n"), "--ignore id --epochs 60 --lr 0.05") == 0
    assert "from 0: 'iris', 'lily', 'rose'" in capsys.readouterr().out
    Path("new.csv").write_text("D,note,c,b,a\n1,,-0.5,0,2.25\n-1,dry,0.25,2,1.5\n")
    assert main(["run", "tuned.onnx", "new.csv"]) == 0
    rows = csv.DictReader(capsys.readouterr().out.splitlines())
    assert [row["y_class"] for row in rows] == ["lily", "rose"]
    # Data that lacks a class keeps the numbering.
    assert train(CLEAN.replace("iris", "lily"), model="tuned.onnx") == 0
    assert "from 0: 'iris', 'lily', 'rose'" in capsys.readouterr().out


def test_inputs_and_outputs_each_take_their_own_column(parse):
    graph = "(float[N, 1] a, float[N, 1] b) => (float[N, 1] p, float[N, 1] q) "
    onnx.save(parse(graph + "{ p = Mul(a, v) q = Mul(b, w) }", {"v": [0], "w": [0]}), "two.onnx")
    Path("data.csv").write_text("q,b,p,a\n3,2,5,1\n")
    line = (
        "train two.onnx data.csv --loss p=mse --loss q=0.5*mse --optimizer sgd --lr 1 -o tuned.onnx"
    )
    assert main(line.split()) == 0
    assert saved_weights() == {"v": 2 * 5 * 1, "w": 0.5 * 2 * 3 * 2}


@settings(derandomize=True, max_examples=60, database=None, deadline=None)
@given(
    rows=st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 2), min_size=1),
    notation=st.sampled_from([",.", ";,", ";.", "\t,", "|."]),
)
def test_numbers_come_back_exactly(rows, notation):
    delimiter, decimal = notation
    lines = [delimiter.join(map(str, row)).replace(".", decimal) for row in ["xy", (0.5, 0), *rows]]
    table = Table("\n".join(lines).encode())
    np.testing.assert_array_equal(table.numbers(["x", "y"])[1:], rows)
