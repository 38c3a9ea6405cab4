"""Our decoder, prior and CLIP, filled with the predecessor's tensors.

Decoder and prior are checked against the file's shapes before they take memory, then filled tensor by tensor.
"""

import re
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn

from dalle2_clip_adapters import OpenClipAdapter
from dalle2_clip_adapters.adapters.open_clip import architecture_name
from dalle2_clip_adapters.base import ClipModel
from dalle2_prior import DiffusionPrior
from dalle2_prior.config import PriorConfig
from dalle2_unet import Decoder
from dalle2_unet.config import DecoderConfig
from diffusion_core.clip import Clip
from diffusion_core.errors import CheckpointError
from diffusion_core.scheduler import MAX_BETA, SCHEDULES, NoiseScheduler

from ..configs.models import ClipSection
from .keys import (
    NORM_BIAS,
    OLD,
    OLDEST,
    arithmetic_options,
    misfit,
    oldest_upsampling,
    prior_tensors,
    unet_key,
    unet_state,
    with_arithmetic,
    with_lowres_inputs,
)
from .pickles import Tensors, under

# Tables that follow from the config: they are computed anew, after a check of the betas.
_SCHEDULE = r"(noise_scheduler|noise_schedulers\.\d+|lowres_conds\.\d+\.noise_scheduler)\.\w+"
_ROTARY = "rotary_emb.freqs"
# Sizes that OpenAI's files keep among the weights.
_OPENAI_SIZES = ("input_resolution", "context_length", "vocab_size")


def load_decoder(config: DecoderConfig, tensors: Tensors, version: str, clip: Clip | None) -> Decoder:
    unets = [unet.replace(**arithmetic_options(version, unet.attn_dim_head)) for unet in config.unets]
    if version == OLDEST:
        unets = [
            unet.replace(**oldest_upsampling(under(f"unets.{i}.", tensors))) for i, unet in enumerate(unets)
        ]
        config = config.replace(use_bicubic_for_lowres_cond=len(unets) > 1)
    with torch.device("meta"):
        decoder = Decoder.from_config(config.replace(unets=unets), clip=clip)
    if under("vaes.", tensors):
        raise CheckpointError("The decoder works in the latents of a VQGanVAE, which cannot be imported.")
    indices = "|".join(str(index) for index in range(len(unets)))
    _refuse_others(tensors, rf"unets\.({indices})\..+", decoder, r"stages\.\d+\.unet\..+")

    plans = []
    for index, stage in enumerate(decoder.stages):
        stored = under(f"unets.{index}.", tensors)
        try:
            state = unet_state({name: tensor.outline() for name, tensor in stored.items()}, stage.unet.config)
        except CheckpointError as error:
            raise CheckpointError(f"Unet {index + 1}: {error}") from None
        _check_schedule(stage.diffusion.scheduler, f"noise_schedulers.{index}.betas", tensors)
        plans.append((stage.unet, stored, state))

    _allocate(decoder)
    unread = []
    for index, (unet, stored, state) in enumerate(plans):
        ours = unet.state_dict()
        unet.load_state_dict({key: x for key, x in state.items() if not x.is_meta}, strict=False)
        for name, tensor in stored.items():
            if (key := unet_key(name)) in ours:
                shape = ours[key].shape
                ours[key].copy_(with_lowres_inputs(key, tensor.read(), shape, unet.config).reshape(shape))
            elif not name.endswith(NORM_BIAS):
                unread.append(f"unets.{index}.{name}")
            elif tensor.read().any():
                raise CheckpointError(
                    f"unets.{index}.{name} is not zero, as it is in {OLDEST}. Give that version's file."
                )
    if unread:
        warnings.warn(f"Left out, since dalle2-pytorch never read them: {', '.join(unread)}.", stacklevel=1)
    return decoder.eval()


def load_prior(config: PriorConfig, tensors: Tensors, version: str, clip: Clip | None) -> DiffusionPrior:
    with torch.device("meta"):
        prior = DiffusionPrior.from_config(with_arithmetic(config, version), clip=clip)
    _refuse_others(tensors, r"net\..+", prior, r"net\..+")
    stored = {name: x for name, x in under("net.", tensors).items() if not name.endswith(_ROTARY)}
    rotary = any(name.endswith(_ROTARY) for name in tensors)
    if rotary != config.net.rotary_emb:
        raise misfit(_ROTARY, "present" if rotary else "absent", f"rotary_emb={config.net.rotary_emb}")
    faulty_null = stored.pop("null_image_embed", None)
    _check_prior_shapes(prior, stored, version)
    _check_schedule(prior.noise_scheduler, "noise_scheduler.betas", tensors)

    _allocate(prior)
    nn.init.zeros_(prior.net.null_text_tokens)
    for name, tensor in stored.items():
        prior.net.load_state_dict(prior_tensors(name, tensor.read()), strict=False)
    if faulty_null:
        warnings.warn("Left out net.null_image_embed: guidance here keeps the noisy input.", stacklevel=1)
    if version == OLD:
        warnings.warn(
            f"A prior of {OLD} never learned to predict without text, so it cannot be guided: "
            "cond_drop_prob is set to 0, and the stand-in for a dropped text starts at zero.",
            stacklevel=1,
        )
    return prior.eval()


