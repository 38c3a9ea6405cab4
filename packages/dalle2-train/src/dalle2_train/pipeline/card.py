"""The model card of an export."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image
from torch import nn

from diffusion_core.errors import InputError
from diffusion_core.files import read_json
from diffusion_core.hub import Origin
from diffusion_core.weights import origins_of

from ..layout import CLIP, DECODER, EVALUATION_FILE, EVALUATION_IMAGES, PRIOR
from .adapters import LORA, Network
from .images import captioned_grid, enlarged
from .parts import Models

SAMPLES_FILE = "samples.png"
_MOST_SAMPLES, _MOST_PROMPTS, _LONGEST_PROMPT = 16, 3, 200

# The model card, in the form that the Hugging Face Hub shows.
_CARD = """\
---
pipeline_tag: {task}
tags: [unclip, dalle2, diffusion{tags}]
{bases}---

# An unCLIP (DALL-E 2) model

These are weights for inference, written by `dalle2-train export`.
{samples}
| Part | Class | Parameters |
|---|---|---|
{parts}

{facts}

## Use

Install the packages from a clone of the project, since they are not on PyPI:

```
pip install ./packages/*{extra}
```

`FOLDER` stands for this folder, or for its id on the Hub.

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


def write_samples(run: Path, steps: Mapping[str, int], folder: Path) -> list[str] | None:
    """A sheet of the evaluation's images, if it had the weights of `steps`. Returns their prompts."""
    with suppress(InputError, OSError, KeyError):  # A card can do without.
        evaluation = read_json(run / EVALUATION_FILE)
        shown = [
            (each["prompt"] or "", name) for each in evaluation["galleries"] for name in each["pictures"]
        ]
        if shown and steps and steps.items() <= evaluation["steps"].items():
            prompts, names = zip(*shown[:_MOST_SAMPLES], strict=True)
            tiles = [enlarged(Image.open(run / EVALUATION_IMAGES / Path(name).name)) for name in names]
            captioned_grid(tiles, prompts, 8, most_lines=2).save(folder / SAMPLES_FILE)
            return [prompt for prompt in dict.fromkeys(prompts) if prompt]
    return None


def model_card(
    models: Models,
    steps: Mapping[str, int],
    classes: Sequence[type],
    adapted: Sequence[Network],
    prompts: Sequence[str] | None,
) -> str:
    """`steps` has the stages for which they are known, and `prompts` is the result of `write_samples`."""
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
    bases = list(dict.fromkeys(origin.name for origin in origins if not origin.is_local))
    facts += [_base_line(origin) for origin in {each.name: each for each in origins}.values()]
    if adapted:
        names = ", ".join(f"`{LORA}/{network.name}`" for network in adapted)
        facts.append(f"- LoRA: the base is not copied here. peft and diffusers load the adapters in {names}.")
    unconditional = decoder and decoder.config.unconditional
    examples = [[x] for x in prompts or () if x.isprintable() and x[0] != "-" and len(x) <= _LONGEST_PROMPT]
    examples = [[]] if unconditional else examples[:_MOST_PROMPTS] or [["your prompt"]]
    flags = ["--out", "pictures"] if clip or unconditional else ["--clip", "NAME", "--out", "pictures"]
    commands = "\n".join(shlex.join(["dalle2-train", "generate", "FOLDER", *x, *flags]) for x in examples)
    networks = [model for model in parts.values() if isinstance(model, nn.Module)]
    libraries = {type(layer).__module__.partition(".")[0] for model in networks for layer in model.modules()}
    needs_extra = adapted or libraries & {"diffusers", "transformers"}
    generates = not classes and (unconditional or (prior and decoder))
    own = f", classes=[{', '.join(each.__name__ for each in classes)}]" if classes else ""
    return _CARD.format(
        task="unconditional-image-generation" if unconditional else "text-to-image",
        tags=", lora" if adapted else "",
        bases=f"base_model: {json.dumps(bases)}\n" if bases else "",
        parts="\n".join(_table_row(name, model) for name, model in parts.items()),
        samples="" if prompts is None else f"\n![Images that this model generated]({SAMPLES_FILE})\n",
        extra='\npip install "./packages/dalle2-train[pretrained]"' if needs_extra else "",
        facts="\n".join(facts),
        command=f"```\n{commands}\n```\n\n" if generates else "",
        loads="\n\n".join(f'{_LOADING[name]}("FOLDER/{name}"{own})' for name in parts),
    )


def _base_line(origin: Origin) -> str:
    """A base in a folder goes unnamed, since its path says nothing to others."""
    base = "a model in a folder" if origin.is_local else f"`{origin.name}` at `{origin.revision}`"
    licence = None
    with suppress(InputError):
        licence = origin.licence()
    stated = f", `{re.sub(r'[^A-Za-z0-9., -]', '', licence)[:80]}`," if licence else ""
    return f"- Tuned from {base}, whose licence{stated} applies."


def _table_row(name: str, model: object) -> str:
    count = f"{sum(p.numel() for p in model.parameters()):,}" if isinstance(model, nn.Module) else "unknown"
    return f"| `{name}` | {type(model).__name__} | {count} |"
