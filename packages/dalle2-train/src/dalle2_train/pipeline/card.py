"""The model card of an export."""

import json
from collections.abc import Mapping, Sequence

from torch import nn

from diffusion_core.weights import origins_of

from ..layout import CLIP, DECODER, PRIOR
from .adapters import LORA, Network
from .parts import Models

# The model card, in the form that the Hugging Face Hub shows.
_CARD = """\
---
pipeline_tag: {task}
tags: [unclip, dalle2, diffusion{tags}]
{bases}---

# An unCLIP (DALL-E 2) model

These are weights for inference, written by `dalle2-train export`.

| Part | Class | Parameters |
|---|---|---|
{parts}

{facts}

## Use

`FOLDER` stands for this folder.

{command}Each part loads with its own package alone:

```python
{loads}
```

## Limits

The model generates what resembles its training images, shares their biases, and can repeat them.
Before you publish it, state here what those images were, and the licence.
"""
_LOADING = {
    CLIP: "from dalle2_clip_adapters import load_clip\nclip = load_clip",
    PRIOR: "from dalle2_prior import DiffusionPrior\nprior = DiffusionPrior.from_pretrained",
    DECODER: "from dalle2_unet import Decoder\ndecoder = Decoder.from_pretrained",
}


def model_card(
    models: Models, steps: Mapping[str, int], classes: Sequence[type], adapted: Sequence[Network] = ()
) -> str:
    """`steps` are the training steps of the stages for which they are known."""
    clip, prior, decoder = models
    parts = {name: model for name, model in models._asdict().items() if model is not None}
    facts = []
    if decoder:
        sizes = ", then ".join(f"{stage.size[1]} by {stage.size[0]}" for stage in decoder.config.stages)
        facts.append(f"- Images: {sizes} pixels; channels: {decoder.config.channels}.")
    if steps:
        facts.append(f"- Training steps: {'; '.join(f'{name} {count:,}' for name, count in steps.items())}.")
    for identity in {model.config.clip_identity for model in (prior, decoder) if model} - {None}:
        facts.append(f"- Identity of the CLIP that the parts need: `{identity}`.")
    origins = [origin for model in (prior, decoder) if model for _, origin in origins_of(model)]
    bases = {origin.name: origin.revision for origin in origins if not origin.is_local}
    facts += [
        f"- Tuned from `{name}` at `{commit}`, whose licence applies." for name, commit in bases.items()
    ]
    if adapted:
        names = ", ".join(f"`{LORA}/{network.name}`" for network in adapted)
        facts.append(f"- LoRA: the base is not copied here. peft and diffusers load the adapters in {names}.")
    unconditional = decoder and decoder.config.unconditional
    prompt = "" if unconditional else '"your prompt" ' + ("--clip NAME " if clip is None else "")
    generates = not classes and (unconditional or (prior and decoder))
    own = f", classes=[{', '.join(each.__name__ for each in classes)}]" if classes else ""
    return _CARD.format(
        task="unconditional-image-generation" if unconditional else "text-to-image",
        tags=", lora" if adapted else "",
        bases=f"base_model: {json.dumps(list(bases))}\n" if bases else "",
        parts="\n".join(_table_row(name, model) for name, model in parts.items()),
        facts="\n".join(facts),
        command=f"```\ndalle2-train generate FOLDER {prompt}--out pictures\n```\n\n" if generates else "",
        loads="\n\n".join(f'{_LOADING[name]}("FOLDER/{name}"{own})' for name in parts),
    )


def _table_row(name: str, model: object) -> str:
    count = f"{sum(p.numel() for p in model.parameters()):,}" if isinstance(model, nn.Module) else "unknown"
    return f"| `{name}` | {type(model).__name__} | {count} |"