def _check_prior_shapes(prior: DiffusionPrior, stored: Tensors, version: str) -> None:
    needed = {key: tuple(tensor.shape) for key, tensor in prior.net.state_dict().items()}
    if version == OLD:
        del needed["null_text_tokens"]
    for name, tensor in stored.items():
        parts = prior_tensors(name, tensor.outline())
        for key, part in parts.items():
            shape = needed.pop(key, None)
            if shape != part.shape and (shape or part.numel()):
                whole = (len(parts) * shape[0], *shape[1:]) if shape else "absent"
                raise misfit(f"net.{name}", tensor.shape, whole)
    if needed:
        key, shape = next(iter(needed.items()))
        raise misfit(key, "absent", shape)


def _check_schedule(scheduler: NoiseScheduler, name: str, tensors: Tensors) -> None:
    """A wrong noise schedule shows in no weight's shape, but it spoils every sample."""
    if name not in tensors:
        return
    length, stated = scheduler.num_timesteps, scheduler.config.beta_schedule
    if tensors[name].shape != (length,):
        raise misfit(name, tensors[name].shape, f"({length},), from timesteps,")
    betas = tensors[name].read().double().clamp_max(MAX_BETA)
    fitting = [
        schedule
        for schedule, make in SCHEDULES.items()
        if torch.allclose(betas, torch.from_numpy(make(length)).clamp_max(MAX_BETA), rtol=0.01, atol=1e-7)
    ]
    if stated not in fitting:
        raise misfit(name, f"the {fitting[0] if fitting else 'unknown'} beta_schedule", stated)


def _refuse_others(tensors: Tensors, theirs: str, model: nn.Module, ours: str) -> None:
    """`theirs` and `ours` match the names of the networks' tensors, in the file and in the model."""
    for name, stored in tensors.items():
        if not re.fullmatch(rf"{theirs}|{_SCHEDULE}|clip\..+", name):
            raise misfit(name, stored.shape, "absent")
    # Options of our own, such as `standardize_embeds`, add tensors that no such file has.
    for name, tensor in model.state_dict().items():
        if not re.fullmatch(ours, name):
            raise misfit(name, "absent", tuple(tensor.shape))


def _allocate(model: nn.Module) -> None:
    for child in model.children():  # Not the model as a whole, which would empty its CLIP too.
        child.to_empty(device="cpu")


def find_clip(section: ClipSection | None, embedded: Tensors) -> ClipModel | None:
    """The CLIP inside the file, or else the one that its config names. Warns if it leaves one out."""
    if embedded and section and section.make != "coca":
        architecture = _architecture(section)
        weights = {name: tensor for name, tensor in embedded.items() if name not in _OPENAI_SIZES}
        with torch.random.fork_rng(devices=[]):
            return _filled_clip(
                _blank_clip(architecture, weights) if architecture else section.create(), weights
            )
    if embedded:
        reason = "JSON cannot describe a CoCa" if section else "the config has no clip section to describe it"
        warnings.warn(f"Left out the {len(embedded)} tensors of the file's CLIP: {reason}.", stacklevel=1)
    elif section and section.is_pretrained:
        try:
            return section.create()
        except CheckpointError as error:
            warnings.warn(f"The model comes without its CLIP. {error}", stacklevel=1)
    elif section:
        warnings.warn(
            f"The model comes without its {section.make}: the file lacks its weights.", stacklevel=1
        )
    return None


def _architecture(section: ClipSection) -> str | None:
    """The model of open_clip that the section names, which needs no download."""
    if not section.is_pretrained:
        return None
    import open_clip

    activation = "-quickgelu" if section.make == "openai" else ""
    without_tag = section.model.rpartition("/")[0]
    names = (architecture_name(name) + activation for name in (section.model, without_tag))
    return next((name for name in names if name in open_clip.list_models()), None)


def _blank_clip(name: str, embedded: Tensors) -> ClipModel:
    """An adapter with zero weights. It needs a weights file, so it gets one whose zeros take no room."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "zeros.pt")
        torch.save({key: torch.zeros(()).expand(x.shape) for key, x in embedded.items()}, file)
        try:
            clip = OpenClipAdapter(name, file)
        except CheckpointError as error:
            raise _clip_misfit(" ".join(f"{error.__cause__!s:.300}".split())) from None
    clip.config = clip.config.replace(pretrained=None)
    return clip


def _filled_clip(clip: ClipModel, embedded: Tensors) -> ClipModel:
    ours = getattr(clip, "model", clip).state_dict()
    for name in [*embedded, *ours]:
        stored, needed = (tuple(side[name].shape) if name in side else "absent" for side in (embedded, ours))
        if stored != needed:
            raise _clip_misfit(f"{name} is {stored} in the file and {needed} by the config")
    for name, tensor in embedded.items():
        ours[name].copy_(tensor.read())
    return clip


def _clip_misfit(first: str) -> CheckpointError:
    return CheckpointError(
        f"The clip section does not fit the file's CLIP: {first}. "
        "Use the config and the library version that trained it."
    )
