"""The README of an exported folder, in the form that the Hugging Face Hub shows."""

from collections.abc import Iterator, Mapping

from diffusion_core.pretrained import Pretrained

from ...layout import CLIP, DECODER, PRIOR

_CARD = """\
---
pipeline_tag: {task}
tags: [unclip, dalle2, diffusion]
---

# An unCLIP (DALL-E 2) model

Weights for inference, written by `dalle2-train export`.

| Part | Class | Parameters |
|---|---|---|
{parts}

{facts}

## Use

`FOLDER` stands for this folder.

{command}Each part loads with its own package alone:

```python
{imports}

{loads}
```

## Limits

The model generates what resembles its training images, shares their biases, and can repeat them.
Before you publish it, state here what those images were, and the licence.
"""
_IMPORTS = {
    CLIP: "from dalle2_clip_adapters import load_clip",
    PRIOR: "from dalle2_prior import DiffusionPrior",
    DECODER: "from dalle2_unet import Decoder",
}
_LOADERS = {CLIP: "load_clip", PRIOR: "DiffusionPrior.from_pretrained", DECODER: "Decoder.from_pretrained"}


def model_card(models: Mapping[str, Pretrained], steps: Mapping[str, int]) -> str:
    """`steps` are the training steps of the stages for which they are known."""
    unconditional = DECODER in models and models[DECODER].config.unconditional
    return _CARD.format(
        task="unconditional-image-generation" if unconditional else "text-to-image",
        parts="\n".join(_table_row(name, model) for name, model in models.items()),
        facts="\n".join(_facts(models, steps)),
        command=_command(models, unconditional),
        imports="\n".join(_IMPORTS[name] for name in models),
        loads="\n".join(f'{name} = {_LOADERS[name]}("FOLDER/{name}")' for name in models),
    )


def _table_row(name: str, model: Pretrained) -> str:
    return f"| `{name}` | {type(model).__name__} | {sum(p.numel() for p in model.parameters()):,} |"


def _facts(models: Mapping[str, Pretrained], steps: Mapping[str, int]) -> Iterator[str]:
    if decoder := models.get(DECODER):
        sizes = ", then ".join(f"{stage.size[1]} by {stage.size[0]}" for stage in decoder.config.stages)
        yield f"- Images: {sizes} pixels; channels: {decoder.config.channels}."
    if steps:
        yield f"- Training steps: {'; '.join(f'{name} {count:,}' for name, count in steps.items())}."
    for identity in {getattr(model.config, "clip_identity", None) for model in models.values()} - {None}:
        yield f"- Identity of the CLIP that the parts need: `{identity}`."


def _command(models: Mapping[str, Pretrained], unconditional: bool) -> str:
    if unconditional:
        arguments = "--out pictures"
    elif PRIOR in models and DECODER in models:
        arguments = '"your prompt" --out pictures' + ("" if CLIP in models else " --clip NAME")
    else:
        return ""
    return f"```\ndalle2-train generate FOLDER {arguments}\n```\n\n"
