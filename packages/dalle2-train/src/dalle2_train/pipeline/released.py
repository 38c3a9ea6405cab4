"""Repositories in diffusers' layout as our models: Karlo, Kandinsky 2.2 and pixel Unets."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from diffusion_core.errors import CheckpointError, InputError, import_extra
from diffusion_core.hub import CARD_FILE, Origin
from diffusion_core.model_folder import CONFIG_FILE
from diffusion_core.released_scheduler import scheduler_options
from diffusion_core.weights import load_outside

from ..layout import PARTS
from .config import DALLE2Config

log = logging.getLogger(__name__)

INDEX_FILE, _SCHEDULER_FILE = "model_index.json", "scheduler_config.json"
# A repository does not state these. They are the defaults of diffusers' pipelines.
PRIOR_STEPS, KARLO_STEPS, KANDINSKY_STEPS = 25, (25, 7), 100
PRIOR_DEFAULTS: dict[str, Any] = {"prior_cond_scale": 4.0, "prior_num_samples": 1, "prior_timesteps": None}
PIXEL_STEPS = 20  # In place of the 1,000 that a DDPM takes.
_SUPPORTED = (
    "We load our own runs and exports, and in diffusers' layout Karlo (UnCLIPPipeline and its variations), "
    "Kandinsky 2.2 (prior, decoder and inpainting) and pixel Unets (DDPMPipeline, DDIMPipeline)."
)


class Family(NamedTuple):
    """What a pipeline class of diffusers has in its repository."""

    decoder: Callable[[Origin, Any], Decoder] | None = None  # From the repository and the CLIP.
    cond_scale: float = 1.0
    prior_scheduler: str | None = None  # The subfolder of the prior's scheduler, if there is a prior.
    has_clip: bool = False
    needs_clip: bool = True
    any_size: bool = False  # Whether it was trained for more than one size.


class Repository(NamedTuple):
    origin: Origin
    family: Family

    @property
    def has_prior(self) -> bool:
        return self.family.prior_scheduler is not None

    def prior(self, clip: Any) -> DiffusionPrior | None:
        from dalle2_prior.pretrained import released_prior

        if self.family.prior_scheduler is None:
            return None
        options = _schedule(self.origin / self.family.prior_scheduler)
        steps = min(PRIOR_STEPS, options["timesteps"])
        self._check_clip(clip)
        module = load_outside(_diffusers().PriorTransformer, self.origin / "prior")
        return released_prior(module, clip, sample_timesteps=steps, **options)

    def decoder(self, clip: Any) -> Decoder | None:
        if self.family.decoder is None:
            return None
        if self.family.needs_clip:
            self._check_clip(clip)
        _diffusers()
        return self.family.decoder(self.origin, clip).eval()

    def defaults(self) -> DALLE2Config:
        if not self.family.needs_clip:
            return DALLE2Config()
        return DALLE2Config(cond_scale=self.family.cond_scale, invert_variations=False, **PRIOR_DEFAULTS)

    def named_prior(self) -> str | None:
        """The prior that the model card names, as Kandinsky's decoders do."""
        from huggingface_hub.repocard import metadata_load

        named: Any = None
        if self.family.needs_clip and not self.family.has_clip:
            card = self.origin.fetch(CARD_FILE) / CARD_FILE
            with suppress(Exception):  # A card that is absent or malformed names nothing.
                named = (metadata_load(card) or {})["prior"]
        named = named[0] if isinstance(named, list) and named else named
        return named if isinstance(named, str) else None

    def show_licence(self) -> None:
        if licence := self.origin.licence():
            log.warning("%s is released under the licence %r.", self.origin, licence[:80])
        elif not self.origin.is_local:
            log.warning("%s states no licence. Read its model card before you use it.", self.origin)

    def _check_clip(self, clip: Any) -> None:
        if clip is None:
            raise InputError(
                f"{self.origin} holds a decoder alone, and its CLIP lies with its prior. Name that: --prior "
                "kandinsky-community/kandinsky-2-2-prior, or prior= in Python."
            )
        if getattr(clip, "unit_length", True):
            raise InputError(
                f"{self.origin} works on its own CLIP's raw embeddings, but a {type(clip).__name__} gives "
                "unit vectors. Use the parts of one released model, and give --clip only such a repository."
            )


def find_repository(origin: Origin) -> Repository | None:
    """The released model at `origin`, or `None` for what looks like ours. Anything else is refused."""
    if origin.has(INDEX_FILE):
        record = origin.read_json(INDEX_FILE)
    elif any(origin.has(f"{part}/{CONFIG_FILE}") for part in PARTS):
        return None
    elif origin.has(CONFIG_FILE):
        record = origin.read_json(CONFIG_FILE)
    elif origin.is_local:
        return None
    else:
        raise CheckpointError(
            f"{origin} has no {INDEX_FILE} and none of our models. {_SUPPORTED} For the files of "
            "dalle2-pytorch, use `dalle2-train import`."
        )
    if "format_version" in record:
        return None
    name = record.get("_class_name")
    if not isinstance(name, str) or name not in _FAMILIES:
        found = f"a model of diffusers, of class {name!s:.80}" if name else "a model of an unknown kind"
        if kind := record.get("model_type"):
            found = f"a model of transformers, of type {kind!s:.80}"
        raise CheckpointError(f"{origin} is {found}. {_SUPPORTED}")
    return Repository(origin, _FAMILIES[name])


