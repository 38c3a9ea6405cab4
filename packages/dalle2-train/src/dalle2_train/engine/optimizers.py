"""torch's fused AdamW, and Muon. Both can skip a step on the device, without a host sync."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from .config import EngineConfig
from .runtime import has_fast_bf16
from .shards import local, on_whole_matrices, shard_like

# Layers with fewer inputs or outputs than this read or write pixels, where Muon does worse than AdamW.
_THIN = 16
_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.775, 2.0315
_MATRIX_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d)


class Optimizer:
    """AdamW, with Muon for the hidden matrices if the config asks for it.

    This calls torch's functional AdamW, because any `torch.optim.Optimizer` imports the compiler, which takes
    160 MiB. The state is made at once, laid out like each parameter, and a checkpoint is copied into it. The
    fused kernel walks raw memory, so it would scramble contiguous moments beside channels-last weights.

    A submodule with an `lr_scale`, such as a pretrained base, is trained by AdamW at that share of the rate.
    """

    @torch.no_grad()
    def __init__(self, module: nn.Module, config: EngineConfig) -> None:
        self.config = config
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        hidden = _hidden_matrices(module) if config.optimizer == "muon" else set()
        scaled: list[Any] = [part for part in module.modules() if hasattr(part, "lr_scale")]
        scales = {parameter: part.lr_scale for part in scaled for parameter in part.parameters()}
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        by_rates: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
        for parameter in module.parameters():
            if parameter in hidden and parameter not in scales:
                by_shape[parameter.shape].append(parameter)
            elif parameter.requires_grad:
                gain_or_bias = sum(side != 1 for side in parameter.shape) < 2
                wd = 0.0 if gain_or_bias and config.group_wd_params else config.wd
                by_rates[wd, scales.get(parameter, 1.0)].append(parameter)
                self.state[parameter] = {
                    "exp_avg": shard_like(parameter, torch.zeros_like(local(parameter))),
                    "exp_avg_sq": shard_like(parameter, torch.zeros_like(local(parameter))),
                    "step": local(parameter).new_zeros((), dtype=torch.float32),
                }
        self.param_groups: list[dict[str, Any]] = [
            {"params": p, "wd": wd, "lr_scale": scale} for (wd, scale), p in by_rates.items()
        ]
        for weights in by_shape.values():
            # (weight, out, *kernel, in): with input channels last, flattening a channels-last kernel is free.
            rows = local(weights[0]).movedim(1, -1)
            momenta = rows.new_zeros(len(weights), *rows.shape, dtype=torch.float32)
            self.param_groups.append({"params": weights, "momenta": momenta})
            for weight, momentum in zip(weights, momenta.movedim(-1, 2), strict=True):
                self.state[weight] = {"momentum": shard_like(weight, momentum)}

    def step(self, lr: float, taken: Tensor) -> None:
        """Changes nothing where the flag `taken` is false."""
        for group in self.param_groups:
            if all(parameter.grad is None for parameter in group["params"]):
                continue
            if "momenta" in group:
                self._muon(group["params"], group["momenta"], lr, taken.float())
            # Apple's kernel cannot be relied on to read the flag, so there the host waits for it.
            elif taken.device.type != "mps" or taken:
                self._adamw(group["params"], group["wd"], lr * group["lr_scale"], (~taken).float())

    def _adamw(self, parameters: list[Tensor], wd: float, lr: float, found_inf: Tensor) -> None:
        used = [(p, p.grad, *self.state[p].values()) for p in parameters if p.grad is not None]
        weights, gradients, means, squares, steps = (
            list(map(local, each)) for each in zip(*used, strict=True)
        )
        beta1, beta2 = self.config.betas
        options: dict[str, Any] = {"fused": True, "found_inf": found_inf, "amsgrad": False, "maximize": False}
        options |= {"lr": lr, "weight_decay": wd, "beta1": beta1, "beta2": beta2, "eps": self.config.eps}
        adamw(weights, gradients, means, squares, [], steps, **options)

    def _muon(self, weights: list[Tensor], momenta: Tensor, lr: float, taken: Tensor) -> None:
        """Muon (Jordan et al., 2024) for weights of one shape, which are orthogonalised as a batch.

        torch's own Muon needs torch 2.9, refuses convolution kernels and cannot skip a step on the device.
        """
        gradients = [torch.zeros_like(local(w)) if w.grad is None else local(w.grad) for w in weights]
        gradient = torch.stack([each.movedim(1, -1) for each in gradients]).float().nan_to_num_(0, 0, 0)
        momenta.lerp_(gradient, taken * (1 - _MOMENTUM))
        nesterov = gradient.lerp_(momenta, _MOMENTUM).flatten(2)
        # This gives the update AdamW's usual RMS of 0.2, so one rate serves both (Liu et al., 2025).
        size = taken * (lr * 0.2 * max(len(weights[0]), nesterov.shape[2]) ** 0.5)
        dtype = torch.bfloat16 if has_fast_bf16(momenta.device) else torch.float32
        updates = on_whole_matrices(partial(orthogonalise, dtype=dtype), nesterov, weights[0])
        updates = updates.float().mul_(size).reshape(gradient.shape).movedim(-1, 2)
        used = {local(w): update for w, update in zip(weights, updates, strict=True) if w.grad is not None}
        if self.config.wd:
            torch._foreach_mul_(list(used), 1 - taken * (lr * self.config.wd))
        torch._foreach_sub_(list(used), list(used.values()))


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


def _hidden_matrices(module: nn.Module) -> set[Tensor]:
    layers = list(module.modules())
    matrices = {layer.weight for layer in layers if isinstance(layer, _MATRIX_LAYERS)}
    tables = {layer.weight for layer in layers if isinstance(layer, nn.Embedding)}
    return {matrix for matrix in matrices - tables if matrix.requires_grad and min(matrix.shape[:2]) >= _THIN}
