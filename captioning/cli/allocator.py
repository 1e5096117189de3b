"""Makes glibc keep the memory that a command frees, since the system clears every fresh page."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_MAX_KEPT_BYTES = 1 << 30
_MAX_BLOCK_BYTES = 32 << 20  # the most that glibc accepts. Larger blocks still go back at once


def keep_freed_memory() -> None:
    """Changes the whole process, so only the command line calls it, and never the library."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MAX_BLOCK_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _MAX_KEPT_BYTES)
