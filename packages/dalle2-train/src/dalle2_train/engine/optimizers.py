"""torch's fused AdamW, and Muon. Both skip a step, without a host sync, if their `found_inf` is set."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from .config import EngineConfig
from .runtime import has_fast_bf16

# Layers with fewer inputs or outputs than this read or write pixels, where Muon does worse than AdamW.
_THIN = 16
_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.775, 2.0315
_MATRIX_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d)


class Muon(Optimizer):
    """Muon (Jordan et al., 2024). The weights of a group have one shape, and are orthogonalised as a batch.

    torch's own Muon needs torch 2.9, refuses convolution kernels and cannot skip a step on the device.
    """

    found_inf: Tensor

    def __init__(self, groups: list[dict[str, Any]], lr: float, weight_decay: float) -> None:
        device = groups[0]["params"][0].device
        dtype = torch.bfloat16 if has_fast_bf16(device) else torch.float32
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "dtype": dtype})
        for group in self.param_groups:
            weights = group["params"]
            # (weight, out, *kernel, in): with input channels last, flattening a channels-last kernel is free.
            group["momenta"] = torch.zeros(
                len(weights), *weights[0].movedim(1, -1).shape, device=device, dtype=torch.float32
            )
            for weight, momentum in zip(weights, group["momenta"].movedim(-1, 2), strict=True):
                self.state[weight]["momentum"] = momentum

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        taken = 1 - self.found_inf
        for group in self.param_groups:
            weights, momenta, lr = group["params"], group["momenta"], group["lr"]
            used = [index for index, weight in enumerate(weights) if weight.grad is not None]
            if not used:
                continue
            gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
            gradient = torch.stack([each.movedim(1, -1) for each in gradients]).float().nan_to_num_(0, 0, 0)
            momenta.lerp_(gradient, taken * (1 - _MOMENTUM))
            nesterov = gradient.lerp_(momenta, _MOMENTUM).flatten(2)
            # This gives the update AdamW's usual RMS of 0.2, so one rate serves both (Liu et al., 2025).
            size = taken * (lr * 0.2 * max(nesterov.shape[1:]) ** 0.5)
            update = orthogonalise(nesterov, group["dtype"]).float().mul_(size)
            updates = update.reshape(gradient.shape).movedim(-1, 2).unbind()
            weights = [weights[index] for index in used]
            if group["weight_decay"]:
                torch._foreach_mul_(weights, 1 - taken * (lr * group["weight_decay"]))
            torch._foreach_sub_(weights, [updates[index] for index in used])


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Brings the singular values of (batch, rows, columns) near 1 by five quintic Newton-Schulz steps."""
    _, rows, columns = matrices.shape
    if rows > columns:
        return orthogonalise(matrices.mT, dtype).mT
    x = (matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)).to(dtype)
    if dtype != torch.float32 or columns < 2 * rows:
        for _ in range(5):
            x = _newton_schulz_factor(x @ x.mT) @ x
        return x
    # The same steps on the Gram matrix alone, which for a kernel is a ninth of the size. bf16 would diverge.
    gram = x @ x.mT
    product = factor = _newton_schulz_factor(gram)
    for _ in range(4):
        gram = factor @ gram @ factor
        factor = _newton_schulz_factor(gram)
        product = factor @ product
    return product @ x


def _newton_schulz_factor(gram: Tensor) -> Tensor:
    constant, linear, square = _QUINTIC
    factor = torch.baddbmm(gram, gram, gram, beta=linear, alpha=square)
    factor.diagonal(dim1=1, dim2=2).add_(constant)
    return factor


def make_optimizers(module: nn.Module, config: EngineConfig) -> list[Optimizer]:
    """Optimizers that between them hold each trainable parameter once, with its state already made."""
    hidden = _hidden_matrices(module) if config.optimizer == "muon" else set()
    by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
    by_decay: dict[float, list[Tensor]] = defaultdict(list)
    for parameter in module.parameters():
        if not parameter.requires_grad:
            continue
        if parameter in hidden:
            by_shape[parameter.shape].append(parameter)
        else:
            gain_or_bias = parameter.squeeze().ndim < 2
            by_decay[0.0 if gain_or_bias and config.group_wd_params else config.wd].append(parameter)
    optimizers: list[Optimizer] = []
    if by_shape:
        optimizers.append(Muon([{"params": group} for group in by_shape.values()], config.lr, config.wd))
    if by_decay:
        optimizers.append(_adamw(by_decay, config))
    return optimizers


def _adamw(by_decay: dict[float, list[Tensor]], config: EngineConfig) -> AdamW:
    """Its state is made now, laid out like each parameter, so that a checkpoint can be copied into it.

    The fused kernel walks raw memory. `load_state_dict` would keep a file's contiguous moments, and the
    kernel would scramble them beside channels-last weights.
    """
    groups = [{"params": group, "weight_decay": wd} for wd, group in by_decay.items()]
    optimizer = AdamW(groups, config.lr, config.betas, config.eps, fused=True)
    for group in by_decay.values():
        for parameter in group:
            optimizer.state[parameter] = {
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
                "step": parameter.new_zeros((), dtype=torch.float32),
            }
    return optimizer


def _hidden_matrices(module: nn.Module) -> set[Tensor]:
    layers = list(module.modules())
    matrices = {layer.weight for layer in layers if isinstance(layer, _MATRIX_LAYERS)}
    tables = {layer.weight for layer in layers if isinstance(layer, nn.Embedding)}
    return {matrix for matrix in matrices - tables if min(matrix.shape[:2]) >= _THIN}
