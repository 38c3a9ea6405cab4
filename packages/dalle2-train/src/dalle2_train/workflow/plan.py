"""What one command will train. Every mistake that can be found before training is refused here."""

import re
import shlex
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from dalle2_data import Source
from diffusion_core.clip import Clip, check_same_clip
from diffusion_core.errors import ConfigError, InputError

from ..engine.launcher import asked_sharding, shard_size
from ..layout import CLIP, EMBEDDINGS, unet_number
from ..sizes import sides
from ..stages import SPECS
from .config import RunConfig, differences
from .data_notes import data_notes
from .folder import RunFolder, Trained, check_same_data
from .limits import check_memory
from .repair import Repair, find_repairs, origins_again
from .request import Models, Request
from .resolving import Hardware, new_config, resumed_config

# Resizing by another library moves an embedding a little; another CLIP gives a cosine near 0.
_SAME_CLIP_COSINE = 0.7


class Plan(NamedTuple):
    """The main process plans for all, because another machine may see a stale folder and then disagree."""

    config: RunConfig
    stages: list[str]  # Those of the config's stages that the command covers.
    frozen: set[str]  # Sections that must not train on, because something has been built on them.
    finished: dict[str, Trained]
    inherited: Sequence[str]  # The stages that start from the weights of --from.
    repairs: list[Repair]
    notes: list[str]  # What a new run will lose of its data.
    shards: int = 1  # How many processes hold one copy of a model between them.


def make_plan(request: Request, source: Source, folder: RunFolder, hardware: Hardware) -> tuple[Plan, Models]:
    """The plan, and the models from elsewhere that a new run must copy into its folder."""
    repairs = []
    if begun := folder.begun:
        check_same_data(folder, source, request.place)
        config, inherited = resumed_config(folder, request, source, hardware)
        given, repairs = folder.inherited, find_repairs(folder)
        inherited |= origins_again(repairs, folder, request)
    else:
        config, inherited = new_config(request, source, hardware)
        tuned = [(spec, inherited[name]) for name, spec in config.specs.items() if name in inherited]
        given = tuple(
            stage for spec, model in tuned if spec.trainings for stage in spec.stages_in(model.config)
        )
    _check_inherited(config, given)
    _check_clip(config, source, inherited)
    if lack := _what_the_data_lacks(config, source):
        raise InputError(f"Cannot train on {source}. {lack}")
    built = _built_models(config, request.classes)
    _check_shapes(config, inherited, built)
    _warn_of_unused(request.classes, config)
    stages = _stages(request, config, source)
    shards = _shards(request, config, hardware)
    # What has trained with these options is no absurd size, and may only need its report on a small machine.
    proven = {stage for stage in begun if config.stages.get(stage) == folder.config.stages.get(stage)}
    for stage in stages:
        if (spec := config.spec_of(stage)).name in built and stage not in proven:
            footprint, lora = spec.footprint(stage, built[spec.name]), bool(config.lora) and stage in given
            option, training = spec.option_of(stage), spec.stages[stage]
            check_memory(stage, option, footprint, training, lora, hardware.memory, shards)
    _check_order(request, config, folder)
    frozen = {name for spec in config.specs.values() if begun & spec.stages.keys() for name in spec.built_on}
    frozen |= {CLIP} if EMBEDDINGS in begun else set()
    notes = [] if begun else _notes(config, source, inherited.get(CLIP))
    return Plan(config, stages, frozen, folder.finished, given, repairs, notes, shards), inherited


def _shards(request: Request, config: RunConfig, hardware: Hardware) -> int:
    """Unless the options decide whether to shard, Accelerate's config does."""
    is_stated = config.shard or request.get("shard") is not None
    over = (config.shard_over if config.shard else None) if is_stated else asked_sharding()
    if request.get("shard_over") and not (over or is_stated):
        raise ConfigError("shard_over is given, but the run is not sharded. Add --shard.")
    if over and config.shard_over != "all":
        over = config.shard_over
    return shard_size(over, hardware.processes)


def _notes(config: RunConfig, source: Source, pretrained: Clip | None) -> list[str]:
    sizes = [sides(spec.image_size) for spec in config.specs.values() if hasattr(spec, "image_size")]
    size, source = sizes[0] if sizes else None, config.data.used_part(source)
    if CLIP in config.stages:
        model = getattr(config, CLIP).model
        return data_notes(source, size, model.text_seq_len, model.num_text_tokens)
    return data_notes(source, size, getattr(pretrained, "max_text_len", None))


def _stages(request: Request, config: RunConfig, source: Source) -> list[str]:
    numbers = [number for number in map(unet_number, config.stages) if number]
    if unknown := [number for number in request.unets if number not in numbers]:
        remedy = "Give --unet one of those." if numbers else "Leave out --unet."
        raise InputError(f"There is no Unet {unknown[-1]!r} to train: this run trains {numbers}. {remedy}")
    stages = [stage for stage in config.stages if request.command in ("run", config.spec_of(stage).name)]
    stages = [stage for stage in stages if unet_number(stage) in (None, *(request.unets or numbers))]
    if not stages:
        remedy = "Give images; or embeddings with text embeddings, or with captions and --clip."
        needs = SPECS[request.command].needs if request.command in SPECS else remedy
        raise InputError(f"Nothing to train on {source}. {needs}")
    return stages