def _karlo(origin: Origin, clip: Any) -> Decoder:
    from dalle2_unet.pretrained.karlo import KarloUnet, KarloUpsampler

    first, second = (_schedule(origin / f"{name}_scheduler") for name in ("decoder", "super_res"))
    shared = {name: first.pop(name) for name in ("timesteps", "sampler")}
    if any(second[name] != value for name, value in shared.items()):
        raise CheckpointError(f"The schedulers of {origin} differ in class or length, but should be Karlo's.")
    unets = KarloUnet.load(origin, clip), KarloUpsampler.load(origin)
    return Decoder(
        unets,
        clip=clip,
        channels=unets[0].config.channels,
        image_sizes=[_size(unet) for unet in unets],
        sample_timesteps=[min(steps, shared["timesteps"]) for steps in KARLO_STEPS],
        text_cond_drop_prob=0.3,
        use_bicubic_for_lowres_cond=True,
        **shared,
        **{name: (value, second[name]) for name, value in first.items()},
    )


def _kandinsky(origin: Origin, clip: Any) -> Decoder:
    from dalle2_unet.pretrained.autoencoder import DiffusersAutoencoder
    from dalle2_unet.pretrained.kandinsky import KandinskyUnet

    options = _schedule(origin / "scheduler")
    movq = DiffusersAutoencoder.load(origin / "movq")
    unet = KandinskyUnet.load(origin / "unet", clip, movq.config.latent_dim)
    size, steps = _size(unet, movq.config.downscale), min(KANDINSKY_STEPS, options["timesteps"])
    return Decoder(unet, clip=clip, vae=movq, image_size=size, sample_timesteps=steps, **options)


def _pixel_unet(origin: Origin, _: Any) -> Decoder:
    from dalle2_unet.pretrained.unet2d import DiffusersUnet2D

    flat = not origin.has(f"unet/{CONFIG_FILE}")
    theirs = (origin if flat else origin / "scheduler").read_json(_SCHEDULER_FILE)
    if "beta_schedule" in theirs:  # Only the schedule counts, so a user may have saved it with any sampler.
        theirs |= {"_class_name": "DDPMScheduler"}
    options = scheduler_options(theirs)
    scheduler = options["scheduler"].replace(timestep_spacing="quadratic", steps_offset=0)
    options |= {"sampler": "dpmpp_2m", "scheduler": scheduler}
    unet = DiffusersUnet2D.load(origin if flat else origin / "unet")
    return Decoder(
        unet,
        unconditional=True,
        channels=unet.config.channels,
        image_size=_size(unet),
        sample_timesteps=min(PIXEL_STEPS, options["timesteps"]),
        **options,
    )


def _schedule(folder: Origin) -> dict[str, Any]:
    return scheduler_options(folder.read_json(_SCHEDULER_FILE))


def _size(unet: Any, scale: int = 1) -> Any:
    size = unet.module.config.sample_size
    if not size:
        raise CheckpointError("The Unet's config.json states no sample_size. Add the side of its images.")
    return size * scale if isinstance(size, int) else tuple(side * scale for side in size)


def _diffusers() -> Any:
    return import_extra("diffusers", "dalle2-train", "pretrained")


_KANDINSKY, _PIXELS = Family(_kandinsky, 4.0, any_size=True), Family(_pixel_unet, needs_clip=False)
_KANDINSKY_PRIOR = Family(prior_scheduler="scheduler", has_clip=True)
_FAMILIES = {
    "UnCLIPPipeline": Family(_karlo, 8.0, prior_scheduler="prior_scheduler", has_clip=True),
    "UnCLIPImageVariationPipeline": Family(_karlo, 8.0, has_clip=True),
    "KandinskyV22PriorPipeline": _KANDINSKY_PRIOR,
    "KandinskyV22PriorEmb2EmbPipeline": _KANDINSKY_PRIOR,
    "KandinskyPriorPipeline": _KANDINSKY_PRIOR,  # The class of 2.1, which takes the prior of 2.2 too.
    "KandinskyV22Pipeline": _KANDINSKY,
    "KandinskyV22Img2ImgPipeline": _KANDINSKY,
    "KandinskyV22InpaintPipeline": _KANDINSKY,
    "DDPMPipeline": _PIXELS,
    "DDIMPipeline": _PIXELS,
    "UNet2DModel": _PIXELS,
}
