"""The one place that decides how a model is spread over the devices: alone, as replicas or in shards."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from .launcher import without_fsdp
from .runtime import Runtime

# Under FSDP each block is compiled apart, and all blocks of a class count towards one function's limit.
_MOST_COMPILATIONS = 128


class _Loss(nn.Module):
    """Shows DDP or FSDP the parameters of `module` alone, whatever else the loss runs through."""

    def __init__(self, module: nn.Module, loss_fn: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module = module
        # A method would make all models share one function's limit of eight compilations.
        self.forward = partial(loss_fn)


def parallelize(
    module: nn.Module, loss_fn: Callable[..., Tensor], runtime: Runtime, static: bool = False
) -> Callable[..., Tensor]:
    """`loss_fn` as training calls it: with a replica or a shard of `module` in each process, and compiled.

    `static` promises that every parameter gets a gradient in every pass, which spares DDP a search.
    """
    if runtime.num_processes == 1 and not runtime.compiles:
        return loss_fn
    if runtime.compiles and runtime.dynamo.use_regional_compilation:
        warnings.warn("Regional compilation is not supported. The whole loss is compiled.", stacklevel=2)
    if runtime.shards == 1:
        return _replicated(_Loss(module, loss_fn), runtime, static)
    from .fsdp import ShardedLoss

    if runtime.compiles:
        compiled = torch.compile(partial(loss_fn), **runtime.dynamo.to_kwargs())
        loss_fn = torch._dynamo.config.patch(cache_size_limit=_MOST_COMPILATIONS)(compiled)
    return ShardedLoss(_Loss(module, loss_fn), runtime.device, runtime.shards)


def _replicated(loss: _Loss, runtime: Runtime, static: bool) -> nn.Module:
    handler = runtime.accelerator.ddp_handler or DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    handler = replace(handler, find_unused_parameters=not static)
    # An Accelerator keeps every model that it prepares alive, so this one is used only once.
    with without_fsdp():
        accelerator = Accelerator(device_placement=False, kwargs_handlers=[handler])
    # Its precision and compiler are those of the whole process, and the runtime's take their place.
    accelerator.native_amp = False
    accelerator.state = copy.copy(accelerator.state)
    accelerator.state.dynamo_plugin = replace(runtime.dynamo, use_regional_compilation=False)
    # Accelerate gives DDP this as the GPU's number, which is wrong where each process sees only its own GPU.
    accelerator.state.local_process_index = runtime.device.index
    return accelerator.prepare_model(loss)