def _check_inherited(config: RunConfig, inherited: Sequence[str]) -> None:
    for spec in config.specs.values():
        for stage, training in spec.trainings.items():
            if training.frozen and stage not in inherited:
                option = f"{spec.option_of(stage)}.frozen"
                raise ConfigError(f"{option} is on, but {stage} has no weights from --from. Turn it off.")
    if config.lora and not config.stages.keys() & inherited:
        raise ConfigError("--lora adapts the models of --from, and this run trains none. Leave it out.")


def _check_order(request: Request, config: RunConfig, folder: RunFolder) -> None:
    """A command for one stage needs the stages that it is built on to be finished."""
    for name in SPECS[request.command].built_on if request.command in SPECS else ():
        if (needed := config.specs.get(name)) and needed.stages.keys() - folder.finished.keys():
            command = shlex.join(["dalle2-train", name, request.data, "--out", str(folder.path)])
            choice = "Give --clip NAME, or first train" if name == CLIP else "First train"
            raise InputError(f"The {request.command} needs a {name.upper()}. {choice} one with: {command}")


def _check_clip(config: RunConfig, source: Source, inherited: Models) -> None:
    """The pretrained CLIP, the stored embeddings and the models to fine-tune must belong together."""
    clip, uses_stored = inherited.get(CLIP), config.data.embeddings == "stored"
    identity = clip.identity if clip else source.clip_identity if uses_stored else None
    for name in inherited.keys() - {CLIP}:
        trained_with = getattr(inherited[name].config, "clip_identity", None)
        check_same_clip(clip=identity, **{f"the {name}'s CLIP": trained_with})
    if not (clip and uses_stored and source.has_image_embed):
        return
    check_same_clip(**{"--clip": clip.identity, "the data's embeddings": source.clip_identity})
    # Outside files do not say which CLIP made them, so a few samples are compared.
    batch = next(source.scan(8, image_size=clip.image_size if source.has_images else None))
    stored, fresh = batch.image_embed, None
    if batch.images is not None:
        fresh = clip.embed_image(batch.images)[0]
    elif batch.captions and batch.text_embed is not None:
        stored, fresh = batch.text_embed, clip.embed_text(batch.captions)[0]
    if stored is None or stored.shape[-1] != clip.dim_latent:
        mismatch = "have another width than"
    elif fresh is not None and F.cosine_similarity(stored.to(fresh), fresh).mean() < _SAME_CLIP_COSINE:
        mismatch = "differ from"
    else:
        return
    raise InputError(
        f"The data's embeddings {mismatch} those of this CLIP. Give the --clip that made them, "
        "or embed anew with --set data.embeddings=once."
    )


def _what_the_data_lacks(config: RunConfig, source: Source) -> str | None:
    mode, has_clip = config.data.embeddings, CLIP in config.specs
    for spec in config.specs.values():
        if any(not getattr(source, f"has_{name}") for name in spec.inputs & {"images", "captions"}):
            return spec.needs
    inputs = {name for spec in config.specs.values() for name in spec.inputs}
    if mode == "stored" and (CLIP in config.stages or not source.has_image_embed):
        return "data.embeddings is stored, which takes data with image embeddings, and no new CLIP."
    if "image_embeds" in inputs and not (mode == "stored" or (has_clip and source.has_images)):
        return "Nothing makes the image embeddings. Give images and --clip NAME, or stored embeddings."
    has_text = (has_clip and source.has_captions) or (source.has_text_embed and mode != "once")
    if "text" in inputs and not has_text:
        return "The models read text. Give captions and --clip NAME, or stored text embeddings."
    return None


def _built_models(config: RunConfig, classes: Sequence[type]) -> Models:
    """Each model that can be tried, by its section."""
    built = {}
    for name, spec in config.specs.items():
        try:
            # The meta device takes no memory, but a user's constructor may read the values of a tensor.
            with torch.device("cpu" if classes else "meta"):
                built[name] = spec.check(config, classes)
        except (RuntimeError, TypeError) as error:
            if not re.search("overflow|can't allocate", str(error), re.IGNORECASE):
                raise
            raise ConfigError(f"{name}.model is too large for any memory. Give smaller widths.") from None
    return {name: model for name, model in built.items() if model is not None}


def _check_shapes(config: RunConfig, inherited: Models, built: Models) -> None:
    for name in sorted(inherited.keys() & built.keys()):
        for tensor, was, now in differences(_shapes(inherited[name]), _shapes(built[name])):
            if was is None and config.specs[name].extends(inherited[name].config):
                continue
            raise ConfigError(
                f"The options change the {name} that is fine-tuned: {tensor} is {was or 'absent'} in it, "
                f"and would be {now or 'absent'}. Leave out those under {name}.model."
            )


def _shapes(model: torch.nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def _warn_of_unused(classes: Sequence[type], config: RunConfig) -> None:
    """Passing a network's class does not select it, and the preset's network would train in silence."""
    options = config.model_dump_json()
    for each in classes:
        kind = getattr(getattr(each, "config_class", None), "model_fields", {}).get("kind")
        if kind and f'"kind":"{kind.default}"' not in options:
            warnings.warn(
                f"This run does not use {each.__name__}. To train it, set decoder.model.unets.kind or "
                f"prior.model.net.kind to {kind.default!r}.",
                stacklevel=1,
            )
