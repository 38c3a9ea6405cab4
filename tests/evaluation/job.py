"""Validates and evaluates a run, alone or under torchrun: `job.py RUN DATA`."""

import json
import sys
from pathlib import Path

import torch

from dalle2_clip_adapters import load_clip
from dalle2_data import open_source
from dalle2_train.engine.engine import Engine
from dalle2_train.engine.loop import validate_module
from dalle2_train.engine.runtime import make_runtime
from dalle2_train.evaluation import networks
from dalle2_train.evaluation import run as evaluation
from dalle2_train.evaluation.batches import at_most
from dalle2_train.evaluation.networks import NetworkMetric, frechet_distance
from dalle2_unet import Decoder

from .toy import CONFIG, SIZE, clip_inputs, clip_validator, unet_validator


class ColourDistance(NetworkMetric):
    name = "colour distance"

    def _extract(self, images):
        return images.mean((2, 3))

    def score(self, features):
        return frechet_distance(features[:, 0], features[:, 1])


class Brightness(torch.nn.Linear):
    def forward(self, images):
        return images.mean()


def images(batch):
    return {"images": batch.images}


def measure(run, data, patch=setattr):
    runtime = make_runtime("fp32", "cpu")
    layout = {"rank": runtime.process_index, "world_size": runtime.num_processes}
    for module in evaluation, networks:
        patch(module, "load_metrics", lambda config, _: ([ColourDistance()] if config.fid == {} else [], []))
    clip, results = load_clip(Path(run, "clip")), {}
    for count in 1, 41:  # With one sample, a process has none.
        source = at_most(open_source(data), count)

        def batches(source=source):
            return source.scan(16, image_size=SIZE, **layout)

        engine = Engine(Brightness(1, 1), runtime=runtime)
        scores = {
            "validator": validate_module(engine, clip_validator(engine, batches, clip_inputs, CONFIG), clip)
        }
        del scores["validator"]["loss"]  # Its negatives are those of a process's own batches.
        scores["stage"] = unet_validator(engine, batches, images, CONFIG, None)(engine.module)
        config = CONFIG.replace(pictures=5, prompts=8, fid={})
        decoder = Decoder.from_pretrained(Path(run, "decoder"), clip=clip)
        validate = unet_validator(engine, batches, images, config, decoder, clip=clip)
        scores["upsampler"] = validate_module(engine, validate, decoder.stages[1])
        del scores["upsampler"]["loss"]  # Its noise is a process's own.
        train = open_source(data) if count > 1 else None
        scores |= evaluation.evaluate_run(run, source, config, runtime, train=train).scores["ema"]
        results |= {
            f"{count}/{part}/{name}": x for part, named in scores.items() for name, x in named.items()
        }
    return results, layout["rank"]


if __name__ == "__main__":
    results, rank = measure(*sys.argv[1:])
    Path(sys.argv[1], f"rank{rank}.json").write_text(json.dumps(results))
