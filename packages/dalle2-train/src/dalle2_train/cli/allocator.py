"""The memory allocator's setting. It holds for the whole process, so only the command may change it."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # Options of glibc's mallopt.


def keep_freed_memory() -> None:
    """Make glibc keep the memory that a CPU step frees, or the next step pays a fault for every page.

    This does nothing if the user has set one of glibc's `MALLOC_` variables.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
