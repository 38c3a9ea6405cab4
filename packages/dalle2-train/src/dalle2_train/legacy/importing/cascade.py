"""One decoder from the Unets of several, as LAION's cascade is published."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from dalle2_unet import Decoder
from diffusion_core.config import stated
from diffusion_core.errors import InputError

from ...stages.cascade import PLANNED

# A Decoder has these once for all its Unets, and each Unet depends on them.
_SHARED = ("timesteps", "channels", "auto_normalize_img", "unconditional")
# It has these once too, but only upsamplers read them.
_OF_UPSAMPLERS = (
    "blur_prob",
    "blur_sigma",
    "blur_kernel_size",
    "lowres_downsample_first",
    "lowres_noise_sample_level",
)


class Pick(NamedTuple):
    """One Unet of a decoder. It keeps its number, since only the first Unet takes no smaller image."""

    decoder: Decoder
    number: int
    source: str


def picked(decoder: Decoder, numbers: Sequence[int], source: object) -> list[Pick]:
    """The Unets with those numbers, counted from 1, or all if there are none."""
    count = len(decoder.stages)
    for number in numbers:
        if not 1 <= number <= count:
            raise InputError(f"{source} has no Unet {number}. Give a number from 1 to {count}.")
    return [Pick(decoder, number, str(source)) for number in numbers or range(1, count + 1)]


def joined(picks: Sequence[Pick]) -> Decoder:
    """Each Unet keeps the options that it was trained with. The rest are those of the first one's decoder."""
    picks = sorted(picks, key=lambda pick: pick.number)
    _check_chain(picks)
    first = picks[0].decoder
    if all(pick.decoder is first for pick in picks) and len(picks) == len(first.stages):
        return first
    plans = [pick.decoder.config.stages[pick.number - 1] for pick in picks]
    options: dict[str, Any] = stated(
        first.config, without=("unets", "vae", "image_size", "condition_on_text_encodings")
    )
    options |= {name: getattr(picks[-1].decoder.config, name) for name in _OF_UPSAMPLERS}
    for name in PLANNED.keys() - {"vae", "scheduler"}:  # The predecessor's files state neither.
        options[name] = tuple(getattr(plan, PLANNED[name]) for plan in plans)
    options |= {
        "image_sizes": [plan.size if plan.size[0] != plan.size[1] else plan.size[0] for plan in plans],
        "predict_x_start": tuple(plan.objective == "x0" for plan in plans),
        "predict_v": tuple(plan.objective == "v" for plan in plans),
    }
    unets = [pick.decoder.stages[pick.number - 1].unet for pick in picks]
    clip = next((pick.decoder.clip for pick in picks if pick.decoder.clip is not None), None)
    return Decoder(unets, clip=clip, **options).eval()


def _check_chain(picks: Sequence[Pick]) -> None:
    if (numbers := [pick.number for pick in picks]) != list(range(1, len(picks) + 1)):
        found = ", ".join(f"{pick.number} from {pick.source}" for pick in picks)
        raise InputError(
            f"A cascade needs each of the Unets 1 to {max(numbers)} once, but these are {found}. "
            "Import them in order, and choose each file's with --unet."
        )
    for before, pick in pairwise(picks):
        ours, theirs = pick.decoder.config, before.decoder.config
        gives, takes = theirs.stages[before.number - 1].size, ours.stages[pick.number - 1].lowres_size
        differences = {"the size of the smaller image": (takes, gives)}
        variance = ("learned_variance_constrain_frac",) * ours.stages[pick.number - 1].learned_variance
        differences |= {name: (getattr(ours, name), getattr(theirs, name)) for name in _SHARED + variance}
        for name, (own, other) in differences.items():
            if own != other:
                raise InputError(
                    f"Unet {pick.number} of {pick.source} cannot follow Unet {before.number} of "
                    f"{before.source}: {name} is {own} for one and {other} for the other. "
                    "Give an upsampler that was trained for that Unet."
                )
