"""The benchmarks' tables, and how a run gets into the manual."""

import importlib
import shutil

import pytest

from support.checkout import ROOT


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("report")


def test_the_manuals_tables_are_those_of_the_stored_results(report):
    for page in report.PAGES:
        text = page.read_text("utf-8")
        assert report.filled(text, report.stored()) == text
        assert "Not measured." not in text


def test_publishing_a_machine_keeps_the_others(report, monkeypatch, tmp_path):
    monkeypatch.setattr(report, "RESULTS", shutil.copytree(report.RESULTS, tmp_path / "results"))
    monkeypatch.setattr(report, "PAGES", [page := tmp_path / "page.md"])
    monkeypatch.setattr(report, "PLOT", tmp_path / "plot.svg")
    page.write_text("<!-- machines --><!-- end -->")
    before = report.stored()
    new = before[0] | {"machine": before[0]["machine"] | {"name": "New (2)", "date": "2100-01-01"}}
    report.publish(new)
    assert report.stored() == [new, *before]
    assert all(run["machine"]["name"] in page.read_text("utf-8") for run in report.stored())


def test_every_target_is_measured_by_the_latest_run(report):
    targets, rows = importlib.import_module("targets"), report.stored()[0]["rows"]
    of_the_vision_layer = sum(row["table"].startswith("vision") for row in rows)
    assert len(list(targets.target_lines(rows))) == len(targets.TARGETS) + of_the_vision_layer


@pytest.mark.usefixtures("report")
def test_a_replay_is_compared_with_the_references_replay():
    def timed(ms, **more):
        return {"quartiles_ms": [ms] * 3, "gflop": 1, **more}

    contenders = {
        "cuda, bfloat16": timed(2, peak_mb=7),
        "reference, bfloat16": timed(40, peak_mb=9),
        "cuda, bfloat16, graph": timed(1),
        "reference, bfloat16, graph": timed(5),
    }
    row = {"row": "op", "contenders": contenders, "ceiling_gflops": {"bfloat16": 2000}}
    lines = importlib.import_module("tables").op_lines(row)
    assert [(n["backend"], n["ratio"], n["MB"], n["of the ceiling"]) for n in lines] == [
        ("cuda, bfloat16", "20.0", "7", "25%"),
        ("cuda, bfloat16, graph", "5.0", "", "50%"),
    ]
