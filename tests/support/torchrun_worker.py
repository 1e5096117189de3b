"""What each process under torchrun does for test_train_processes.py."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from gridlstm.captioning import Captioner, UserError, distributed
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.progress import logging_to_stderr
from gridlstm.captioning.training.start import resumed_run
from gridlstm.captioning.training.trainer import Trainer
from support.training import CPU, gradients, tiny_trainer

# Of 11 images, the last batch has one, which leaves the second process without any.
EXACT = {"dropout": 0.0, "batch_images": 5}
CASES = {"adaptive": 1, "bigrid": 2}  # and the micro-batches of each


def _save_gradients(folder, data):
    for preset, parts in CASES.items():
        trainer = tiny_trainer(folder / "unused", data, preset, micro_batches=parts, **EXACT)
        for step in range(trainer.steps_per_epoch):
            name = f"{preset}-{step}-{distributed.rank()}.safetensors"
            save_file(gradients(trainer, step)[0], folder / name)


def _train_and_list_decoded_rows(folder, data):
    decoded, decode_rows = [], Captioner.decode_rows

    def listing(self, data, rows, **options):
        decoded.extend(rows)
        return decode_rows(self, data, rows, **options)

    Captioner.decode_rows = listing
    tiny_trainer(folder / "exact", data, "concepts-lstm", epochs=1, **EXACT).train()
    Captioner.decode_rows = decode_rows
    return decoded


def _stop_and_resume(folder, data):
    """With dropout. Only the second process gets the signal."""
    tiny_trainer(folder / "whole", data, batch_images=4).train()
    trainer = tiny_trainer(folder / "stopped", data, batch_images=4)
    if distributed.rank() == 1:
        trainer.learner.optimizer.register_step_post_hook(
            lambda *_: os.kill(os.getpid(), signal.SIGTERM)
        )
    try:
        trainer.train()
    except SystemExit as stopped:
        Trainer(resumed_run(folder / "stopped", data, None), data, CPU).train()
        return stopped.code


def _refusal(folder, data):
    """Only the second process meets a NaN. The error's traceback holds the trainer."""
    trainer = tiny_trainer(folder / "diverged", data, batch_images=4)
    if distributed.rank() == 1:
        weight = next(trainer.model.parameters())
        weight.register_hook(lambda gradient: gradient * torch.nan)
    try:
        trainer.train()
    except UserError as error:
        return error


def _gloo_threads():
    """Their names, on Linux."""
    names = []
    for file in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # it has just ended
            names.append(file.read_text().strip())
    return [name for name in names if "gloo" in name]


def _gloo_threads_that_stay():
    """Linux may list a thread for a moment after it has been joined."""
    deadline = time.monotonic() + 5
    while _gloo_threads() and time.monotonic() < deadline:
        time.sleep(0.01)
    return _gloo_threads()


if __name__ == "__main__":
    torch.set_num_threads(1)
    folder = Path(sys.argv[1])
    data = Data(folder / "data")
    with logging_to_stderr(), distributed.process_group(CPU):
        _save_gradients(folder, data)
        report = {
            "decoded": _train_and_list_decoded_rows(folder, data),
            "status": _stop_and_resume(folder, data),
            "refusal": _refusal(folder, data),
            "threads in the group": _gloo_threads(),
        }
    report["threads after it"] = _gloo_threads_that_stay()
    (folder / f"report-{os.environ['RANK']}.json").write_text(json.dumps(report, default=str))
