import math

import pytest
import torch
from PIL import Image

from dalle2_train.engine.trackers import JsonlSink
from dalle2_train.evaluation.record import Comparison, Evaluation, Gallery, write_evaluation, write_images
from diffusion_core.files import write_json

CAPTIONS = [
    "<script>document.title = 'ran'</script>",
    '"><img src=x onerror="document.title = \'ran\'">',
    "{{ 7 * 7 }} &amp; </figcaption></svg><!--",
    "ein Kätzchen, 小猫, قطة",
    "W" * 3000,
]


@pytest.fixture
def run(tmp_path):
    """What training and evaluation leave behind, with markup wherever a user's text can get in."""
    run = tmp_path / "<i>run"
    write_json(
        run / "run.json",
        {"data": "https://example.org/0.tar?token=secret", "config": {"preset": CAPTIONS[0]}},
    )
    for stage in "clip", "unet1":
        for step in range(10, 101, 10):
            row = {
                "loss": 50 / step**2,
                "lr": 1e-3,
                "grad_norm": math.nan,
                "seconds": step,
                "progress": step / 100,
            }
            JsonlSink(run).log(stage, step, row | {"validation/loss": 1 / step})
    (run / "samples/unet1").mkdir(parents=True)
    for name in "real", *(f"step-{step:09d}" for step in range(5, 101, 5)):
        Image.new("RGB", (64, 8), "teal").save(run / f"samples/unet1/{name}.png")
    [file] = write_images(run, torch.rand(1, 3, 8, 8))
    evaluation = Evaluation(
        held_out=True,
        samples=5,
        distinct_captions=5,
        steps={"clip": 100, "unet1": 100},
        notices=[CAPTIONS[0]],
        scores={"ema": {"clip": {"match": 0.5, "match_error": 0.01}, "decoder": {CAPTIONS[1]: 12.5}}},
        comparisons=[
            Comparison(caption=text, real=file, reconstruction=file, drawn=file) for text in CAPTIONS
        ],
        collection=[
            Comparison(caption=text, drawn=file, nearest=file, nearest_caption=text[::-1] + text)
            for text in CAPTIONS
        ],
        galleries=[Gallery(prompt=text, pictures=[file] * 4) for text in CAPTIONS],
    )
    write_evaluation(run, evaluation)
    return run
