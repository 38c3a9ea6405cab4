"""All that can be refused before training starts. Nothing here writes."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from accelerate import Accelerator

from dalle2_clip_adapters import load_clip
from dalle2_clip_adapters.base import ClipModel
from dalle2_data import Source
from dalle2_unet import Decoder
from diffusion_core.clip import check_same_clip
from diffusion_core.errors import InputError
from diffusion_core.pretrained import WEIGHTS_FILE

from .conditions import check_stored_embeddings
from .config import RunConfig
from .data import check_same_data
from .folder import RunFolder
from .plan import Hardware, Request, Widths, new_config, resumed_config

_LACKS = {
    "clip": "A CLIP trains on pictures with captions, and not with --clip or --from.",
    "prior": "The prior needs stored text embeddings, or captions and a CLIP (--clip).",
    "vqgan": "A VQGAN needs pictures.",
    "decoder": "The decoder needs pictures, and --unet a number within the cascade.",
    "run": "Give pictures; or embeddings with text embeddings, or with captions and --clip.",
}


class Preparation(NamedTuple):
    config: RunConfig
    stages: list[str]
    pretrained: ClipModel | None  # Loaded from outside, and not yet in the run's folder.


def prepare(
    request: Request, source: Source, data: str, folder: RunFolder, accelerator: Accelerator
) -> Preparation:
    clip = None
    if folder.begun:
        check_same_data(folder, source, data)
        config = resumed_config(folder, request)
    else:
        origin = request.get("init_from")
        if origin and Path(origin, "clip").is_dir() and not request.get("clip.pretrained"):
            own_clip = {"clip": {"pretrained": str(Path(origin, "clip"))}}
            request = replace(request, options=(own_clip, *request.options))
        if name := request.get("clip.pretrained"):
            clip = load_clip(str(name))
        processes = accelerator.num_processes
        hardware = Hardware(processes, gpus=0 if accelerator.device.type == "cpu" else processes)
        config = new_config(request, source, hardware, _widths(source, clip))
        if clip and config.data.embeddings == "stored":
            check_stored_embeddings(source, clip)
        _check_models(config, source, clip)

    stages = [stage for stage in config.stages if request.covers(stage)]
    if len(stages) < max(len(set(request.unets)), 1):
        raise InputError(f"Nothing to train on {source.describe()}. {_LACKS[request.command]}")
    needs_clip = "clip" in config.stages and request.command in ("prior", "decoder")
    if needs_clip and not (folder.clip / WEIGHTS_FILE).exists():
        raise InputError(
            f"The {request.command} needs a CLIP. Give --clip NAME, or first train one into the same folder: "
            f"dalle2-train clip {data} --out {folder.path}"
        )
    return Preparation(config, stages, clip)


def _widths(source: Source, clip: ClipModel | None) -> Widths:
    if clip:
        with torch.no_grad():
            return Widths(clip.dim_latent, clip.embed_text("a").text_encodings.shape[-1])
    if not source.has_image_embed:
        return Widths()
    batch = next(source.scan(1))
    return Widths(*(None if x is None else x.shape[-1] for x in (batch.image_embed, batch.text_embed)))


def _check_models(config: RunConfig, source: Source, clip: ClipModel | None) -> None:
    """Find now what would otherwise fail only after the earlier stages have trained."""
    for name, section in {"prior": config.prior, "decoder": config.decoder}.items():
        if section:
            identity = clip.identity if clip else source.clip_identity
            check_same_clip(clip=identity, **{f"the {name}'s CLIP": section.model.clip_identity})
    if config.decoder is None:
        return
    model = config.decoder.model
    if not (model.unconditional or config.clip or source.has_image_embed):
        raise InputError("The decoder draws from image embeddings, and nothing makes them. Give --clip NAME.")
    if vqgan := config.vqgan:
        model = model.replace(
            vae=[vqgan.model if n + 1 in vqgan.unets else None for n in range(len(model.unets))]
        )
    with torch.device("meta"):
        Decoder.from_config(model)
