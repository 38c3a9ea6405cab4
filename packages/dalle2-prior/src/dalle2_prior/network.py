"""The prior's network: text, time and the noisy embedding become tokens, and a learned query reads them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core.backbone import Condition, join, repeat_and_join
from diffusion_core.checks import check_tensor, refuse_unknown
from diffusion_core.errors import InputError
from diffusion_core.guidance import Guidance
from diffusion_core.layers import Linear, sinusoidal_features
from diffusion_core.successor import Successor

from .config import PriorNetworkConfig
from .inputs import checked_text, text_condition, without_text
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


class DiffusionPriorNetwork(Successor):
    """The decoder-only transformer of Ramesh et al. (2022), section 2.2. Keywords: `PriorNetworkConfig`."""

    config_class = PriorNetworkConfig
    config: PriorNetworkConfig
    _their_keys = ("causal_transformer.",)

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

    def prepare(self, condition: Condition) -> Prefix:
        """The text as tokens. For sampling, their keys and values, computed once for each distinct text."""
        if not condition.passes:
            return self._prefix(condition)
        prefixes, batch = map(self._prefix, condition.passes), condition.batch // len(condition.passes)
        caches = [self.transformer.extend(torch.cat(pending, dim=1), cache) for cache, pending in prefixes]
        layers = (zip(*pairs, strict=True) for pairs in zip(*caches, strict=True))
        return Prefix(
            tuple((repeat_and_join(keys, batch), repeat_and_join(values, batch)) for keys, values in layers)
        )

    def forward(
        self,
        image_embed: Tensor,
        diffusion_timesteps: Tensor,
        *,
        text_embed: Tensor | None = None,
        text_encodings: Tensor | None = None,
        self_cond: Tensor | None = None,
        text_cond_drop_prob: float = 0.0,
        condition: Prefix | None = None,
        **unknown: object,
    ) -> Tensor:
        """The prediction, (batch, embed_dim), for a noisy `image_embed` of that shape.

        In place of the text and its dropout, `condition` takes the result of `prepare`.
        """
        refuse_unknown(unknown, self.forward)
        self._check_inputs(image_embed, diffusion_timesteps, self_cond)
        if condition is None:
            text = checked_text(self, self.config, len(image_embed), text_embed, text_encodings)
            condition = self.prepare(text_condition(*text, text_cond_drop_prob))
        elif text_embed is not None or text_encodings is not None or text_cond_drop_prob:
            raise InputError("condition is given, and so is a text or its dropout. Pass only one of them.")
        tokens = [
            *condition.pending,
            self.to_time_tokens(diffusion_timesteps).unflatten(-1, (-1, self.config.dim)),
            self._tokens(self.to_image_tokens, image_embed),
        ]
        if self.config.self_cond:
            estimate = torch.zeros_like(image_embed) if self_cond is None else self_cond
            tokens.append(self._tokens(self.to_self_cond_token, estimate))
        tokens.append(self.query.expand(len(image_embed), 1, -1))
        return self.transformer(torch.cat(tokens, dim=1), condition.cache)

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
        text = text_condition(*checked_text(self, self.config, len(image_embed), text_embed, text_encodings))
        guidance = Guidance(cond_scale)
        passes = [text, without_text(text)] if guidance.active else [text]
        both = self(
            guidance.repeat(image_embed),
            guidance.repeat(diffusion_timesteps),
            self_cond=None if self_cond is None else guidance.repeat(self_cond),
            condition=self.prepare(join(passes, len(image_embed))),
        )
        return guidance.combine(both)

    def _prefix(self, text: Condition) -> Prefix:
        """The text as tokens. Padding, and all the text of a dropped item, become learned vectors."""
        assert text.text_embed is not None and text.keep_text is not None
        summary = self._tokens(self.to_text_tokens, text.text_embed)
        summary = torch.where(text.keep_text[:, None, None], summary, self.null_text_tokens)
        positions, encodings = self.config.max_text_len, text.text_encodings
        if not positions:
            return Prefix((), (summary,))
        if encodings is None:
            # All items then begin with the same tokens, so one pass serves the batch.
            shared = self.transformer.extend(self.to_encoding_tokens(self.null_text_encodings))
            return Prefix(shared, (summary,))
        encodings = F.pad(encodings.to(self.query.dtype), (0, 0, 0, positions - encodings.shape[1]))
        present = (encodings != 0).any(dim=-1, keepdim=True)
        words = self.to_encoding_tokens(torch.where(present, encodings, self.null_text_encodings))
        return Prefix((), (words, summary))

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
