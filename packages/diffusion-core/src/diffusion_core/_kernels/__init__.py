"""Faster forms of torch's layers on a CPU, and the conditions under which they may replace torch's own."""

import torch
from torch import Tensor, nn
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def kernels_apply(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary CPU tensors, and nothing traces or transforms the operations on them."""
    return not (
        torch.compiler.is_compiling()
        or any(x is not None and not _is_ordinary(x) for x in tensors)
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()  # A mode such as make_fx or a FLOP counter.
        or forward_ad._current_level >= 0
    )


def _is_ordinary(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.is_cpu and not is_legacy_batchedtensor(x)


def onednn_applies(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the kernels apply, the work is in fp32, and oneDNN is present and switched on."""
    return (
        kernels_apply(x, weight, bias)
        and _HAS_ONEDNN
        and x.dtype == weight.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )
