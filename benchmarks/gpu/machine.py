"""What the device is, and how fast it can be."""

import platform
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from dalle2_train.engine.runtime import half_precision, make_runtime
from dalle2_train.pipeline.placement import DTYPES
from dalle2_train.workflow.resolving import Hardware
from diffusion_core.versions import stamp

# NVIDIA's figures for dense products in half precision, summed in fp32, by the words of a device's name.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "T4": 65,
    "GeForce RTX 4090": 165,
    "GeForce RTX 3090": 71,
}
LIBRARIES = "torch", "triton", "accelerate", "diffusers", "transformers", "dalle2-pytorch"


def describe(device: torch.device, _folder: Path) -> Iterator[str]:
    hardware, versions = Hardware.of(make_runtime(device=device)), stamp(0)["packages"]
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    yield f"- {platform.platform()}, Python {platform.python_version()}, {hardware.cores} cores"
    yield "- " + ", ".join(f"{name} {version}" for name, version in versions.items())
    if device.type == "cuda":
        yield (
            f"- {torch.cuda.get_device_name()} with {hardware.memory / 2**30:.0f} GiB, one of "
            f"{torch.cuda.device_count()}; CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        )
    else:
        yield "- On a CPU all models are toys, so the scores and speeds below mean nothing."
    yield f"- A large matrix product reaches {matmul_rate(device) / 1e12:.3g} TFLOP/s in {precision(device)}."


def precision(device: torch.device) -> str:
    return "fp32" if device.type == "cpu" else half_precision(device)


def peak_rate(device: torch.device) -> tuple[float, str]:
    """FLOP/s, and where the figure comes from."""
    words = set(torch.cuda.get_device_name().replace("-", " ").split()) if device.type == "cuda" else set()
    for name, rate in PEAK_TFLOPS.items():
        if words >= set(name.split()) and words.isdisjoint({"Laptop", "MIG", "Ti"}):
            return rate * 1e12, f"the data sheet of the {name}"
    return matmul_rate(device), "a measured matrix product"


def matmul_rate(device: torch.device) -> float:
    side = 512 if device.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=device, dtype=DTYPES[precision(device)])
    return 2 * side**3 / min(seconds_of(lambda: matrix @ matrix, device) for _ in range(10))


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - started


def take_peak_gib(device: torch.device) -> float:
    """Of the tensors on a GPU since the last call; on a CPU, of the whole process since its start."""
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (
            30 if sys.platform == "darwin" else 20
        )
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak / 2**30
