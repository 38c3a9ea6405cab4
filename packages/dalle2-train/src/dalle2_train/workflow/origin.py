"""The models that a new run starts from, and what it is to do with them."""

from typing import NamedTuple

from torch import Tensor

from dalle2_clip_adapters import load_clip
from dalle2_data import Source
from dalle2_unet.config.decoder import AUTOENCODERS
from diffusion_core.errors import InputError
from diffusion_core.hub import Origin
from diffusion_core.model_folder import CONFIG_FILE

from ..layout import CLIP, DECODER, PRIOR, VQGAN
from ..pipeline.config import DALLE2Config
from ..pipeline.loading import load_model
from ..pipeline.released import find_repository
from ..sizes import compact, sides
from ..stages.spec import Situation
from .config import ADAPT, ADAPT_GPU, DISTILL, DISTILL_LARGE, FINETUNE, FINETUNE_LARGE, NO_PRESET, lookup
from .request import VAE, Models, Request

_PRESET_SIZE, _MOST_RATE_FACTOR = 100_000_000, 10
_LARGE = 300_000_000  # Parameters of one model.


class Inheritance(NamedTuple):
    models: Models
    drawing: DALLE2Config = DALLE2Config()

    @property
    def tuned(self) -> Models:
        """The models that can train on."""
        return {name: self.models[name] for name in (PRIOR, DECODER) if name in self.models}

    @property
    def is_large(self) -> bool:
        return any(sum(map(Tensor.numel, model.parameters())) >= _LARGE for model in self.tuned.values())

    def situation(self, request: Request, source: Source) -> Situation:
        options = {name: model.config.model_dump(mode="json") for name, model in self.tuned.items()}
        adapts = grows = False
        if DECODER in self.models and request.get("preset") != NO_PRESET:
            config = self.models[DECODER].config
            gets_clip = CLIP in self.models or (source.has_captions and request.command == "run")
            adapts = config.unconditional and gets_clip and hasattr(config.unets[0], "gains_conditioning")
            grows = request.image_size not in (None, compact(config.stages[-1].size))
        elif options and request.image_size:
            raise InputError("--image-size adds upsamplers to a decoder, and --from has none. Leave it out.")
        vae = self.models[VQGAN].config if VQGAN in self.models else None
        return Situation(
            source, request.command, request.get, request.image_size, options, adapts, grows, vae
        )

    def rate_factor(self, part: str) -> float:
        """For the rates of the finetune preset. Adam's best rate falls with the width of a network.

        A part with an `lr_scale` of its own, such as an adapted base, does not count.
        """
        model = self.models[part]
        scaled = (each for each in model.modules() if hasattr(each, "lr_scale"))
        own = set(model.parameters()) - {weight for each in scaled for weight in each.parameters()}
        count = max(sum(weight.numel() for weight in own), 1)
        return min(max((_PRESET_SIZE / count) ** 0.5, 1), _MOST_RATE_FACTOR)

    def takes_prompts(self, situation: Situation) -> bool:
        """Whether the models draw from prompts as they are, so that there is something to preserve."""
        return self.models.keys() >= {CLIP, PRIOR, DECODER} and not situation.grows

    def preset(self, situation: Situation, automatic: str) -> str:
        """`automatic` is the preset of a run that starts from nothing."""
        if situation.option("distill") is not None:
            return DISTILL_LARGE if self.is_large else DISTILL
        if situation.adapts:
            return ADAPT if automatic == "tiny" else ADAPT_GPU
        if situation.grows or not self.tuned:
            return automatic
        return FINETUNE_LARGE if self.is_large else FINETUNE


def inherit(request: Request) -> Inheritance:
    """Loads what `--from`, `--prior`, `--clip` and `--vae` name."""
    origin, clip = (str(request.get(path) or "") for path in ("init_from", "clip.pretrained"))
    models, drawing = {}, DALLE2Config()
    if origin in request.loaders:
        models = request.loaders[origin]()
    if clip in request.loaders:
        models |= request.loaders[clip]()
    elif clip:
        models[CLIP] = request.clip or load_clip(clip, classes=request.classes)
    if origin and origin not in request.loaders:
        # A model that draws at any size is tuned at the one asked for. Any other grows to it.
        released = find_repository(Origin.of(origin))
        size = request.image_size if released and released.family.any_size else None
        parts = {"prior": request.get("prior_from"), "clip": models.get(CLIP), "classes": request.classes}
        found, drawing = load_model(origin, image_size=sides(size) if size else None, **parts)
        if not (found.prior or found.decoder):
            raise InputError(f"{origin} holds no trained prior or decoder. Give --from a finished run.")
        models |= {name: model for name, model in found._asdict().items() if model is not None}
    return Inheritance(models | autoencoder_of(request), drawing)


def autoencoder_of(request: Request) -> Models:
    """The one that `--vae` names, if any: diffusers', or one that a run holds."""
    if not (name := request.get(VAE)):
        return {}
    origin = Origin.of(str(name))
    record = origin.read_json(CONFIG_FILE) if origin.has(CONFIG_FILE) else {}
    # Version 0.1 named no kind.
    if kind := "vqgan" if record.get("model") == "VQGanVAE" else lookup(record, "config.kind"):
        return {VQGAN: AUTOENCODERS.find(kind).from_pretrained(name)}
    return {VQGAN: AUTOENCODERS.find("diffusers-autoencoder").load(origin)}
