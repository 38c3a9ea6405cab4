"""What the Unets of Karlo and Kandinsky share: attention to a context whose keys and values are cached."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diffusion_core.pretrained import Pretrained

from .layers import add_tokens, diffusers, normed_tokens, speed_up


class Context(NamedTuple):
    keys_and_values: list[tuple[Tensor, Tensor]]  # For each attention layer, (batch, tokens, width) twice.
    present: Tensor | None  # (batch, tokens): False at padding.


class Prepared(NamedTuple):
    context: Context
    keywords: dict[str, Any]  # For diffusers' forward pass.
    stacked: tuple[Tensor, ...] = ()  # Channels that follow the noisy ones.


class CachedContextProcessor:
    """An attention processor for diffusers: one softmax over the context and the pixels together."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __call__(
        self,
        attn: Any,
        x: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        context: Context | None = None,
    ) -> Tensor:
        if context is None:  # The module was called by diffusers' own code.
            theirs = diffusers.models.attention_processor.AttnAddedKVProcessor2_0()
            return theirs(attn, x.contiguous(), encoder_hidden_states, attention_mask)
        tokens, mask = normed_tokens(attn, x), None
        pairs = zip(context.keys_and_values[self.index], (attn.to_k, attn.to_v), strict=True)
        keys, values = (torch.cat((cached, layer(tokens)), dim=1) for cached, layer in pairs)
        if context.present is not None:
            mask = F.pad(context.present, (0, tokens.shape[1]), value=True)[:, None, None]
        queries, keys, values = (
            y.unflatten(-1, (attn.heads, -1)).transpose(1, 2) for y in (attn.to_q(tokens), keys, values)
        )
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(2)
        projection, dropout = attn.to_out
        return add_tokens(x, dropout(projection(mixed)))


class ContextUnet(Pretrained):
    """Takes the options of its config, and diffusers' `module` if it is built already."""

    def __init__(self, module: Any = None, **options: Any) -> None:
        super().__init__()
        self.config = self.config_class(**options)
        self.module = speed_up(module or diffusers.UNet2DConditionModel.from_config(self.config.network))
        for index, attention in enumerate(self._attentions()):
            attention.set_processor(CachedContextProcessor(index))
        if self.config.checkpoint_during_training:
            self.module.enable_gradient_checkpointing()

    def forward(self, x: Tensor, times: Tensor, *, condition: Prepared) -> Tensor:
        x, cached = torch.cat((x, *condition.stacked), dim=1), {"context": condition.context}
        output = self.module(x, times, None, cross_attention_kwargs=cached, **condition.keywords)
        return output.sample.contiguous()

    def _context(self, tokens: Tensor, present: Tensor | None = None) -> Context:
        return Context(
            [(attn.add_k_proj(tokens), attn.add_v_proj(tokens)) for attn in self._attentions()], present
        )

    def _attentions(self) -> list[Any]:
        return [layer for layer in self.module.modules() if hasattr(layer, "add_k_proj")]
