"""What a config's training starts from: the model, its first weights and its CLIP."""

import tempfile
from functools import cache
from pathlib import Path

import torch

from ...engine.checkpoints import remote
from ...engine.checkpoints.file import SUFFIX
from ...layout import CLIP, DECODER, PRIOR
from ...stages.spec import Settings
from ...workflow.request import Loaders, Models
from ..configs.models import ClipSection, DecoderSection, PriorSection
from ..importing.checkpoint import import_checkpoint


def starting_point(
    section: DecoderSection | PriorSection, file: str | None, seed: int, notices: list[str]
) -> tuple[Settings, Loaders]:
    """`file` is a checkpoint to load, ours or the predecessor's. The loaders run only for a new run."""
    part = PRIOR if isinstance(section, PriorSection) else DECODER
    foreign = file if file and not file.partition("?")[0].endswith(SUFFIX) else None
    settings: Settings = {}
    loaders = {}

    @cache
    def imported() -> Models:
        return _import(foreign, part, section) if foreign else {}

    if foreign:
        notices.append(
            f"Training starts from the weights in {file}; its optimizer and step count stay behind."
        )
        # The import gives the model's config too, with the arithmetic of the version that wrote the file.
        settings["init_from"] = foreign
        loaders[foreign] = lambda: dict(imported())
    else:
        settings[part] = {"model": section.translated().model_dump(mode="json", exclude_unset=True)}
    if file and not foreign:
        # For PLACE/STAGE/latest, load from PLACE, so that each Unet resumes from its own copy.
        is_a_copy = file.endswith(f"/latest{SUFFIX}")
        settings["checkpoints"] = {"load_from": file.rsplit("/", 2)[0] if is_a_copy else file}
    if clip := section.clip:
        name = f"{clip.make}: {clip.model}" if clip.is_pretrained else clip.make
        settings["clip"] = {"pretrained": name}
        loaders[name] = lambda: {} if CLIP in imported() else _created(clip, seed)
        if not (clip.is_pretrained or foreign):
            notices.append(
                f"The {name} has random weights, so its embeddings mean little. Give --clip a trained one."
            )
    return settings, loaders


def _import(url: str, part: str, section: DecoderSection | PriorSection) -> Models:
    with tempfile.TemporaryDirectory() as scratch:
        model = import_checkpoint(remote.download(url, Path(scratch)), section)
    return {part: model, CLIP: model.clip} if model.clip else {part: model}


def _created(clip: ClipSection, seed: int) -> Models:
    torch.manual_seed(seed)
    return {CLIP: clip.create()}
