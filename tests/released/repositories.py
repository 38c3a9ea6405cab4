"""Repositories as diffusers lays them out, on random weights. They are tiny, unless other sizes are given."""

import json
from functools import cache
from pathlib import Path
from string import ascii_lowercase
from tempfile import TemporaryDirectory
from typing import NamedTuple

import diffusers
import torch
import transformers
from diffusers.pipelines.deprecated.unclip import UnCLIPTextProjModel


class Sizes(NamedTuple):
    embed: int = 16
    tokens: int = 11  # diffusers fails if the context is as long as a feature map.
    clip_layers: int = 1
    prior_layers: int = 2
    prior_heads: int = 2
    head: int = 8
    widths: tuple[int, ...] = (8, 16)
    blocks: int = 1
    groups: int = 4
    context: int = 24
    sides: tuple[int, int] = (8, 16)


TINY = Sizes()
LETTERS = ["!", *ascii_lowercase]
VOCABULARY = [*LETTERS, *(f"{each}</w>" for each in LETTERS), "<|startoftext|>", "<|endoftext|>"]


class Repositories(NamedTuple):
    karlo: Path  # 8 pixels, then 16.
    karlo_variations: Path
    kandinsky_prior: Path
    kandinsky: Path  # 16 pixels. Its card names the prior; that of the next does not.
    kandinsky_inpaint: Path
    ddpm: Path  # 8 pixels, with subfolders.
    ddpm_flat: Path


_folders = []


@cache
def tiny_repositories():
    """Written once for each process. Copy one before you change it."""
    _folders.append(TemporaryDirectory(prefix="released-"))
    paths = Repositories(*(Path(_folders[-1].name, name) for name in Repositories._fields))
    with torch.random.fork_rng(devices=[]):
        write_karlo(paths.karlo)
        write_karlo(paths.karlo_variations, variations=True)
        write_kandinsky_prior(paths.kandinsky_prior)
        write_kandinsky(paths.kandinsky, card=f"license: apache-2.0\nprior:\n- {paths.kandinsky_prior}")
        write_kandinsky(paths.kandinsky_inpaint, inpaint=True)
        write_ddpm(paths.ddpm)
        write_ddpm(paths.ddpm_flat, flat=True)
    return paths


def write_karlo(folder, sizes=TINY, variations=False):
    def upsampler():
        levels = len(sizes.widths)
        return diffusers.UNet2DModel(
            sample_size=sizes.sides[1],
            in_channels=6,
            down_block_types=["ResnetDownsampleBlock2D"] * levels,
            up_block_types=["ResnetUpsampleBlock2D"] * levels,
            block_out_channels=sizes.widths,
            layers_per_block=sizes.blocks,
            norm_num_groups=sizes.groups,
            add_attention=False,
        )

    parts = _text_tower(sizes) | {
        "text_proj": lambda: UnCLIPTextProjModel(
            clip_embeddings_dim=sizes.embed,
            time_embed_dim=4 * sizes.widths[0],
            cross_attention_dim=sizes.context,
        ),
        "decoder": lambda: context_unet(sizes, in_channels=3, out_channels=6, class_embed_type="identity"),
        "super_res_first": upsampler,
        "super_res_last": upsampler,
        "decoder_scheduler": lambda: diffusers.UnCLIPScheduler(variance_type="learned_range"),
        "super_res_scheduler": diffusers.UnCLIPScheduler,
    }
    if variations:
        parts |= _image_tower(sizes, "feature_extractor")
    else:
        parts |= _prior(sizes, "prior_scheduler", clamp=5.0)
    name = "UnCLIPImageVariationPipeline" if variations else "UnCLIPPipeline"
    _write(folder, name, parts, "license: creativeml-openrail-m")


def write_kandinsky_prior(folder, sizes=TINY):
    parts = (
        _text_tower(sizes) | _image_tower(sizes, "image_processor") | _prior(sizes, "scheduler", clamp=10.0)
    )
    _write(folder, "KandinskyV22PriorPipeline", parts)


def write_kandinsky(folder, sizes=TINY, inpaint=False, card=""):
    parts = {
        "unet": lambda: kandinsky_unet(sizes, inpaint),
        "movq": lambda: diffusers.VQModel(
            down_block_types=["DownEncoderBlock2D", "AttnDownEncoderBlock2D"],
            up_block_types=["AttnUpDecoderBlock2D", "UpDecoderBlock2D"],
            block_out_channels=[32, 32],
            latent_channels=4,
            vq_embed_dim=4,
            num_vq_embeddings=12,
            norm_type="spatial",
        ),
        # One of the two leaves the Unet's variance unused, as the scheduler's config may ask.
        "scheduler": lambda: diffusers.DDPMScheduler(
            beta_start=0.00085,
            beta_end=0.012,
            clip_sample_range=2.0,
            variance_type="fixed_small" if inpaint else "learned_range",
        ),
    }
    _write(folder, "KandinskyV22InpaintPipeline" if inpaint else "KandinskyV22Pipeline", parts, card)


