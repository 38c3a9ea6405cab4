"""The prior's network: text, time and the noisy embedding become tokens, and a learned query reads them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core.checks import check_tensor, check_text_length, refuse_unknown, warn_once
from diffusion_core.errors import InputError
from diffusion_core.guidance import Guidance
from diffusion_core.layers import keep_mask, sinusoidal_features
from diffusion_core.linear import Linear
from diffusion_core.pretrained import Pretrained

from .config import PriorNetworkConfig
from .transformer import Cache, CausalTransformer


class Prefix(NamedTuple):
    """The text, which comes first and so never depends on the noisy input."""

    cache: Cache  # Tokens that have been through the transformer.
    pending: tuple[Tensor, ...] = ()  # Tokens that go through it with the rest, which suits a single pass.


class ContinuousTime(nn.Module):
    def __init__(self, dim: int, dim_out: int) -> None:
        super().__init__()
        self.dim, hidden = dim, 2 * dim_out
        self.mlp = nn.Sequential(
            Linear(dim, hidden), nn.SiLU(), Linear(hidden, hidden), nn.SiLU(), Linear(hidden, dim_out)
        )

    def forward(self, times: Tensor) -> Tensor:
        return self.mlp(sinusoidal_features(times, self.dim).to(next(self.parameters()).dtype))


class DiffusionPriorNetwork(Pretrained):
    """The decoder-only transformer of Ramesh et al. (2022), section 2.2. Keywords: `PriorNetworkConfig`."""

    config_class = PriorNetworkConfig
    config: PriorNetworkConfig

    def __init__(self, dim: int, depth: int, **options: Any) -> None:
        super().__init__()
        self.config = config = PriorNetworkConfig(dim=dim, depth=depth, **options)
        dim, time_dim = config.dim, config.dim * config.num_time_embeds

        def to_tokens(width: int, count: int = 1) -> nn.Module:
            return nn.Identity() if (width, count) == (dim, 1) else Linear(width, count * dim)

        if config.max_text_len:
            self.null_text_encodings = nn.Parameter(torch.randn(1, config.max_text_len, config.encodings_dim))
            self.to_encoding_tokens = to_tokens(config.encodings_dim)
        self.null_text_tokens = nn.Parameter(torch.randn(1, config.num_text_embeds, dim))
        self.to_text_tokens = to_tokens(config.embed_dim, config.num_text_embeds)
        self.to_time_tokens = (
            nn.Embedding(config.num_timesteps, time_dim)
            if config.num_timesteps
            else ContinuousTime(dim, time_dim)
        )
        self.to_image_tokens = to_tokens(config.embed_dim, config.num_image_embeds)
        if config.self_cond:
            self.to_self_cond_token = to_tokens(config.embed_dim)
        self.query = nn.Parameter(torch.randn(dim))
        self.transformer = CausalTransformer(config)

    def forward(
        self,
        image_embed: Tensor,
        diffusion_timesteps: Tensor,
        *,
        text_embed: Tensor | None = None,
        text_encodings: Tensor | None = None,
        self_cond: Tensor | None = None,
        text_cond_drop_prob: float = 0.0,
        **unknown: object,
    ) -> Tensor:
        """The prediction, (batch, embed_dim), for a noisy `image_embed` of that shape."""
        refuse_unknown(unknown, self.forward)
        self._check_inputs(image_embed, diffusion_timesteps, self_cond)
        text_embed = self._check_text(len(image_embed), text_embed, text_encodings)
        if not 0 <= text_cond_drop_prob <= 1:
            raise InputError(f"text_cond_drop_prob is {text_cond_drop_prob}, but should be from 0 to 1.")
        prefix = self._prefix(text_embed, text_encodings, text_cond_drop_prob)
        return self._predict(prefix, image_embed, diffusion_timesteps, self_cond)

    def forward_with_cond_scale(
        self,
        image_embed: Tensor,
        diffusion_timesteps: Tensor,
        *,
        text_embed: Tensor | None = None,
        text_encodings: Tensor | None = None,
        self_cond: Tensor | None = None,
        cond_scale: float = 1.0,
        **unknown: object,
    ) -> Tensor:
        """The prediction under classifier-free guidance. The unguided pass lacks only the text."""
        refuse_unknown(unknown, self.forward_with_cond_scale)
        self._check_inputs(image_embed, diffusion_timesteps, self_cond)
        text_embed = self._check_text(len(image_embed), text_embed, text_encodings)
        guidance = Guidance(cond_scale)
        prefixes = [self._prefix(text_embed, text_encodings)]
        if guidance.active:
            prefixes.append(self._null_prefix())
        both = self._predict(
            self._cached(prefixes, len(image_embed)),
            guidance.repeat(image_embed),
            guidance.repeat(diffusion_timesteps),
            None if self_cond is None else guidance.repeat(self_cond),
        )
        return guidance.combine(both)

    def _prefix(self, text_embed: Tensor, text_encodings: Tensor | None, drop_prob: float = 0.0) -> Prefix:
        """The text as tokens. Padding, and all the text of a dropped item, become learned vectors."""
        keep = keep_mask(len(text_embed), drop_prob, text_embed.device)[:, None, None]
        summary = torch.where(keep, self._tokens(self.to_text_tokens, text_embed), self.null_text_tokens)
        positions = self.config.max_text_len
        if not positions:
            return Prefix((), (summary,))
        if text_encodings is None:
            # All items then begin with the same tokens, so one pass serves the batch.
            shared = self.transformer.extend(self.to_encoding_tokens(self.null_text_encodings))
            return Prefix(shared, (summary,))
        encodings = F.pad(text_encodings.to(self.query.dtype), (0, 0, 0, positions - text_encodings.shape[1]))
        present = keep & (encodings != 0).any(dim=-1, keepdim=True)
        words = self.to_encoding_tokens(torch.where(present, encodings, self.null_text_encodings))
        return Prefix((), (words, summary))

    def _null_prefix(self) -> Prefix:
        """The prefix without any text. It has one item, since it is the same for all."""
        return self._prefix(self.query.new_zeros(1, self.config.embed_dim), None, drop_prob=1.0)

    def _cached(self, prefixes: list[Prefix], batch: int) -> Prefix:
        """Run each prefix once, for many passes; repeat its items to fill `batch`; and join them all."""
        caches = [self.transformer.extend(torch.cat(pending, dim=1), cache) for cache, pending in prefixes]

        def join(parts: list[Tensor]) -> Tensor:
            return torch.cat([x[:, None].expand(-1, batch // len(x), -1, -1).flatten(0, 1) for x in parts])

        layers = zip(*caches, strict=True)
        return Prefix(tuple((join([k for k, _ in pairs]), join([v for _, v in pairs])) for pairs in layers))

    def _predict(self, prefix: Prefix, noisy: Tensor, times: Tensor, self_cond: Tensor | None) -> Tensor:
        """The part that depends on the noisy input."""
        tokens = [
            *prefix.pending,
            self.to_time_tokens(times).unflatten(-1, (-1, self.config.dim)),
            self._tokens(self.to_image_tokens, noisy),
        ]
        if self.config.self_cond:
            estimate = torch.zeros_like(noisy) if self_cond is None else self_cond
            tokens.append(self._tokens(self.to_self_cond_token, estimate))
        tokens.append(self.query.expand(len(noisy), 1, -1))
        return self.transformer(torch.cat(tokens, dim=1), prefix.cache)

    def _check_text(self, batch: int | str, embed: object, encodings: object, role: str = "text") -> Tensor:
        """Return the text embedding if it and the encodings, which may be absent, fit this network."""
        embed = check_tensor(f"{role}_embed", embed, (batch, self.config.embed_dim))
        if encodings is not None and self.config.max_text_len:
            name, shape = f"{role}_encodings", (len(embed), "tokens", self.config.encodings_dim)
            check_text_length(self, name, check_tensor(name, encodings, shape), self.config.max_text_len)
        elif encodings is not None:
            warn_once(self, f"{role}_encodings is not read, since the network has max_text_len=0.")
        return embed

    def _check_inputs(self, noisy: Tensor, times: Tensor, self_cond: Tensor | None) -> None:
        check_tensor("image_embed", noisy, ("batch", self.config.embed_dim))
        continuous = not self.config.num_timesteps and isinstance(times, Tensor) and times.is_floating_point()
        check_tensor("diffusion_timesteps", times, (len(noisy),), "float" if continuous else "integer")
        if self_cond is not None:
            if not self.config.self_cond:
                raise InputError("self_cond was given, but the network was built without self_cond=True.")
            check_tensor("self_cond", self_cond, noisy.shape)

    def _tokens(self, projection: nn.Module, embed: Tensor) -> Tensor:
        return projection(embed.to(self.query.dtype)).unflatten(-1, (-1, self.config.dim))
