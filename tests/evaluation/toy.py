"""Bars of one colour on one side, and models small enough to learn them in seconds."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from dalle2_clip_adapters import CLIP
from dalle2_data import open_source
from dalle2_prior import DiffusionPrior, DiffusionPriorNetwork
from dalle2_train.engine.config import Budget, CheckpointConfig, EngineConfig, TrackerConfig
from dalle2_train.engine.engine import Engine
from dalle2_train.engine.loop import Loop
from dalle2_train.engine.runtime import make_runtime
from dalle2_train.engine.trackers import open_tracker
from dalle2_train.evaluation import networks
from dalle2_train.evaluation.config import EvaluationConfig
from dalle2_train.evaluation.validation import HeldOut
from dalle2_train.pipeline.config import DALLE2Config, write_pipeline
from dalle2_train.stages.autoencoder import validate_vqgan
from dalle2_train.stages.clip import validate_clip
from dalle2_train.stages.decoder import validate_unet
from dalle2_train.stages.prior import validate_prior
from dalle2_unet import Decoder, Unet

SIZE, WIDTH = 8, 8
COLOURS = {"red": (220, 40, 40), "green": (40, 200, 60), "blue": (50, 70, 230), "yellow": (230, 220, 50)}
CONFIG = EvaluationConfig(pictures=16, prompts=32, batch_size=16)


def validator(validate, engine, batches, inputs_of, config, **options):
    """A stage's validation, bound as the workflow binds it."""
    return partial(validate, HeldOut(engine, batches, inputs_of, config), **options)


clip_validator = partial(validator, validate_clip)
prior_validator = partial(validator, validate_prior)
vqgan_validator = partial(validator, validate_vqgan)


def unet_validator(engine, batches, inputs_of, config, decoder, samples=None, clip=None):
    metrics, _ = networks.load_metrics(config, engine.device)
    options = {"decoder": decoder, "samples": samples, "metrics": metrics, "clip": clip}
    return validator(validate_unet, engine, batches, inputs_of, config, **options)


def write_bars(folder, count, captioned=True):
    """The files are sorted by caption, as a folder of classes is."""
    random = np.random.default_rng(0)
    folder.mkdir()
    for number in range(count):
        kind = number * 8 // count
        colour, side = list(COLOURS)[kind // 2], ("left", "right")[kind % 2]
        pixels = np.full((SIZE, SIZE, 3), random.integers(0, 90), np.uint8)
        pixels[:, slice(0, 4) if side == "left" else slice(4, 8)] = COLOURS[colour] + random.integers(
            -25, 25, 3
        )
        Image.fromarray(pixels).save(folder / f"{number:03d}.png")
        if captioned:
            (folder / f"{number:03d}.txt").write_text(f"{colour} {side}")
    return open_source(folder)


def new_clip():
    text = {"dim_text": 16, "text_enc_depth": 1, "text_heads": 2, "text_dim_head": 8, "text_seq_len": 12}
    image = {"visual_type": "conv", "visual_image_size": SIZE, "dim_image": 16, "visual_enc_depth": 0}
    return CLIP(dim_latent=WIDTH, num_text_tokens=2000, **text, **image)


def new_prior(**options):
    net = DiffusionPriorNetwork(dim=32, depth=1, heads=2, dim_head=16, image_embed_dim=WIDTH, max_text_len=0)
    return DiffusionPrior(net, **{"standardize_embeds": True, "sample_timesteps": 12} | options)


def new_decoder(sizes=(SIZE,), **options):
    lean = {"layout": "lean", "cross_attn": False, "attend_at_middle": False, "init_cross_embed": False}
    shape = {
        "dim": 16,
        "dim_mults": (1,),
        "num_resnet_blocks": 1,
        "init_conv_kernel_size": 3,
        "resnet_groups": 2,
    }
    embed = {} if options.get("unconditional") else {"image_embed_dim": WIDTH}
    unets = [Unet(**shape, **lean, **({} if number else embed)) for number in range(len(sizes))]
    settings = {
        "predict_v": True,
        "learned_variance": False,
        "sample_timesteps": 6,
        "beta_schedule": "cosine",
    }
    return Decoder(unets, image_sizes=sizes, **settings | options)


def clip_inputs(batch):
    return {"text": batch.captions, "images": batch.images, "return_loss": True}


def train_run(run, train, held_out):
    """A CLIP, a prior and a cascade of two Unets, with checkpoints, a log and samples over time."""
    torch.manual_seed(0)
    runtime = make_runtime("fp32", "cpu")

    def learn(name, module, inputs_of, validator, steps, **options):
        engine = Engine(module, EngineConfig(lr=1e-2), runtime)
        validate = validator(engine, lambda: held_out.scan(16, image_size=SIZE), inputs_of, CONFIG, **options)
        with open_tracker(TrackerConfig(console=False), run, runtime) as tracker:
            Loop(
                SimpleNamespace(model=module, engines={name: engine}),
                train.stream(32, image_size=SIZE),
                inputs_of,
                budget=Budget(steps=steps),
                folder=run / "checkpoints" / name,
                tracker=tracker,
                validate=validate,
                checkpoints=CheckpointConfig(every_steps=steps // 2),
            ).fit()
        engine.copy_ema_to_model()

    def embeddings(batch):
        return {
            "image_embed": clip.embed_image(batch.images)[0],
            "text_embed": clip.embed_text(batch.captions)[0],
        }

    clip, prior, decoder = new_clip(), new_prior(), new_decoder((4, SIZE), standardize_embeds=True)
    learn("clip", clip, clip_inputs, clip_validator, 60)
    everything = embeddings(next(train.scan(train.count, image_size=SIZE)))
    prior.fit_embed_statistics(**everything)
    decoder.fit_embed_statistics(everything["image_embed"])
    learn("prior", prior, embeddings, prior_validator, 200)
    inputs = {
        "unet1": lambda batch: {"images": batch.images, "image_embed": clip.embed_image(batch.images)[0]},
        "unet2": lambda batch: {"images": batch.images},
    }
    for (name, inputs_of), stage in zip(inputs.items(), decoder.stages, strict=True):
        learn(name, stage, inputs_of, unet_validator, 200, decoder=decoder, samples=run / "samples" / name)
    for name, model in ("clip", clip), ("prior", prior), ("decoder", decoder):
        model.save_pretrained(run / name)
    write_pipeline(run, DALLE2Config(cond_scale=(1.5, 1.0), prior_num_samples=1))
