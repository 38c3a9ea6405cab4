"""Writes the files that every later release must open: `python -m tests.release.store NAME`."""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from dalle2_clip_adapters import CLIP, load_clip
from dalle2_data import write_shapes
from dalle2_prior import DiffusionPrior, DiffusionPriorNetwork
from dalle2_train import DALLE2, DecoderTrainer
from dalle2_unet import Decoder, Unet, VQGanVAE

from ..run.commands import succeed

STORED = Path(__file__).with_name("stored")
STEPS = 4
TEXTS = ["a red circle", "a blue square on white"]
NEW_WORD = "ox"

# The run has the presets' kinds of model, and `models` the kinds that users build by default.
SMALL_CLIP = {
    "visual_image_size": 16, "dim_image": 8, "dim_latent": 8, "dim_text": 4, "text_enc_depth": 1,
    "text_heads": 1, "text_dim_head": 4, "text_seq_len": 77, "num_text_tokens": 600,
}  # fmt: skip
LEAN = {
    "dim": 4, "dim_mults": [1], "num_resnet_blocks": 1, "resnet_groups": 2, "layout": "lean", "patch_size": 2,
    "cross_attn": False, "attend_at_middle": False, "init_cross_embed": False, "init_conv_kernel_size": 3,
    "resnet_pre_norm": True, "zero_init_residual": True,
}  # fmt: skip
OPTIONS = {
    "precision": "fp32",
    "data": {"held_out": 4},
    "clip": {"model": SMALL_CLIP},
    "prior": {"model": {"net": {"dim": 8, "heads": 1, "ff_mult": 2}}},
    "decoder": {
        "model": {"image_sizes": [8, 16], "unets": [LEAN | {"image_embed_mlp": True}, LEAN]},
        "train": [{"batch_size": 4, "lr": 0.01, "optimizer": "muon"}, {"batch_size": 4, "lr": 0.01}],
    },
    "evaluation": {"pictures": 2},
}


def models():
    clip = CLIP(**SMALL_CLIP, visual_patch_size=4, visual_enc_depth=1, visual_heads=1, visual_dim_head=4)
    prior = DiffusionPrior(DiffusionPriorNetwork(dim=8, depth=1, heads=1, max_text_len=4), image_embed_dim=8)
    unet = Unet(
        dim=4, dim_mults=(1, 1), num_resnet_blocks=1, resnet_groups=2, init_cross_embed_kernel_sizes=(3, 5),
        image_embed_dim=8, cond_on_text_encodings=True, text_embed_dim=4, max_text_len=4,
        self_attn=(False, True), sparse_attn=True, attn_heads=1, attn_dim_head=4,
    )  # fmt: skip
    vqgan = VQGanVAE(
        dim=4, image_size=16, layers=1, vq_codebook_size=8, vq_codebook_dim=4, use_attn=False,
        use_vgg_and_gan=False,
    )  # fmt: skip
    return {"clip": clip, "prior": prior, "decoder": Decoder(unet, image_size=8), "vqgan": vqgan}


def wave(*shape):
    """Inputs that depend on no random generator."""
    return (torch.arange(torch.Size(shape).numel()).reshape(shape) * 0.7).sin()


@torch.no_grad()
def outputs(folder):
    """What the networks that are saved in `folder` compute."""
    images, times, embed = wave(2, 3, 16, 16).abs(), torch.tensor([3, 700]), wave(2, 8)
    clip, prior = load_clip(folder / "clip"), DiffusionPrior.from_pretrained(folder / "prior")
    encodings = wave(2, 4, 8) if prior.net.config.max_text_len else None
    found = {
        "text": clip.embed_text(TEXTS).text_embed,
        "image": clip.embed_image(images).image_embed,
        "prior": prior.net(embed, times, text_embed=embed.flip(0), text_encodings=encodings),
    }
    for number, unet in enumerate(Decoder.from_pretrained(folder / "decoder").unets, start=1):
        found[f"unet{number}"] = unet(
            images,
            times,
            image_embed=embed if unet.config.cond_on_image_embeds else None,
            text_encodings=wave(2, 4, 4) if unet.config.cond_on_text_encodings else None,
            lowres_cond_img=images.flip(0) if unet.config.lowres_cond else None,
        )
    if (folder / "vqgan").exists():
        vae = VQGanVAE.from_pretrained(folder / "vqgan")
        found["latents"] = vae.encode(images)
        found["decoded"] = vae.decode(found["latents"])
    return {name: tensor.contiguous() for name, tensor in found.items()}


