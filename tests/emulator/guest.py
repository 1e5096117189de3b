"""Serves a build of gridlstm._cpu from a Python under qemu. support/guest_kernels.py is the client.

It imports no torch, which takes minutes there. Python's threads stand in for torch's.
"""

import ctypes
import importlib.util
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

INDEX = ctypes.c_int64
WORK = ctypes.CFUNCTYPE(None, INDEX, INDEX, ctypes.c_void_p)
POOL = ThreadPoolExecutor(4)


@ctypes.CFUNCTYPE(ctypes.c_int32, INDEX, INDEX, INDEX, WORK, ctypes.c_void_p)
def parallel_for(begin, end, grain, work, context):
    list(POOL.map(lambda at: work(at, at + 1, context), range(begin, end)))
    return 0


def launch(builds, isa, dtype, name, threads, keywords, method, arguments, blocks):
    """An address arrives as (block, offset). Returns the launch's sizes, and the changed blocks."""
    buffers = {key: ctypes.create_string_buffer(len(block) + 64) for key, block in blocks.items()}
    starts = {key: -(-ctypes.addressof(buffer) // 64) * 64 for key, buffer in buffers.items()}
    for key, block in blocks.items():
        ctypes.memmove(starts[key], block, len(block))

    def own(value):
        # A call for the sizes brings no blocks, but those depend on which addresses are null.
        return starts.get(value[0], 64) + value[1] if isinstance(value, tuple) else value

    keywords = {key: own(value) for key, value in keywords.items()}
    prepared = getattr(builds[isa][dtype], name)(threads, **keywords)
    if method:
        getattr(prepared, method)(*map(own, arguments))
    after = {key: ctypes.string_at(starts[key], len(block)) for key, block in blocks.items()}
    changed = {key: block for key, block in after.items() if block != blocks[key]}
    return prepared.packed_size, prepared.workspace_size, changed


def answer(value):
    pickle.dump(value, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def main(path):
    extension = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location("_cpu", path)
    )
    extension.__spec__.loader.exec_module(extension)
    extension.set_parallel_for(ctypes.cast(parallel_for, ctypes.c_void_p).value)
    builds = extension.instruction_sets()
    answer({isa: list(dtypes) for isa, dtypes in builds.items()})
    while sys.stdin.buffer.peek(1):
        answer(launch(builds, *pickle.load(sys.stdin.buffer)))


if __name__ == "__main__":
    main(sys.argv[1])