def write_ddpm(folder, flat=False):
    parts = {
        "unet": lambda: diffusers.UNet2DModel(
            sample_size=8,
            down_block_types=["DownBlock2D", "AttnDownBlock2D"],
            up_block_types=["AttnUpBlock2D", "UpBlock2D"],
            block_out_channels=TINY.widths,
            layers_per_block=1,
            norm_num_groups=TINY.groups,
        ),
        "scheduler": lambda: diffusers.DDPMScheduler(num_train_timesteps=50, variance_type="fixed_large"),
    }
    _write(folder, "DDPMPipeline", parts, flat=flat)


def read_parts(folder):
    """The keywords of the repository's pipeline, each loaded by its own library."""
    index, parts = json.loads((folder / "model_index.json").read_text()), {}
    for name in index.keys() - {"_class_name"}:
        library, class_name = index[name]
        cls = UnCLIPTextProjModel if name == "text_proj" else getattr(globals()[library], class_name)
        parts[name] = cls.from_pretrained(str(folder / name))
    return parts


def context_unet(sizes, **options):
    inner = len(sizes.widths) - 1
    return diffusers.UNet2DConditionModel(
        sample_size=sizes.sides[0],
        down_block_types=["ResnetDownsampleBlock2D", *["SimpleCrossAttnDownBlock2D"] * inner],
        mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        up_block_types=[*["SimpleCrossAttnUpBlock2D"] * inner, "ResnetUpsampleBlock2D"],
        block_out_channels=sizes.widths,
        layers_per_block=sizes.blocks,
        norm_num_groups=sizes.groups,
        attention_head_dim=sizes.head,
        cross_attention_dim=sizes.context,
        resnet_time_scale_shift="scale_shift",
        **options,
    )


def kandinsky_unet(sizes, inpaint=False):
    return context_unet(
        sizes,
        in_channels=9 if inpaint else 4,
        out_channels=8,
        encoder_hid_dim=sizes.embed,
        encoder_hid_dim_type="image_proj",
        addition_embed_type="image",
    )


@torch.no_grad()
def randomised(module):
    """Norms, biases and embeddings start as constants, which would hide faults."""
    for weight in module.parameters():
        if weight.min() == weight.max():
            weight += 0.1 * torch.randn_like(weight)
    if hasattr(module, "clip_std"):
        module.clip_std.uniform_(0.5, 1.5)
    return module.eval()


def _tower(sizes):
    return {
        "hidden_size": sizes.embed,
        "projection_dim": sizes.embed,
        "intermediate_size": 4 * sizes.embed,
        "num_hidden_layers": sizes.clip_layers,
        "num_attention_heads": sizes.embed // sizes.head,
    }


def _text_tower(sizes):
    vocabulary = {token: number for number, token in enumerate(VOCABULARY)}
    ids = {"pad_token_id": 0, "bos_token_id": len(vocabulary) - 2, "eos_token_id": len(vocabulary) - 1}
    config = transformers.CLIPTextConfig(
        vocab_size=len(vocabulary), max_position_embeddings=sizes.tokens, **ids, **_tower(sizes)
    )
    return {
        "text_encoder": lambda: transformers.CLIPTextModelWithProjection(config),
        "tokenizer": lambda: transformers.CLIPTokenizer(
            vocab=vocabulary, merges=[], pad_token="!", model_max_length=sizes.tokens
        ),
    }


def _image_tower(sizes, processor):
    side = sizes.sides[1]
    config = transformers.CLIPVisionConfig(image_size=side, patch_size=side // 2, **_tower(sizes))
    return {
        "image_encoder": lambda: transformers.CLIPVisionModelWithProjection(config),
        processor: lambda: transformers.CLIPImageProcessor(size=side, crop_size=side),
    }


def _prior(sizes, scheduler, clamp):
    return {
        "prior": lambda: diffusers.PriorTransformer(
            num_attention_heads=sizes.prior_heads,
            attention_head_dim=sizes.head,
            num_layers=sizes.prior_layers,
            embedding_dim=sizes.embed,
            num_embeddings=sizes.tokens,
        ),
        scheduler: lambda: diffusers.UnCLIPScheduler(prediction_type="sample", clip_sample_range=clamp),
    }


def _write(folder, pipeline, parts, card="", flat=False):
    """One part at a time, each seeded by its name, so that repositories share the parts of one name."""
    index = {"_class_name": pipeline}
    for name, build in parts.items():
        torch.manual_seed(sum(name.encode()))
        part = build()
        part = randomised(part) if isinstance(part, torch.nn.Module) else part
        part.save_pretrained(str(folder if flat else folder / name))
        index[name] = [type(part).__module__.partition(".")[0], type(part).__name__]
        del part
    (folder / "model_index.json").write_text(json.dumps(index))
    if card:
        (folder / "README.md").write_text(f"---\n{card}\n---\n")
