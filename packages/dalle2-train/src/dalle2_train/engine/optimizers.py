"""AdamW and Muon, with steps that the device itself can skip.

Their state exists from the start, laid out like its parameter and named after it. Loading copies into it:
the fused kernel walks raw memory, so a contiguous moment beside a channels-last weight would be scrambled.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from .config import EngineConfig
from .hardware import has_fast_bf16

# Layers with fewer inputs or outputs than this read or write pixels, where Muon does worse than AdamW.
_THIN = 16
_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.775, 2.0315
_MATRIX_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d)


class AdamW:
    """torch's fused AdamW over parameters that share a weight decay."""

    def __init__(self, parameters: dict[str, nn.Parameter], config: EngineConfig, wd: float) -> None:
        self.parameters, self.config, self.wd = parameters, config, wd
        self.slots = [
            (p, torch.zeros_like(p), torch.zeros_like(p), p.new_zeros((), dtype=torch.float32))
            for p in parameters.values()
        ]

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}.{kind}": tensor
            for name, (_, *tensors) in zip(self.parameters, self.slots, strict=True)
            for kind, tensor in zip(("exp_avg", "exp_avg_sq", "step"), tensors, strict=True)
        }

    def step(self, lr: float, finite: Tensor) -> None:
        slots = [(p, p.grad, *state) for p, *state in self.slots if p.grad is not None]
        # Apple's kernel cannot be relied on to read `found_inf`.
        if not slots or (finite.device.type == "mps" and not finite):
            return
        parameters, gradients, means, squares, steps = map(list, zip(*slots, strict=True))
        beta1, beta2 = self.config.betas
        adamw(
            parameters, gradients, means, squares, [], steps,
            fused=True, found_inf=(~finite).float(), amsgrad=False, maximize=False,
            beta1=beta1, beta2=beta2, lr=lr, weight_decay=self.wd, eps=self.config.eps,
        )  # fmt: skip


class Muon:
    """Muon (Jordan et al., 2024) over weights of one shape, which are orthogonalised as one batch."""

    def __init__(self, parameters: dict[str, nn.Parameter], config: EngineConfig) -> None:
        self.parameters, self.config = parameters, config
        first = next(iter(parameters.values()))
        self.dtype = torch.bfloat16 if has_fast_bf16(first.device) else torch.float32
        # (weight, out, *kernel, in): with input channels last, flattening a channels-last kernel is free.
        self.momentum = first.new_zeros(len(parameters), *first.movedim(1, -1).shape, dtype=torch.float32)

    def state(self) -> dict[str, Tensor]:
        moments = self.momentum.movedim(-1, 2)
        return {f"{name}.momentum": moment for name, moment in zip(self.parameters, moments, strict=True)}

    def step(self, lr: float, finite: Tensor) -> None:
        weights: list[Tensor] = list(self.parameters.values())
        used = [index for index, weight in enumerate(weights) if weight.grad is not None]
        if not used:
            return
        gradient = torch.stack(
            [(torch.zeros_like(w) if w.grad is None else w.grad).movedim(1, -1) for w in weights]
        )
        gradient = gradient.float().nan_to_num_(0, 0, 0)
        self.momentum.lerp_(gradient, finite * (1 - _MOMENTUM))
        nesterov = gradient.lerp_(self.momentum, _MOMENTUM).flatten(2)
        # Liu et al., 2025: this factor gives the update AdamW's usual RMS of 0.2, so one rate serves both.
        size = finite * (lr * 0.2 * max(nesterov.shape[1:]) ** 0.5)
        update = orthogonalise(nesterov, self.dtype).float().mul_(size)
        updates = update.reshape(gradient.shape).movedim(-1, 2).unbind()
        weights = [weights[index] for index in used]
        if self.config.wd:
            torch._foreach_mul_(weights, 1 - finite * (lr * self.config.wd))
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


def make_optimizers(module: nn.Module, config: EngineConfig) -> list[AdamW | Muon]:
    """Optimizers that between them hold each trainable parameter once."""
    hidden = _hidden_matrices(module) if config.optimizer == "muon" else set()
    by_shape: dict[torch.Size, dict[str, nn.Parameter]] = defaultdict(dict)
    by_decay: dict[float, dict[str, nn.Parameter]] = defaultdict(dict)
    for name, parameter in module.named_parameters():
        if not parameter.requires_grad:
            continue
        if parameter in hidden:
            by_shape[parameter.shape][name] = parameter
        else:
            gain_or_bias = parameter.squeeze().ndim < 2
            by_decay[0.0 if gain_or_bias and config.group_wd_params else config.wd][name] = parameter
    return [
        *(Muon(group, config) for group in by_shape.values()),
        *(AdamW(group, config, wd) for wd, group in by_decay.items()),
    ]


def _hidden_matrices(module: nn.Module) -> set[Tensor]:
    layers = list(module.modules())
    matrices = {layer.weight for layer in layers if isinstance(layer, _MATRIX_LAYERS)}
    tables = {layer.weight for layer in layers if isinstance(layer, nn.Embedding)}
    return {matrix for matrix in matrices - tables if min(matrix.shape[:2]) >= _THIN}
