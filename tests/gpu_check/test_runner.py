"""How the check shares its time and keeps its report, with stand-ins for the commands."""

import json
import os
import sys
from unittest import mock

import pytest

from gpu_check import plan, runner
from gpu_check.report import Report, Result, without_paths
from support.checkout import write_program


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs it on a clock of its own. `act(words)` gives a command's status and output."""
    clock = mock.Mock(now=0.0, limits=[])

    def run(act, *arguments):
        def run_with_limit(words, limit, *_):
            status, printed = act(" ".join(words))
            clock.limits.append(limit)
            clock.now += limit + 10 if status is None else 1  # a killed process may be stuck
            return status, printed

        monkeypatch.setattr(runner, "run_with_limit", run_with_limit)
        clock.status = runner.main([*arguments, "--out", str(tmp_path)], clock.now)
        results = json.loads((tmp_path / "report.json").read_bytes())["results"]
        return clock, {name: result["outcome"] for name, result in results.items()}

    monkeypatch.setattr(runner, "time", mock.Mock(monotonic=lambda: clock.now))
    monkeypatch.setattr(runner, "signal", mock.Mock())
    monkeypatch.setattr(plan, "SITE", tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", "")
    return run


def passes(_):
    return 0, "fine"


@pytest.mark.parametrize("parts", [[], ["all"], ["tests-triton"], ["memcheck", "racecheck"]])
def test_any_call_ends_within_nine_minutes_even_if_everything_hangs(check, parts):
    clock, outcomes = check(lambda _: (None, ""), *parts)
    assert clock.now < 540
    assert clock.status == 1
    assert set(outcomes.values()) <= {"TIMED OUT", "NOT RUN"}
    assert {name.partition(":")[0] for name in outcomes} >= {"build", *parts} - {"all"}


@pytest.mark.parametrize("status", [None, 1, -11])
@pytest.mark.parametrize("culprit", ["targets.step cuda", "-m pytest", "training.fused"])
def test_a_hang_or_a_failure_hides_no_other_command(check, culprit, status):
    clock, outcomes = check(lambda words: (status if culprit in words else 0, ""))
    failures = [outcome for outcome in outcomes.values() if outcome != "passed"]
    assert (clock.status, failures) == (1, ["FAILED" if status else "TIMED OUT"])
    assert min(clock.limits) >= 45


def test_the_build_has_minutes_and_the_first_backend_goes_first(check):
    clock, outcomes = check(passes)
    limits = dict(zip(outcomes, clock.limits[1:], strict=True))
    assert limits["build: extensions"] > 240
    assert ["triton" in name for name in outcomes] == sorted("triton" in name for name in outcomes)


def test_a_check_that_is_stopped_leaves_a_whole_report(check, tmp_path):
    def act(words):
        if "-m pytest" in words:
            sys.exit(143)
        return 0, "figure: work | cuda | 2x"

    with pytest.raises(SystemExit):
        check(act)
    page = (tmp_path / "report.md").read_text("utf-8")
    for text in ("step, cuda | passed", "pytest | NOT RUN", "| work | cuda | 2x |"):
        assert text in page


def test_calls_add_to_the_report_until_the_machine_or_the_sources_change(check):
    check(passes, "timing")
    _, outcomes = check(lambda words: (int("racecheck" in words), "fine"), "racecheck")
    assert outcomes["timing: ops, cuda"] == "passed"
    assert outcomes["racecheck: small cases, cuda"] == "FAILED"
    assert "timing: ops, cuda" not in check(lambda _: (0, "another GPU"), "memcheck")[1]


def test_an_older_build_is_not_what_gets_checked(check):
    plan.SITE.mkdir()
    check(passes)
    assert not plan.SITE.exists()


@pytest.mark.parametrize(("parts", "status"), [([], 0), (["train"], 1)])
def test_missing_packages_fail_the_check_only_if_training_was_asked_for(
    check, monkeypatch, parts, status
):
    monkeypatch.setitem(sys.modules, "msgspec", None)
    clock, outcomes = check(passes, *parts)
    assert (clock.status, outcomes["train: fused, cuda"]) == (status, "NOT RUN")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("tests", "there is no part 'tests'"),
        ("--data=nowhere", "is not a folder from `gridlstm prepare`"),
        ("--backends=cudnn", "there is no fused backend 'cudnn'"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(check, capsys, argument, message):
    with pytest.raises(SystemExit):
        check(None, argument)
    assert message in capsys.readouterr().err


def test_the_sanitizer_watches_our_kernels_and_a_hazard_is_a_failure(tmp_path, monkeypatch):
    script = 'echo "$PYTORCH_NO_CUDA_MEMORY_CACHING $* in $PWD"; echo "RACECHECK SUMMARY: 1 hazard"'
    write_program(tmp_path / "compute-sanitizer", script)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    command = next(c for c in plan.commands(runner.parse([]), tmp_path) if c.part == "racecheck")
    outcome, printed, _ = runner.run(command, 60, {})
    assert outcome == "FAILED"
    for text in ("1 --tool racecheck", "kns=gridlstm", "ops.small cuda cuda", "in ./tests"):
        assert text in printed


def test_a_missing_program_is_a_failure_with_its_name():
    outcome, printed, _ = runner.run(plan.Command("", "", 1, ["no-such-sanitizer"], {}), 60, {})
    assert (outcome, "cannot run no-such-sanitizer" in printed) == ("FAILED", True)


def test_the_page_has_both_ends_of_a_long_output_and_the_record_all(tmp_path):
    lines = [f"line {number}." for number in range(1000)]
    Report(tmp_path, "").update({"tests": Result("FAILED", "\n".join(lines))})
    page, record = ((tmp_path / name).read_text("utf-8") for name in ("report.md", "report.json"))
    assert [lines[number] in page for number in (0, 500, 999)] == [True, False, True]
    assert lines[500] in record


def test_the_report_names_no_folder_of_the_user():
    text = f'File "{plan.ROOT}/x.py", {sys.prefix}/lib, /data/mine. /data/mine-2'
    expected = 'File "./x.py", <python>/lib, <data>. /data/mine-2'
    assert without_paths(text, {"/data/mine": "<data>", None: "<none>"}) == expected
