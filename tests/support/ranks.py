"""Runs a test's function in several processes that form a gloo group."""

import os

import torch


def _run_rank(rank, function, count, store, arguments):
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=count)
    function(rank, *arguments)
    torch.distributed.barrier()
    # DDP and FSDP keep the group, and so its threads, alive. One of those that is still releasing
    # a tensor while Python shuts down would abort the process.
    os._exit(0)


def run_ranks(function, count, store, *arguments):
    """Calls function(rank, *arguments) in each process, and raises if it does in any."""
    torch.multiprocessing.spawn(_run_rank, (function, count, store, arguments), nprocs=count)
