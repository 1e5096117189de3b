"""Times contenders against each other."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch


def seconds(work: Callable[[], object], device: torch.device) -> float:
    started = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - started


def median_seconds(
    contenders: Mapping[str, Callable[[], object]], device: torch.device, rounds: int = 9
) -> dict[str, float]:
    """Times them in turns, so that a machine that slows down meanwhile slows them alike."""
    warmup = 2
    samples = [
        {name: seconds(work, device) for name, work in contenders.items()}
        for _ in range(warmup + rounds)
    ]
    return {
        name: statistics.median(sample[name] for sample in samples[warmup:]) for name in contenders
    }