@torch.no_grad()
def tuned_outputs(run):
    return outputs(run) | {"word": load_clip(run / "clip").embed_text(NEW_WORD).text_embed}


def samples(run):
    """What a seed gives, by each way of generating."""
    model, images = DALLE2.from_pretrained(run), wave(2, 3, 16, 16).abs()
    guided = {"cond_scale": 2.0, "prior_cond_scale": 1.5}
    calls = {
        "default": partial(model, TEXTS),
        "guided": partial(model, TEXTS, sampler="dpmpp_2m_sde", **guided),
        "negative": partial(model, TEXTS, negative_text="a blue circle", sampler="ddpm", **guided),
        "variations": partial(model.variations, images),
        "inpaint": partial(model.inpaint, images, wave(2, 16, 16) > 0, TEXTS),
        "upscale": partial(model.upscale, images[..., :8, :8]),
    }
    return {
        name: call(generator=torch.Generator().manual_seed(0)).contiguous() for name, call in calls.items()
    }


def samples_file(release):
    return STORED / f"{release}-samples.safetensors"


def new_trainer(run):
    return DecoderTrainer(Decoder.from_pretrained(run / "decoder"), lr=0.01, ema_update_every=1)


def train_step(trainer):
    trainer(wave(2, 3, 16, 16).abs(), image_embed=wave(2, 8), unet_number=1)
    trainer.update(1)


def write_run(run, scratch):
    write_shapes(scratch / "data", 12, size=16)
    (scratch / "options.json").write_text(json.dumps(OPTIONS))
    train(run, scratch, "--preset", "debug", "--config", scratch / "options.json")


def write_tuned_run(run, base, scratch):
    """With LoRA adapters, learned words and replay."""
    write_shapes(scratch / "data", 4, size=16)
    for caption in scratch.glob("data/*.txt"):
        caption.write_text(NEW_WORD)
    brief = "precision=fp32", "tuning.samples=4", "evaluation.pictures=2", "evaluation.samples=4"
    train(run, scratch, "--from", base, "--lora", 2, *(f"--set={option}" for option in brief))
    for file in run.rglob("*.json"):  # The run no longer needs its base, so the path may lead nowhere.
        file.write_text(file.read_text().replace(str(base), "/base"))


def train(run, scratch, *options):
    succeed("run", scratch / "data", "--out", run, "--steps", STEPS, *options)
    # Data inside the run is recorded by a relative path.
    succeed("run", shutil.move(scratch / "data", run / "data"), "--out", run)
    (run / "report.html").unlink()
    (run / ".lock").unlink(missing_ok=True)


def write(folder, scratch):
    write_run(folder / "run", scratch)
    write_tuned_run(folder / "tuned", folder / "run", scratch)
    save_file(tuned_outputs(folder / "tuned"), folder / "tuned-outputs.safetensors")
    torch.manual_seed(0)
    for name, model in models().items():
        for weight in model.parameters():
            weight.data += 0.1 * torch.randn_like(weight)  # Layers that start at zero would hide the rest.
        model.half().save_pretrained(folder / "models" / name)  # Half the bytes to keep for good.
    for name in "run", "models":
        save_file(outputs(folder / name), folder / f"{name}-outputs.safetensors")
    trainer = new_trainer(folder / "run")
    for _ in range(STEPS):
        train_step(trainer)
    trainer.save(folder / "trainer.safetensors", epoch=3, last={"embed": wave(2, 8)})
    for path in folder.rglob("*.*"):
        assert str(scratch).encode() not in path.read_bytes(), f"{path} holds a path of this machine"


if __name__ == "__main__":
    if len(sys.argv) != 2 or (STORED / sys.argv[1]).exists():
        sys.exit(f"Give a name that is not yet in {STORED}. What is there is never written again.")
    with tempfile.TemporaryDirectory() as temporary:
        write(Path(temporary, "files"), Path(temporary))
        shutil.move(Path(temporary, "files"), STORED / sys.argv[1])
    save_file(samples(STORED / sys.argv[1] / "run"), samples_file(sys.argv[1]))
