import json
import shutil
import subprocess
from html import escape
from itertools import pairwise

import pytest

HOSTILE = "<img src=x onerror=document.body.remove()><script>document.body.remove()</script>\x1b[2J"


def test_names_stay_text(pipeline, tmp_path):
    session = pipeline(8, name=HOSTILE)
    session.profile().save_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "<img" not in page
    assert "<script>" in session.getSummaryReport()
    assert "\x1b" not in session.getSummaryReport()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_every_section(pipeline, tmp_path):
    pipeline(8, name=HOSTILE).profile().save_html(path := tmp_path / "report.html")
    flags = "headless no-sandbox disable-gpu disable-background-networking no-first-run dump-dom"
    flags += " disable-component-update disable-sync"
    command = ["chromium", *(f"--{x}" for x in flags.split()), f"--user-data-dir={tmp_path}"]
    dom = subprocess.check_output([*command, path.as_uri()], text=True, timeout=120)
    assert dom.count("<svg") == 4 + 4 + 1
    assert escape(HOSTILE[:42]) in dom
    assert "<img" not in dom
    for words in ("stage 6, micro-batch 7", "MatMulGrad", "No measurement of hardware backs"):
        assert words in dom


def test_a_trace_has_every_stage_and_no_overlaps(pipeline, tmp_path):
    pipeline(8).profile().save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [each for each in events if each["ph"] == "X"]
    assert sum(each["args"].get("repeats", 0) for each in spans) == 7 * 8
    ordered = sorted((x["pid"], x["tid"], x["ts"], x["dur"]) for x in spans)
    for before, after in pairwise(ordered):
        assert before[:2] != after[:2] or before[2] + before[3] <= after[2] + 1e-6
