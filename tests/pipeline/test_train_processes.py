"""Two processes under torchrun, through gloo on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from gridlstm.captioning.data.dataset import Data
from support import torchrun_worker
from support.accuracy import assert_close
from support.finetuning import finetuning_command
from support.torchrun_worker import CASES, EXACT
from support.training import (
    assert_same_run,
    command,
    generated_data,
    gradients,
    history,
    tiny_trainer,
    weights,
)


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    place = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    tests = Path(__file__).parents[1]
    variables = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tests), os.environ.get("PYTHONPATH")])),
    }
    done = subprocess.run(
        [*launcher, *place, *map(str, arguments)],
        env=os.environ | variables,
        cwd=tests,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_two_processes_do_what_one_does(tmp_path):
    """One test, since starting the processes takes most of its time."""
    data = generated_data(tmp_path / "data")
    done = torchrun("-m", torchrun_worker.__name__, tmp_path)
    reports = [json.loads((tmp_path / f"report-{rank}.json").read_text()) for rank in (0, 1)]

    for preset in CASES:
        alone = tiny_trainer(tmp_path / "unused", data, preset, **EXACT)
        for step, rank in [(step, rank) for step in range(3) for rank in (0, 1)]:
            together = load_file(tmp_path / f"{preset}-{step}-{rank}.safetensors")
            for name, gradient in gradients(alone, step)[0].items():
                assert_close(together[name], gradient, f"{name} of {preset} in step {step}")

    shares = [report["decoded"] for report in reports]
    assert [len(share) for share in shares] == [3, 2]
    assert sorted(shares[0] + shares[1]) == data.split("val")
    (epoch,) = tiny_trainer(tmp_path / "alone", data, "concepts-lstm", epochs=1, **EXACT).train()
    (shared,) = history(tmp_path / "exact")
    assert (shared["loss"], shared["cider"]) == pytest.approx((epoch.loss, epoch.cider), rel=1e-4)
    assert done.stderr.count("Training concepts-lstm") == done.stderr.count("Word detector: ") == 1

    assert [report["status"] for report in reports] == [143, 143]
    assert "Resuming in epoch 1, after 1 of its 3 steps" in done.stderr
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")
    assert all("diverged" in report["refusal"] for report in reports)

    for report in reports:  # a thread that outlives the group can abort the process as it exits
        assert report["threads in the group"] or sys.platform != "linux"
        assert report["threads after it"] == []


SCORES_BY_DETECTOR = """
from gridlstm.captioning import distributed
from gridlstm.captioning.cli import main
from gridlstm.captioning.training.trainer import Trainer

def difference(trainer):
    first, second = distributed.all_gather(trainer.model.detector.weight)
    return float((first - second).abs().sum())

Trainer._validate = difference
main()
"""


@pytest.mark.full
def test_every_process_scores_the_start_with_the_fitted_detector(small, tmp_path):
    source, run, script = (tmp_path / name for name in ("source", "run", "script.py"))
    tiny_trainer(source, small, "concepts-lstm", epochs=1, detector_words=4).train()
    script.write_text(SCORES_BY_DETECTOR)
    start = command(small, "concepts-lstm", epochs=1, detector_words=99)
    assert "Word detector: " in torchrun(script, *start, "--init", source, "--out", run).stderr
    assert [(epoch["epoch"], epoch["cider"]) for epoch in history(run)] == [(0, 0), (1, 0)]


@pytest.mark.full
def test_the_command_fine_tunes_and_is_self_critical_under_torchrun(scenes, tmp_path):
    finetune, run = finetuning_command(scenes, tmp_path), tmp_path / "run"
    phases = ("--set=finetune_from_epoch=2", "--set=self_critical_from_epoch=3", "--epochs=3")
    done = torchrun("-m", "gridlstm.captioning", *finetune, *phases, "--out", run)
    assert done.stdout.count("kept epoch") == 1
    assert "in 2 processes" in done.stderr
    assert "Warning" not in done.stderr
    first = Data(finetune[2]).backbone_state()["model.conv1.0.weight"]
    assert not weights(run)["backbone.model.conv1.0.weight"].equal(first)
