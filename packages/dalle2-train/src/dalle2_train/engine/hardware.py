"""The device, the precision and the Accelerator that carries them."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator, PartialState

from diffusion_core.errors import InputError

from .config import Precision

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SHARDING = ("FSDP", "DEEPSPEED", "MEGATRON_LM")


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bf16 itself; emulation is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return False


def half_precision(device: torch.device) -> Precision:
    """What the predecessor's `amp` means: bf16, or fp16 on a GPU without it."""
    return "fp16" if device.type == "cuda" and not has_fast_bf16(device) else "bf16"


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The dtype of matrix products under one of our precisions, or Accelerate's `no`."""
    if precision == "auto":
        return torch.bfloat16 if has_fast_bf16(device) else torch.float32
    if precision == "no":
        return torch.float32
    if precision not in _DTYPES:
        raise InputError(f"Unknown precision {precision!r}. Use auto, fp32, bf16 or fp16.")
    return _DTYPES[precision]


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def plain_device(device: torch.device | str) -> torch.device:
    """Accelerate calls the CPU of a distributed job `cpu:0`, which safetensors refuses."""
    device = torch.device(device)
    return torch.device("cpu") if device.type == "cpu" else device


def launched() -> bool:
    """Whether this process is one of several."""
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


class _OwnAccelerator(Accelerator):
    """Has a device and a precision of its own, for the reason in `engine.py`."""

    _device: torch.device | None = None
    _dtype = torch.float32

    @property
    def device(self) -> torch.device:
        return plain_device(self._device or self.state.device)

    @property
    def mixed_precision(self) -> str:
        return {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(self._dtype, "no")

    def autocast(self, autocast_handler: Any = None) -> AbstractContextManager[Any]:
        return autocast(self.device, self._dtype)


def make_accelerator(
    precision: Precision = "auto", device: torch.device | str | None = None, **options: Any
) -> Accelerator:
    """An Accelerator for this process, alone or under `torchrun` or `accelerate launch`, on CPUs too."""
    wanted = None if device is None else _usable(device)
    if launched() and not PartialState._shared_state:
        # Without this flag, each CPU process believes that it is the only one.
        gpus = torch.cuda.is_available() or torch.xpu.is_available()
        options.setdefault("cpu", wanted.type == "cpu" if wanted else not gpus)
    accelerator = _OwnAccelerator(**options)
    if launched() and accelerator.num_processes == 1:
        raise InputError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but this process has joined no others. "
            "Start it with torchrun, which also sets LOCAL_RANK, or unset WORLD_SIZE."
        )
    if wanted and launched() and wanted.type != "cpu":
        if wanted.index is not None and wanted != accelerator.device:
            raise InputError(f"Each process gets a GPU of its own: ask for {wanted.type!r}, not '{wanted}'.")
    elif wanted:
        accelerator._device = wanted
        if wanted.type == "cuda" and wanted.index is not None:
            torch.cuda.set_device(wanted)
    accelerator._dtype = compute_dtype(precision, accelerator.device)
    return accelerator


def check_accelerator(accelerator: Accelerator) -> None:
    """Refuses settings that the engine would otherwise pass over in silence."""
    asked = (os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() for plugin in _SHARDING)
    if accelerator.distributed_type.value in _SHARDING or "true" in asked:
        raise InputError("Sharded training is not supported. Launch without FSDP, DeepSpeed or Megatron.")
    if accelerator.gradient_accumulation_steps != 1:
        raise InputError("Accelerate's gradient_accumulation_steps is not read. Set max_batch_size instead.")


def _usable(device: torch.device | str) -> torch.device:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:120]
        raise InputError(
            f"The device '{device}' cannot be used here ({cause}). Name another, such as cpu."
        ) from error
    return plain_device(device)
