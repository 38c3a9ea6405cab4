"""Do imported weights compute what they did in dalle2-pytorch 1.15.6, under random options?

    python -m benchmarks.parity [--cases 60] [--seed 0]

Needs the predecessor in the same environment. Each case builds one of its decoders and one of its priors,
gives them random weights, saves them, imports the files and compares the networks' outputs.
"""

import argparse
import random
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dalle2_pytorch as predecessor
import torch
from torch import Tensor, nn

from dalle2_train import import_checkpoint

TOLERANCE = 1e-4
BATCH, EMBED, TEXT = 2, 24, 20

UNET_CHOICES: dict[str, list[Any]] = {
    "dim": [8, 16],
    "dim_mults": [[1], [1, 2], [1, 1], [1, 2, 3]],
    "cond_dim": [None, 12],
    "num_image_tokens": [1, 4],
    "num_time_tokens": [1, 2],
    "attn_dim_head": [8, 16],
    "attn_heads": [1, 3],
    "max_text_len": [3, 9],
    "init_cross_embed_kernel_sizes": [[3, 7, 15], [5, 3]],
    "init_conv_kernel_size": [3, 7],
    "cross_embed_downsample_kernel_sizes": [[2, 4], [4, 2, 6]],
    "final_conv_kernel_size": [1, 3],
}
UNET_LEVEL_CHOICES = {"self_attn": [False, True], "resnet_groups": [1, 2, 4], "num_resnet_blocks": [1, 2]}
UNET_FLAGS = (
    "sparse_attn",
    "attend_at_middle",
    "cosine_sim_cross_attn",
    "cosine_sim_self_attn",
    "self_cond",
    "cond_on_text_encodings",
    "add_image_embeds_to_time",
    "init_cross_embed",
    "resnet_weight_standardization",
    "cross_embed_downsample",
    "memory_efficient",
    "scale_skip_connection",
    "pixel_shuffle_upsample",
    "combine_upsample_fmaps",
)
PRIOR_CHOICES: dict[str, list[Any]] = {
    "dim": [16, 24],
    "depth": [1, 2, 3],
    "dim_head": [8, 32, 48],
    "heads": [1, 3],
    "ff_mult": [1, 4],
    "num_timesteps": [None, 1000],
    "num_time_embeds": [1, 2],
    "num_image_embeds": [1, 3],
    "num_text_embeds": [1, 2],
    "max_text_len": [3, 9, 150],
}
PRIOR_FLAGS = ("self_cond", "norm_in", "norm_out", "final_proj", "normformer", "rotary_emb")


def draw(choices: dict[str, list[Any]], flags: tuple[str, ...] = ()) -> dict[str, Any]:
    choices = choices | {flag: [False, True] for flag in flags}
    return {name: random.choice(values) for name, values in choices.items()}


def draw_unet() -> dict[str, Any]:
    unet = draw(UNET_CHOICES, UNET_FLAGS) | {"image_embed_dim": EMBED, "text_embed_dim": TEXT}
    return unet | {
        name: random.choices(values, k=len(unet["dim_mults"])) for name, values in UNET_LEVEL_CHOICES.items()
    }


def imported(model: nn.Module, config: dict[str, Any]) -> Any:
    """Randomise `model`, so that no zero or unit weight hides a difference, and import it."""
    for weight in model.eval().parameters():
        if weight.requires_grad:
            weight.add_(0.1 * torch.randn_like(weight))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.pth")
        torch.save(model.state_dict(), file)
        return import_checkpoint(file, config)


def encodings(width: int) -> Tensor:
    padded = torch.randn(BATCH, 6, width)
    padded[0, 2:] = 0
    return padded


def gap(theirs: Tensor, ours: Tensor) -> float:
    return ((theirs - ours).abs().max() / theirs.abs().max()).item()


def decoder_gaps(section: dict[str, Any]) -> Iterator[float]:
    options = {name: value for name, value in section.items() if name != "unets"}
    theirs = predecessor.Decoder([predecessor.Unet(**unet) for unet in section["unets"]], **options)
    ours = imported(theirs, {"decoder": section})
    for old, new, size in zip(theirs.unets, ours.unets, section["image_sizes"], strict=True):
        noisy, estimate, lowres = torch.randn(3, BATCH, section["channels"], size, size)
        times, levels = torch.randint(1000, (2, BATCH))
        offered = {
            "image_embed": (new.config.cond_on_image_embeds, torch.randn(BATCH, EMBED)),
            "text_encodings": (new.config.cond_on_text_encodings, encodings(TEXT)),
            "self_cond": (new.config.self_cond, estimate),
            "lowres_cond_img": (new.config.lowres_cond, lowres),
            "lowres_noise_level": (new.config.lowres_noise_cond, levels),
        }
        inputs = {"image_embed": None} | {name: value for name, (read, value) in offered.items() if read}
        for drop in (0.0, 1.0):
            drops = {"image_cond_drop_prob": drop, "text_cond_drop_prob": drop}
            yield gap(old(noisy, times, **inputs, **drops), new(noisy, times, **inputs, **drops))


def prior_gaps(net: dict[str, Any]) -> Iterator[float]:
    width = net["dim"]
    theirs = predecessor.DiffusionPrior(predecessor.DiffusionPriorNetwork(**net), image_embed_dim=width)
    ours = imported(theirs, {"prior": {"net": net, "image_embed_dim": width}})
    noisy, estimate, text_embed = torch.randn(3, BATCH, width)
    times = torch.randint(1000, (BATCH,))
    inputs = {"text_embed": text_embed, "self_cond": estimate if net["self_cond"] else None}
    for text in ({"text_encodings": encodings(width)}, {}, {"text_cond_drop_prob": 1.0}):
        yield gap(theirs.net(noisy, times, **inputs, **text), ours.net(noisy, times, **inputs, **text))


def draw_decoder() -> dict[str, Any]:
    count = random.choice([1, 2])
    return draw({"channels": [1, 3, 4], "unconditional": [False, False, False, True]}) | {
        "unets": [draw_unet() for _ in range(count)],
        "image_sizes": [16, 24][:count],
        "learned_variance": [random.random() < 0.5 for _ in range(count)],
        "use_noise_for_lowres_cond": [False, random.random() < 0.5][:count],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    random.seed(arguments.seed)
    torch.manual_seed(arguments.seed)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")

    failures = 0
    kinds = {
        "decoders": (draw_decoder, decoder_gaps),
        "priors": (lambda: draw(PRIOR_CHOICES, PRIOR_FLAGS), prior_gaps),
    }
    for kind, (draw_options, gaps) in kinds.items():
        cases = [draw_options() for _ in range(arguments.cases)]
        worst = torch.stack([torch.tensor(list(gaps(options))).max() for options in cases])
        for options, value in zip(cases, worst, strict=True):
            if not value <= TOLERANCE:
                failures += 1
                print(f"differs by {value:.1e}: {options}")
        print(f"{len(cases)} {kind}: largest difference {worst.max():.1e} of the output's scale")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
