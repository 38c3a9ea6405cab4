"""The README of an exported folder, in the form that the Hugging Face Hub shows."""

from collections.abc import Mapping

from diffusion_core.pretrained import Pretrained

from .. import layout

LOADERS = {
    layout.CLIP: ("dalle2_clip_adapters", "load_clip", 'load_clip("FOLDER/clip")'),
    layout.PRIOR: ("dalle2_prior", "DiffusionPrior", 'DiffusionPrior.from_pretrained("FOLDER/prior")'),
    layout.DECODER: ("dalle2_unet", "Decoder", 'Decoder.from_pretrained("FOLDER/decoder")'),
}


def model_card(models: Mapping[str, Pretrained], steps: Mapping[str, int]) -> str:
    """`steps` are the training steps of the stages for which they are known."""
    decoder = models.get(layout.DECODER)
    unconditional = decoder is not None and decoder.config.unconditional
    task = "unconditional-image-generation" if unconditional else "text-to-image"
    lines = ["---", f"pipeline_tag: {task}", "tags: [unclip, dalle2, diffusion]", "---", ""]
    lines += [
        "# An unCLIP (DALL-E 2) model",
        "",
        "Weights for inference, written by `dalle2-train export`.",
        "",
    ]
    lines += ["| Part | Class | Parameters |", "|---|---|---|"]
    for name, model in models.items():
        lines.append(
            f"| `{name}` | {type(model).__name__} | {sum(p.numel() for p in model.parameters()):,} |"
        )
    lines.append("")
    if decoder:
        sizes = ", then ".join(f"{stage.size[1]} by {stage.size[0]}" for stage in decoder.config.stages)
        lines.append(f"- Pictures: {sizes} pixels; channels: {decoder.config.channels}.")
    if steps:
        lines.append(f"- Training steps: {'; '.join(f'{name} {count:,}' for name, count in steps.items())}.")
    for identity in {getattr(model.config, "clip_identity", None) for model in models.values()} - {None}:
        lines.append(f"- Identity of the CLIP that the parts need: `{identity}`.")

    lines += ["", "## Use", "", "`FOLDER` stands for this folder.", ""]
    if unconditional or {layout.PRIOR, layout.DECODER} <= models.keys():
        prompt = "" if unconditional else ' "your prompt"'
        clip = "" if unconditional or layout.CLIP in models else " --clip NAME"
        lines += ["```", f"dalle2-train generate FOLDER{prompt} --out pictures{clip}", "```", ""]
    lines += ["Each part loads with its own package alone:", "", "```python"]
    lines += [f"from {LOADERS[name][0]} import {LOADERS[name][1]}" for name in models]
    lines += ["", *(f"{name} = {LOADERS[name][2]}" for name in models), "```", ""]
    lines += [
        "## Limits",
        "",
        "The model draws what resembles its training pictures, shares their biases, and can repeat them.",
        "Before you publish it, state here what those pictures were, and the licence.",
    ]
    return "\n".join(lines) + "\n"
