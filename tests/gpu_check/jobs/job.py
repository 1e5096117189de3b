"""What a job is given, and how it goes on after a failure."""

import contextlib
import traceback
from unittest import mock

import torch

import gridlstm
from gpu_check.report import FIGURE
from gridlstm._backends import select
from gridlstm._diagnostics import dtype_of, median_seconds, multiplies_bfloat16
from gridlstm.captioning.training import graphs
from support.emulation import Emulated
from support.tape import TapeRecorder


class Job:
    """One fused backend on one device. On the CPU it is a rehearsal, in which `cuda` is emulated.

    Attributes:
        quick: whether to take tiny sizes.
        graph: what a replay is called: "graph" on a GPU, and "tape" in a quick rehearsal. At the
            real sizes a tape takes too much memory, so there it is None.
        work: a folder that the jobs of one check share.
        data: a folder of prepared data, or None.
        failures: the titles of the attempts that failed.
    """

    def __init__(self, backend, device, quick=False, work=None, data=None):
        self.backend, self.device, self.quick = backend, torch.device(device), quick
        self.work, self.data, self.failures = work, data, []
        self.on_gpu = self.device.type == "cuda"
        self.graph = "graph" if self.on_gpu else "tape" if quick else None

    @property
    def precision(self):
        """bfloat16, unless the hardware that runs the kernels lacks it, as a T4 does."""
        is_emulated = not self.on_gpu and self.backend != "cpu"
        if is_emulated or multiplies_bfloat16(self.backend, self.device):
            return "bfloat16"
        return "float16" if self.on_gpu else "float32"

    @property
    def dtype(self):
        return dtype_of(self.precision)

    @contextlib.contextmanager
    def set_up(self):
        """Raises unless the backend can run on the device."""
        torch.manual_seed(0)
        torch.backends.cuda.matmul.allow_tf32 = False  # whatever the environment has set
        with contextlib.ExitStack() as stack:
            if self.graph == "tape":
                stack.enter_context(mock.patch.object(graphs, "Recorder", TapeRecorder))
            if self.backend == "cuda" and not self.on_gpu:
                stack.enter_context(Emulated().available())
                select.KERNELS["cuda"].why_unusable = lambda device: None  # as `train` asks it
            gridlstm.resolve_backend(self.backend, torch.zeros(1, device=self.device).device)
            yield self

    @contextlib.contextmanager
    def attempt(self, title):
        """An exception in here is printed and counted, and the job goes on after the block."""
        try:
            yield
        except Exception:
            self.failures.append(title)
            print(f"FAILED: {title}\n{traceback.format_exc()}")

    def passes(self, title, check):
        with self.attempt(title):
            check()
            return True
        return False

    def time(self, title, works):
        """The median seconds of those that run, by name. They take turns."""
        running = {name: w for name, w in works.items() if self.passes(f"{title}: {name}", w)}
        return median_seconds(running, self.device, rounds=1 if self.quick else 9)


def print_figure(work, contender, measured):
    """For the table at the top of the report."""
    print(f"{FIGURE}{work} | {contender} | {measured}")
