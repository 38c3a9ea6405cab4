"""Sampling beside diffusers and dalle2-pytorch, if they are installed. All networks have random weights."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from dalle2_train import DALLE2
from dalle2_train.pipeline.placement import DTYPES

from ..speed.work import TEXT_POSITIONS, names, prior_and_text
from .machine import precision, seconds_of

Sample = Callable[[], object]
PEERS = {"diffusers": "diffusers", "predecessor": "dalle2_pytorch"}


class Case(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    folder: Path
    batch: int = 8
    steps: int = 25
    prior_width: int = 768
    prior_depth: int = 12
    unet_width: int = 128
    side: int = 64


def prior(library: str, case: Case) -> Sample:
    width, depth, heads = case.prior_width, case.prior_depth, case.prior_width // 64
    if library == "diffusers":  # Its network alone, without a sampler's arithmetic.
        from diffusers import PriorTransformer

        net = PriorTransformer(heads, 64, depth, width).to(case.device, case.dtype).eval()
        tokens = torch.randn(case.batch, TEXT_POSITIONS, width, device=case.device, dtype=case.dtype)
        return lambda: [net(tokens[:, 0], t, tokens[:, 0], tokens) for t in range(case.steps)]
    model, text = prior_and_text(names(library), width, depth, heads, case.batch, case.device.type)
    if library == "ours":
        model.net.to(case.dtype)
    return lambda: model.eval().p_sample_loop((case.batch, width), text_cond=text, timesteps=case.steps)


def decoder(library: str, case: Case) -> Sample:
    lib = names(library)
    unet = lib.Unet(dim=case.unet_width, image_embed_dim=768, cond_dim=64)
    # A whole schedule of few steps, so that both make the same number of calls.
    model = lib.Decoder(unet, image_size=case.side, timesteps=case.steps).to(case.device)
    if library == "ours":
        model.unets.to(case.dtype)
    embed = torch.randn(case.batch, 768, device=case.device)
    return lambda: model.sample(image_embed=embed, cond_scale=2.0)


def diffusers_unet(library: str, case: Case) -> Sample:
    """diffusers' default UNet2DModel, which we load from its folder."""
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    widths = [case.unet_width * factor for factor in (1, 2, 2, 2)]
    unet = UNet2DModel(case.side, block_out_channels=widths, norm_num_groups=min(32, case.unet_width))
    scheduler, shape = DDIMScheduler(), (case.batch, 3, case.side, case.side)
    if library == "ours":
        DDIMPipeline(unet, scheduler).save_pretrained(case.folder / "unet")
        model = DALLE2.from_pretrained(case.folder / "unet").to(case.device)
        model.decoder.unets.to(case.dtype)
        return lambda: model(batch_size=case.batch, sampler="ddim", timesteps=case.steps)
    unet.to(case.device, case.dtype).eval()
    scheduler.set_timesteps(case.steps)

    def sample() -> None:
        """The pipeline's loop, without its conversion to NumPy, which has no bf16."""
        x = torch.randn(shape, device=case.device, dtype=case.dtype)
        for t in scheduler.timesteps:
            x = scheduler.step(unet(x, t).sample, t, x).prev_sample

    return sample


def measure(device: torch.device, folder: Path) -> Iterator[str]:
    case = Case(device, DTYPES[precision(device)], folder)
    if device.type == "cpu":
        case = case._replace(batch=1, steps=2, prior_width=64, prior_depth=1, unet_width=8, side=8)
    installed = [peer for peer, module in PEERS.items() if find_spec(module)]
    works = {
        f"Prior of width {case.prior_width}, {case.prior_depth} layers": (prior, installed),
        f"`Unet(dim={case.unet_width})`, {case.side} px, guidance 2": (
            decoder,
            {"predecessor"} & {*installed},
        ),
    }
    if "diffusers" in installed:
        works[f"`UNet2DModel` of width {case.unet_width}, {case.side} px"] = diffusers_unet, ["diffusers"]
    yield f"A batch of {case.batch}, {case.steps} steps, {precision(device)}. Seconds, at best of three.\n"
    yield "| Work | Ours | diffusers | dalle2-pytorch |\n" + "|---" * 4 + "|"
    for title, (build, peers) in works.items():
        ours = _seconds(build("ours", case), case)
        # The predecessor has no half-precision weights, so it runs under autocast.
        theirs = {peer: _seconds(build(peer, case), case, autocast=peer == "predecessor") for peer in peers}
        cells = (
            f"{theirs[peer]:.3g} ({theirs[peer] / ours:.2f}x)" if peer in theirs else "-" for peer in PEERS
        )
        yield f"| {title} | {ours:.3g} | {' | '.join(cells)} |"


@torch.no_grad()
def _seconds(sample: Sample, case: Case, autocast: bool = False) -> float:
    with torch.autocast(case.device.type, case.dtype, enabled=autocast and case.dtype != torch.float32):
        return min(seconds_of(sample, case.device) for _ in range(3))
