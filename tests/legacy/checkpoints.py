"""Checkpoints in the predecessor's forms, made without it.

`predecessor.json` holds the names and shapes in a tiny decoder and prior of dalle2-pytorch 1.15.6, and the
outputs that it computed from `weights(kind)` and `inputs(kind)`.
"""

import copy
import json
import zlib
from pathlib import Path

import numpy as np
import torch

from diffusion_core import NoiseScheduler

RECORD = json.loads(Path(__file__).with_name("predecessor.json").read_text())
WIDTH = 16
X_CLIP = {
    "dim_text": WIDTH,
    "dim_image": 8,
    "dim_latent": WIDTH,
    "text_enc_depth": 1,
    "visual_enc_depth": 1,
    "text_heads": 1,
    "visual_heads": 1,
    "text_seq_len": 6,
    "num_text_tokens": 1000,
    "visual_image_size": 8,
    "visual_patch_size": 4,
}


def noise(name, shape):
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).randn(*shape)).float()


def config(kind, **changes):
    return {kind: copy.deepcopy(RECORD[kind]["config"]) | changes}


def weights(kind, salt=""):
    state = {name: 0.3 * noise(name + salt, shape) for name, shape in RECORD[kind]["shapes"].items()}
    betas = NoiseScheduler("cosine", RECORD[kind]["config"]["timesteps"]).betas
    return state | {"noise_scheduler.betas" if kind == "prior" else "noise_schedulers.0.betas": betas}


def inputs(kind):
    noisy = noise("noisy", (1, WIDTH) if kind == "prior" else (1, 3, 2, 2))
    condition = {"text_embed" if kind == "prior" else "image_embed": noise("embed", (1, WIDTH))}
    if kind == "prior":
        condition["text_encodings"] = noise("encodings", (1, 2, WIDTH))
    return (noisy, torch.tensor([3])), condition


def output(model, kind):
    arguments, condition = inputs(kind)
    with torch.no_grad():
        return (model.net if kind == "prior" else model.unets[0])(*arguments, **condition).flatten()


def matches(model, kind):
    expected = torch.tensor(RECORD[kind]["output"])
    return bool((output(model, kind) - expected).abs().max() <= 1e-4 * expected.abs().max())


def trainer_save(kind, ema_step=5):
    """Its EMA holds `weights(kind)`, and its online model other weights."""
    averaged, online = weights(kind), weights(kind, "online")
    if kind == "prior":
        ema = {f"ema_model.{name}": x for name, x in averaged.items()} | {"step": torch.tensor(ema_step)}
        return {"model": online, "ema": ema, "ema_model": averaged, "version": "1.15.6"}
    ema = {name.replace("unets.0.", "0.ema_model."): x for name, x in averaged.items() if "unets" in name}
    return {"model": online, "ema": ema | {"0.step": torch.tensor(ema_step)}, "version": "1.15.6"}


def with_clip(state, clip):
    return state | {f"clip.clip.{name}": tensor for name, tensor in clip.state_dict().items()}


def save(folder, content, name="model.pth"):
    torch.save(content, folder / name)
    return folder / name
