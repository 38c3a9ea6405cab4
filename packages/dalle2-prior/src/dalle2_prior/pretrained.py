"""The priors of Karlo and Kandinsky: diffusers' `PriorTransformer`, with the text computed only once."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core.backbone import Condition, repeat_and_join
from diffusion_core.clip import Clip
from diffusion_core.errors import ConfigError, import_extra
from diffusion_core.pretrained import Pretrained

from ._kernels import FewRowsLinear
from .config import DiffusersPriorConfig
from .inputs import embed_text
from .prior import DiffusionPrior

TEXT_DROP_PROB = 0.2  # As in Karlo's training.

# Each layer's keys and values, each (batch, tokens, width).
Cache = list[tuple[Tensor, Tensor]]


class Prefix(NamedTuple):
    """The token encodings and the text embedding. They come first, so the noisy input never affects them."""

    present: Tensor  # (batch, tokens): False at padding.
    pending: tuple[Tensor, ...] = ()  # Their tokens, if they go through with the rest, as in training.
    cache: Cache | None = None  # Or else their keys and values.


class CachingProcessor:
    """An attention processor for diffusers. It also attends to `past`, and adds what it sees to `kept`."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: None = None,
        attention_mask: Tensor | None = None,
        past: tuple[Tensor, Tensor] | None = None,
        kept: Cache | None = None,
    ) -> Tensor:
        queries, keys, values = (layer(hidden_states) for layer in (attn.to_q, attn.to_k, attn.to_v))
        if past is not None:
            keys, values = torch.cat((past[0], keys), dim=1), torch.cat((past[1], values), dim=1)
        if kept is not None:
            kept.append((keys, values))
        queries, keys, values = (
            x.unflatten(-1, (attn.heads, -1)).transpose(1, 2) for x in (queries, keys, values)
        )
        # The module's own forward pass gives one mask for each head, and ours one for each item.
        mask = None if attention_mask is None else attention_mask.unflatten(0, (len(queries), -1))
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask)
        projection, dropout = attn.to_out
        return dropout(projection(mixed.transpose(1, 2).flatten(2)))


class DiffusersPrior(Pretrained):
    """A `PriorTransformer` as a backbone. Without `module`, it builds one with fresh weights.

    Its tokens are the text encodings, the text embedding, time, the noisy embedding and a learned query.
    A dropped text is the empty prompt, which `released_prior` stores in it.
    """

    config_class = DiffusersPriorConfig
    config: DiffusersPriorConfig
    module: Any
    empty_text_embed: Tensor
    empty_text_encodings: Tensor

    def __init__(self, module: Any = None, **options: Any) -> None:
        super().__init__()
        self.config = config = DiffusersPriorConfig(**options)
        if module is None:
            library = import_extra("diffusers", "dalle2-prior", "pretrained")
            module = library.PriorTransformer.from_config(config.architecture)
        self.module = module
        self.module.set_attn_processor(CachingProcessor())
        for layer in self.module.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = FewRowsLinear
        for statistic in self.module.clip_mean, self.module.clip_std:
            statistic.requires_grad_(False)
        width, like = config.embed_dim, self.module.clip_mean
        self.register_buffer("empty_text_embed", like.new_zeros(1, width))
        self.register_buffer("empty_text_encodings", like.new_zeros(1, config.max_text_len, width))

    def prepare(self, condition: Condition) -> Prefix:
        """The text as tokens. For sampling, their keys and values, computed once for each distinct text."""
        passes = condition.passes or (condition,)
        embed, encodings = (torch.cat(parts) for parts in zip(*map(self._text, passes), strict=True))
        present = (encodings != 0).any(dim=-1)
        # Finding the longest text waits for a GPU, which a training step must not.
        if condition.passes or (present.is_cpu and not torch.compiler.is_compiling()):
            length = int((present.any(dim=0).flip(0).cumsum(0) > 0).sum())
            present, encodings = present[:, :length], encodings[:, :length]
        module, positions = self.module, self.module.positional_embedding
        words = module.encoder_hidden_states_proj(encodings) + positions[:, : present.shape[1]]
        summary = module.embedding_proj(embed)[:, None] + positions[:, -4:-3]
        tokens, present = torch.cat((words, summary), dim=1), F.pad(present, (0, 1), value=True)
        if not condition.passes:
            return Prefix(present, pending=(tokens,))

        def for_batch(x: Tensor) -> Tensor:
            return repeat_and_join(x.split([each.batch for each in passes]), condition.batch // len(passes))

        kept: Cache = []
        self._transform(tokens, present, kept=kept)
        return Prefix(for_batch(present), cache=[(for_batch(k), for_batch(v)) for k, v in kept])

    def forward(self, x: Tensor, times: Tensor, *, condition: Prefix) -> Tensor:
        """The prediction for the noisy `x`, a standardised image embedding of shape (batch, embed_dim)."""
        module = self.module
        time = module.time_embedding(module.time_proj(times).to(x.dtype))
        query = module.prd_embedding[0].expand(len(x), -1)
        tokens = torch.stack((time, module.proj_in(x), query), dim=1) + module.positional_embedding[:, -3:]
        tokens = torch.cat((*condition.pending, tokens), dim=1)
        output = self._transform(tokens, F.pad(condition.present, (0, 3), value=True), condition.cache)
        return module.proj_to_clip_embeddings(module.norm_out(output[:, -1]))

    def _text(self, condition: Condition) -> tuple[Tensor, Tensor]:
        """The embedding and all positions' encodings, with the empty prompt where the text is dropped."""
        embed, encodings, keep = condition.text_embed, condition.text_encodings, condition.keep_text
        assert embed is not None and keep is not None
        if encodings is None:
            raise ConfigError("A released prior reads the text's encodings. Set condition_on_text_encodings.")
        encodings = F.pad(encodings, (0, 0, 0, self.config.max_text_len - encodings.shape[1]))
        return (
            embed.where(keep[:, None], self.empty_text_embed),
            encodings.where(keep[:, None, None], self.empty_text_encodings),
        )

    def _transform(
        self, tokens: Tensor, present: Tensor, past: Cache | None = None, kept: Cache | None = None
    ) -> Tensor:
        """`tokens` are the last of those that `present` describes, and `past` holds the others."""
        places = torch.arange(present.shape[1], device=tokens.device)
        own = places[-tokens.shape[1] :, None]
        visible = (present[:, None] & (places < own)) | (places == own)
        for index, block in enumerate(self.module.transformer_blocks):
            caching = {"past": past[index] if past else None, "kept": kept}
            tokens = block(tokens, attention_mask=visible, cross_attention_kwargs=caching)
        return tokens


@torch.no_grad()
def released_prior(module: Any, clip: Clip, **options: Any) -> DiffusionPrior:
    """A `PriorTransformer` as a `DiffusionPrior`, on the raw embeddings of `clip`.

    `options` are those of `PriorConfig`, and say what the repository's scheduler does.
    """
    architecture = {name: value for name, value in module.config.items() if not name.startswith("_")}
    net = DiffusersPrior(module, architecture=architecture)
    defaults = {"standardize_embeds": "image", "cond_drop_prob": TEXT_DROP_PROB}
    prior = DiffusionPrior(net, clip=clip, **defaults | options)
    if standardizer := prior.scaling.image:
        standardizer.mean.copy_(module.clip_mean[0])
        standardizer.deviation.copy_(module.clip_std[0])
    embed, encodings = embed_text(prior, "", None, None)
    assert encodings is not None
    net.empty_text_embed.copy_(embed)
    net.empty_text_encodings[:, : encodings.shape[1]] = encodings
    return prior.eval()
