"""What makes work on a CPU fast."""

import ctypes
import os
import platform

import torch
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # Options of glibc's mallopt.


def onednn_applies(x: Tensor, weight: Tensor) -> bool:
    """Whether this is eager fp32 work on a CPU, with oneDNN at hand and switched on."""
    return (
        not torch.compiler.is_compiling()
        and _HAS_ONEDNN
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


def keep_freed_memory() -> None:
    """Have glibc keep what a step frees, as torch does on a GPU, or each step pays a fault for every page.

    It holds for the rest of the process, unless the user has set one of glibc's `MALLOC_` variables.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
