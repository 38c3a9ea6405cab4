"""Classifier guidance (Dhariwal and Nichol, 2021) towards an embedding, from a pretrained Unet's features.

A Unet that denoises well has learned what its images show, so a small head on its deepest features soon tells
which embedding a noisy image has. The gradient of that belief steers the Unet towards the embedding.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core.scheduler import NoiseScheduler, at

_WIDTH, _SIDE = 128, 4
_RIVALS = 1024  # The newest training embeddings, among which the head must find the image's own.
_LOGIT_SCALE, _DROPOUT = 5, 0.1
# In more noise there is nothing to recognise, and in less the subject is settled.
_LEAST_SNR, _MOST_SNR = 0.005, 50


def deepest_features(base: Any, noisy: Tensor, times: Tensor) -> Tensor:
    """What enters the last level of a `UNet2DModel`, and what leaves its middle."""
    time = base.time_embedding(base.time_proj(times).to(noisy.dtype))
    entering = x = base.conv_in(2 * noisy - 1 if base.config.center_input_sample else noisy)
    for block in base.down_blocks:
        entering, (x, _) = x, block(hidden_states=x, temb=time)
    x = x if base.mid_block is None else base.mid_block(x, time)
    return F.adaptive_avg_pool2d(torch.cat((entering, x), dim=1), _SIDE)


def differentiable(module: Any) -> Any:
    """The module, or a copy if it was loaded or moved in inference mode, whose weights autograd refuses."""
    if not any(weight.is_inference() for weight in module.parameters()):
        return module
    with torch.inference_mode(False):
        return copy.deepcopy(module)


class EmbeddingClassifier(nn.Module):
    """Each method takes the `base`, which is no child of this module and does not learn from it."""

    rivals: Tensor

    def __init__(self, base: Any, embed_dim: int) -> None:
        super().__init__()
        widths = base.config.block_out_channels
        width_in = sum([widths[0], *widths][-2:])
        self.norm = nn.GroupNorm(base.config.norm_num_groups or 1, width_in)
        self.narrow = nn.Conv2d(width_in, _WIDTH, 1)
        self.time = nn.Linear(base.time_embedding.linear_1.in_features, 2 * _WIDTH)
        self.mix = nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1)
        self.out = nn.Linear(_WIDTH, embed_dim, bias=False)
        nn.init.zeros_(self.out.weight)
        self.register_buffer("rivals", torch.zeros(_RIVALS, embed_dim))

    def loss(
        self, base: Any, scheduler: NoiseScheduler, clean: Tensor, embed: Tensor, keep: Tensor
    ) -> Tensor:
        """InfoNCE (van den Oord et al., 2018), for the images whose embedding is kept."""
        times = _guides(scheduler.snr).float().multinomial(len(clean), replacement=True)
        with torch.no_grad():
            features = deepest_features(base, scheduler.q_sample(clean, times).to(embed.dtype), times)
        query = self._query(base, features, times, _DROPOUT * self.training)
        return -(self._belief(query, embed) * keep).mean()

    @torch.no_grad()
    def remember(self, embed: Tensor, keep: Tensor) -> None:
        """Make these embeddings rivals. A dropped one leaves its place to the oldest rival."""
        embed, keep = F.normalize(embed[:_RIVALS]).to(self.rivals.dtype), keep[:_RIVALS, None]
        oldest, rest = self.rivals[: len(embed)], self.rivals[len(embed) :]
        self.rivals.copy_(torch.cat((rest, embed.where(keep, oldest))))

    def steer(
        self,
        base: Any,
        scheduler: NoiseScheduler,
        noisy: Tensor,
        times: Tensor,
        embeds: Sequence[Tensor | None],
    ) -> Tensor:
        """How far each of `embeds` moves the clean estimate, by Bayes' rule and Tweedie's formula.

        The result is (embeds, *noisy.shape). It is zero for `None`, and for an embedding of zeros.
        """
        slopes = noisy.new_zeros(len(embeds), *noisy.shape, dtype=torch.float32)
        guided = _guides(scheduler.snr[times])
        if all(embed is None for embed in embeds) or (guided.is_cpu and not guided.any()):
            return slopes
        with torch.inference_mode(False), torch.enable_grad():
            x, times = noisy.detach().clone().requires_grad_(), times.clone()
            query = self._query(base, deepest_features(base, x, times), times)
            found = {
                index: torch.autograd.grad((self._belief(query, e) * e.any(1)).sum(), x, retain_graph=True)[0]
                for index, e in enumerate(embeds)
                if e is not None
            }
        for index, slope in found.items():
            slopes[index] = slope
        return slopes * at(scheduler.sigma**2 / scheduler.alpha * _guides(scheduler.snr), times, x)

    def _query(self, base: Any, features: Tensor, times: Tensor, dropout: float = 0) -> Tensor:
        gain, shift = self.time(base.time_proj(times).to(self.out.weight.dtype))[..., None, None].chunk(2, 1)
        x = self.narrow(F.dropout(self.norm(features), dropout))
        x = F.silu(x * (1 + 0.3 * gain) + shift)
        return _LOGIT_SCALE * self.out((x + F.silu(self.mix(x))).mean((2, 3))).float()

    def _belief(self, query: Tensor, embed: Tensor) -> Tensor:
        """The log of the odds that the image has `embed` and not one of the rivals."""
        rivals = self.rivals.to(torch.float32, copy=True)  # Another loss may come before the backward pass.
        return (query * F.normalize(embed.float())).sum(1) - (query @ rivals.T).logsumexp(1)


def _guides(snr: Tensor) -> Tensor:
    return (snr > _LEAST_SNR) & (snr < _MOST_SNR)
