"""Where and how a model is computed: the processes, the device, the precision and the compiler.

Accelerate finds the processes and their devices, and reads the settings of `accelerate launch`. But the first
Accelerator of a process fixes the device, precision and compiler of all later ones, while each trainer and
each run needs its own. A `Runtime` therefore holds these three beside the Accelerator.
"""

import math
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.state import is_initialized
from accelerate.utils import DynamoBackend, TorchDynamoPlugin

from diffusion_core.errors import InputError

from .config import Precision
from .launcher import is_on, launched, neighbours, without_fsdp
from .memory import host_memory
from .ranks import TIMEOUT

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_REFUSED = ("DEEPSPEED", "MEGATRON_LM")


@dataclass
class Runtime:
    accelerator: Accelerator
    device: torch.device
    precision: str
    dynamo: TorchDynamoPlugin
    shards: int = 1  # How many processes hold one copy of a model between them.

    def __post_init__(self) -> None:
        self.num_processes: int = self.accelerator.num_processes
        self.process_index: int = self.accelerator.process_index
        self.is_main_process: bool = self.accelerator.is_main_process
        self.is_local_main_process: bool = self.accelerator.is_local_main_process
        self.print = self.accelerator.print
        if self.precision not in _DTYPES:
            raise InputError(f"Unknown precision {self.precision!r}. Use auto, fp32, bf16 or fp16.")
        kind = self.accelerator.distributed_type.value
        if kind in _REFUSED or any(is_on(f"ACCELERATE_USE_{plugin}") for plugin in _REFUSED):
            raise InputError(
                "DeepSpeed and Megatron are not supported. Launch without them, and use --shard."
            )
        if self.accelerator.gradient_accumulation_steps != 1:
            raise InputError("Accelerate's gradient_accumulation_steps is not read. Use max_batch_size.")

    @classmethod
    def of(cls, accelerator: Accelerator) -> "Runtime":
        """Takes every setting from a user's own Accelerator."""
        device = _plain(accelerator.device)
        precision = _resolve(accelerator.mixed_precision, device)
        return cls(accelerator, device, precision, accelerator.state.dynamo_plugin)

    @property
    def compiles(self) -> bool:
        return self.dynamo.backend != DynamoBackend.NO

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return nullcontext()
        handler = self.accelerator.autocast_handler
        options = handler.to_kwargs() if handler else {}
        if self.shards > 1:  # The cache would keep a cast of every block's whole weights.
            options["cache_enabled"] = False
        return torch.autocast(self.device.type, _DTYPES[self.precision], **options)

    def grad_scaler(self) -> torch.amp.GradScaler:
        """A new one for each model, because the Accelerator's own is shared by all and absent on a CPU."""
        handler = self.accelerator.scaler_handler
        options = handler.to_kwargs() if handler else {}
        options["enabled"] = self.precision == "fp16" and options.get("enabled", True)
        return torch.amp.GradScaler(self.device.type, **options)


class _OwnAccelerator(Accelerator):
    """What scripts get as `trainer.accelerator`: it has its runtime's device and precision."""

    runtime: Runtime | None = None

    @property
    def device(self) -> torch.device:
        return self.runtime.device if self.runtime else _plain(self.state.device)

    @property
    def mixed_precision(self) -> str:
        return self.runtime.precision if self.runtime and self.runtime.precision != "fp32" else "no"

    def autocast(self, autocast_handler: Any = None) -> AbstractContextManager[Any]:
        return self.runtime.autocast() if self.runtime else nullcontext()


def make_runtime(
    precision: str = "auto",
    device: torch.device | str | None = None,
    compile: bool | None = None,
    **options: Any,
) -> Runtime:
    """The runtime of this process, alone or under a launcher. `options` are keywords of `Accelerator`.

    A `precision` of "auto" and a `compile` of None follow `accelerate launch`. Without that launcher they
    mean bf16 where the hardware has it, and no compiler.
    """
    wanted = None if device is None else _usable(device)
    if launched() and not is_initialized():
        # Without this flag, each CPU process believes that it is the only one.
        gpus = torch.cuda.is_available() or torch.xpu.is_available()
        options.setdefault("cpu", wanted.type == "cpu" if wanted else not gpus)
        handlers = options.get("kwargs_handlers") or []
        if not any(isinstance(handler, InitProcessGroupKwargs) for handler in handlers):
            options["kwargs_handlers"] = [*handlers, InitProcessGroupKwargs(backend=None, timeout=TIMEOUT)]
        if is_on("ACCELERATE_USE_FSDP"):
            # With this, transformers would load a frozen CLIP's weights in one process of each machine only.
            os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    with without_fsdp():
        accelerator = _OwnAccelerator(**options)
    if launched() and accelerator.num_processes == 1:
        raise InputError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but this process has joined no others. "
            "Start it with torchrun, which also sets LOCAL_RANK, or unset WORLD_SIZE."
        )
    device = wanted or accelerator.device
    if launched() and device.type != "cpu":
        if device.index is not None and device != accelerator.device:
            raise InputError(f"Each process gets a GPU of its own: ask for {device.type!r}, not '{device}'.")
        device = accelerator.device
    elif device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    if precision == "auto":
        precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "auto")
    # A new plugin reads the launcher's settings.
    dynamo = options.get("dynamo_plugin") or TorchDynamoPlugin(backend=options.get("dynamo_backend"))
    if compile is not None and compile == (dynamo.backend == DynamoBackend.NO):
        dynamo = replace(dynamo, backend=DynamoBackend.INDUCTOR if compile else DynamoBackend.NO)
    accelerator.runtime = Runtime(accelerator, device, _resolve(precision, device), dynamo)
    return accelerator.runtime


def device_memory(device: torch.device) -> float:
    """The bytes that one process has to itself, or infinity where they are unknown."""
    if device.type == "cuda" and torch.cuda.is_available():
        return torch.cuda.get_device_properties(device).total_memory
    return host_memory() / neighbours() if device.type in ("cpu", "mps") else math.inf


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bf16 itself. Emulating it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return False


def half_precision(device: torch.device) -> Precision:
    """What the predecessor's `amp` means: bf16, or fp16 on a GPU without it."""
    return "fp16" if device.type == "cuda" and not has_fast_bf16(device) else "bf16"


def _resolve(precision: str, device: torch.device) -> str:
    if precision == "auto":
        return "bf16" if has_fast_bf16(device) else "fp32"
    return "fp32" if precision == "no" else precision


def _plain(device: torch.device) -> torch.device:
    """Accelerate calls the CPU of a distributed job `cpu:0`, which safetensors refuses."""
    return torch.device("cpu") if device.type == "cpu" else device


def _usable(device: torch.device | str) -> torch.device:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:120]
        raise InputError(
            f"The device '{device}' cannot be used here ({cause}). Name another, such as cpu."
        ) from error
    return _plain(torch.device(device))
