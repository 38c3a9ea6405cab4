"""All that can be refused before training starts. Nothing here writes."""

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator

from dalle2_clip_adapters import load_clip
from dalle2_clip_adapters.base import ClipModel
from dalle2_data import Source
from diffusion_core.clip import check_same_clip
from diffusion_core.errors import ConfigError, InputError

from ... import layout
from ...drawing.config import read_pipeline
from ..config import RunConfig
from ..data import check_same_data
from ..folder import RunFolder
from ..training.batch_embeddings import check_stored_embeddings
from .checks import KINDS, check_run
from .defaults import LACKS, Hardware, defaults
from .request import Models, Request
from .resuming import resumed_config
from .settings import Settings
from .widths import Widths, config_of


class Preparation(NamedTuple):
    config: RunConfig
    stages: list[str]
    inherited: Models | None  # Loaded from outside for a new run, and not yet in its folder.


def prepare(request: Request, source: Source, folder: RunFolder, accelerator: Accelerator) -> Preparation:
    hardware, inherited = _hardware(accelerator), None
    if folder.begun:
        check_same_data(folder, source, request.data)
        config = _resumed(request, source, folder, hardware)
    else:
        request, inherited = _inherit(request)
        config = _new(request, source, inherited, hardware)
    check_run(config, source, inherited or {})

    stages = [stage for stage in config.stages if request.covers(stage)]
    for number in request.unets if config.decoder else ():
        if f"unet{number}" not in stages:
            count = sum(stage.startswith("unet") for stage in config.stages)
            raise InputError(f"There is no Unet {number}: the cascade has {count}. Give --unet one of those.")
    if not stages or (request.unets and not config.decoder):
        lack = LACKS["decoder" if request.unets else request.command]
        raise InputError(f"Nothing to train on {source.describe()}. {lack}")
    for first, later in ("clip", ("prior", "decoder")), ("vqgan", ("decoder",)):
        if first in config.stages and request.command in later and first not in folder.finished:
            command = shlex.join(["dalle2-train", first, request.data, "--out", str(folder.path)])
            choice = "Give --clip NAME, or first train" if first == "clip" else "First train"
            raise InputError(f"The {request.command} needs a {first.upper()}. {choice} one with: {command}")
    return Preparation(config, stages, inherited)


def _hardware(accelerator: Accelerator) -> Hardware:
    processes = accelerator.num_processes
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A laptop's GPU is nearer to its cores than to the cards that the larger presets are for.
    gpus = 0 if accelerator.device.type in ("cpu", "mps") else processes
    return Hardware(processes, gpus, cores, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def _inherit(request: Request) -> tuple[Request, Models]:
    """The models of `--from` and `--clip`, and the request with the CLIP that `--from` brings."""
    origin, models = request.get("init_from"), {}
    if origin in request.loaders:
        models = request.loaders[origin]()
    elif origin:
        place = Path(origin)
        models = {
            name: k.from_pretrained(place / name) for name, k in KINDS.items() if layout.holds(place, name)
        }
        if not models:
            raise InputError(f"{origin} holds no trained prior or decoder. Give --from a finished run.")
        if layout.holds(place, layout.CLIP):
            own_clip = {"clip": {"pretrained": str(place / layout.CLIP)}}
            request = replace(request, options=(own_clip, *request.options))
    if name := request.get("clip.pretrained"):
        models |= request.loaders[name]() if name in request.loaders else {"clip": load_clip(str(name))}
    return request, models


def _new(request: Request, source: Source, inherited: Models, hardware: Hardware) -> RunConfig:
    clip: Any = inherited.get("clip")
    origin = {name: inherited[name].config.model_dump(mode="json") for name in KINDS if name in inherited}
    if origin:
        origin["drawing"] = read_pipeline(request.get("init_from")).model_dump(mode="json")
    settings = request.laid_on(defaults(request, source, hardware, origin))
    config = config_of(settings, _widths(source, clip))
    stored = config.data.embeddings == "stored"
    identity = clip.identity if clip else source.clip_identity if stored else None
    for name in origin.keys() & KINDS:
        check_same_clip(clip=identity, **{f"the {name}'s CLIP": origin[name]["clip_identity"]})
    if clip and stored and source.has_image_embed:
        check_stored_embeddings(source, clip)
    return config


def _resumed(request: Request, source: Source, folder: RunFolder, hardware: Hardware) -> RunConfig:
    old = folder.config
    pretrained = old.clip and old.clip.pretrained

    def as_first_planned() -> Settings:
        first = {
            "preset": old.preset,
            "init_from": old.init_from,
            "data": {"embeddings": old.data.embeddings},
        }
        options = (*request.options, first | {"clip": {"pretrained": pretrained}})
        if old.init_from:
            raise ConfigError("A decoder that is fine-tuned keeps its size, and gets no new VQGAN.")
        return defaults(replace(request, options=options), source, hardware, {})

    widths = _widths(source, load_clip(folder.clip) if pretrained else None)
    return resumed_config(folder, request, widths, as_first_planned)


@torch.no_grad()
def _widths(source: Source, clip: ClipModel | None) -> Widths:
    stored = Widths()
    if (source.has_image_embed or source.has_text_embed) and (batch := next(source.scan(8), None)):
        stored = Widths(*(None if x is None else x.shape[-1] for x in (batch.image_embed, batch.text_embed)))
    if clip is None:
        return stored
    tokens = clip.embed_text("a").text_encodings.shape[-1]
    return Widths(clip.dim_latent, tokens if source.has_captions else stored.encodings or tokens)
