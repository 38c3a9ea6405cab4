"""The one place that decides how a model is spread over the devices."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from .runtime import Runtime


class _Loss(nn.Module):
    """Shows DDP the parameters of `module` alone, whatever else the loss runs through."""

    def __init__(self, module: nn.Module, loss_fn: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module = module
        # A method would make all models share one function's limit of eight compilations.
        self.forward = partial(loss_fn)


def parallelize(module: nn.Module, loss_fn: Callable[..., Tensor], runtime: Runtime) -> Callable[..., Tensor]:
    """`loss_fn` as training calls it: with a replica of `module` in each process, and compiled if asked."""
    if runtime.num_processes == 1 and not runtime.compiles:
        return loss_fn
    if runtime.compiles and runtime.dynamo.use_regional_compilation:
        warnings.warn("Regional compilation is not supported. The whole loss is compiled.", stacklevel=2)
    # Looking for unused parameters also fixes DDP's buckets, and with them the order of the sums.
    handler = runtime.accelerator.ddp_handler or DistributedDataParallelKwargs()
    handler = replace(handler, find_unused_parameters=True)
    # An Accelerator keeps every model that it prepares alive, so this one is used only once.
    accelerator = Accelerator(device_placement=False, kwargs_handlers=[handler])
    # Its precision and compiler are those of the whole process, and the runtime's take their place.
    accelerator.native_amp = False
    accelerator.state = copy.copy(accelerator.state)
    accelerator.state.dynamo_plugin = replace(runtime.dynamo, use_regional_compilation=False)
    # Accelerate gives DDP this as the GPU's number, which is wrong where each process sees only its own GPU.
    accelerator.state.local_process_index = runtime.device.index
    return accelerator.prepare_model(_Loss(module, loss_fn))
