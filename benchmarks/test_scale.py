"""How long `train` takes to reach its first step, and its memory, on data of COCO's size."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.training import generated_data

COCO = (113_287, 5_000, 5_000)  # the Karpathy splits; 616,435 captions at five an image
TRAININGS = {
    "bigrid": ("--model=bigrid",),
    "adaptive, self-critical": ("--model=adaptive", "--set=self_critical_from_epoch=1"),
}
# The peak resident size counts the mapped files too, so it is a bound on the program's own memory.
UNTIL_THE_FIRST_STEP = r"""
import json, os, re, sys, time
import torch._dynamo  # an optimizer would import it later
from torch.optim.optimizer import register_optimizer_step_post_hook
from gridlstm.captioning.cli import main

def used():
    peak = re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1]
    return {"cpu_seconds": time.process_time(), "megabytes": int(peak) * 1024 / 1e6}

def report(*_):
    print(json.dumps([imported, used()]), flush=True)
    os._exit(0)

imported = used()
register_optimizer_step_post_hook(report)
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def generate(divisor):
        folder = tmp_path_factory.mktemp("coco") / "data"
        sizes = [size // divisor for size in COCO]
        return generated_data(folder, sizes, 10_000, captions=(5, 5), lengths=(7, 14)).folder

    return {"a tenth": generate(10), "whole": generate(1)}


def first_step(data, out, options):
    command = [sys.executable, "-c", UNTIL_THE_FIRST_STEP, "train", "--device=cpu", "--epochs=1"]
    began = time.perf_counter()
    done = subprocess.run(
        [*command, "--data", data, "--out", out, *options], capture_output=True, text=True, cwd=data
    )
    seconds = time.perf_counter() - began
    assert done.returncode == 0, done.stderr
    imported, total = json.loads(done.stdout)
    after_imports = {f"{key} after imports": total[key] - imported[key] for key in total}
    return {"seconds": seconds, **total, **after_imports}


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it reads Linux's /proc")
@pytest.mark.parametrize("training", TRAININGS)
def test_the_first_step_comes_soon_and_in_little_memory(folders, tmp_path, capsys, training):
    tenth, whole = (
        first_step(data, tmp_path / size, TRAININGS[training]) for size, data in folders.items()
    )
    with capsys.disabled():
        print(f"\n{training:<28}{'a tenth':>10}{'whole':>10}{'ratio':>8}")
        for key in whole:
            print(f"{key:<28}{tenth[key]:>10.1f}{whole[key]:>10.1f}{whole[key] / tenth[key]:>8.1f}")
    assert whole["seconds"] < 30
    assert whole["megabytes"] < 2000
    assert all(whole[key] <= 10 * tenth[key] for key in whole)
