import random
from functools import partial

import pytest
import torch
from PIL import Image

from dalle2_train import DALLE2
from dalle2_train.engine.engine import Engine
from dalle2_train.engine.loop import validate_module
from dalle2_train.engine.trackers import read_metrics
from dalle2_train.evaluation.batches import at_most, generators
from dalle2_train.pipeline.images import to_pil
from dalle2_unet import VQGanVAE
from dalle2_unet.images import resize

from .toy import (
    CONFIG,
    SIZE,
    WIDTH,
    clip_inputs,
    clip_validator,
    new_clip,
    new_decoder,
    new_prior,
    prior_validator,
    unet_validator,
    vqgan_validator,
)


def fake_embeddings(batch):
    return {
        "image_embed": batch.images.flatten(1)[:, :WIDTH],
        "text_embed": batch.images.flatten(1)[:, -WIDTH:],
    }


def new_vqgan():
    pytest.importorskip("vector_quantize_pytorch")
    sizes = {"dim": 8, "image_size": SIZE, "layers": 1, "vq_codebook_size": 8, "discr_layers": 1}
    return VQGanVAE(**sizes, use_attn=False, perceptual_loss_weight=0).autoencoder_loss()


KINDS = {
    "vqgan": (new_vqgan, lambda batch: {"images": batch.images}, vqgan_validator),
    "clip": (new_clip, clip_inputs, clip_validator),
    "prior": (lambda: new_prior(standardize_embeds=False), fake_embeddings, prior_validator),
    "stage": (
        lambda: new_decoder(unconditional=True).stages[0],
        lambda b: {"images": b.images},
        partial(unet_validator, decoder=new_decoder(unconditional=True)),
    ),
}


def build(kind, batches, config=CONFIG, **options):
    make, inputs_of, validator = KINDS[kind]
    engine = Engine(make())
    return engine, partial(validate_module, engine, validator(engine, batches, inputs_of, config, **options))


@pytest.mark.parametrize("kind", KINDS)
def test_validation_repeats_exactly_and_leaves_no_trace(kind, splits):
    engine, validate = build(kind, lambda: splits[1].scan(16, image_size=SIZE))
    weights = {name: tensor.clone() for name, tensor in engine.module.train().state_dict().items()}
    states = torch.get_rng_state(), random.getstate()
    first = validate(engine.module)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    assert engine.module.training
    torch.testing.assert_close(engine.module.state_dict(), weights, rtol=0, atol=0)
    torch.rand(5)
    assert validate(engine.module) == first
    assert first["loss"] > 0


@pytest.mark.parametrize("kind", KINDS)
def test_online_validation_does_not_use_the_ema(kind, splits):
    engine, validate = build(kind, lambda: splits[1].scan(16, image_size=SIZE))
    before = validate(engine.module)
    with torch.no_grad():
        for parameter in engine.ema_module.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    assert validate(engine.module) == before
    assert validate(engine.ema_module)["loss"] != before["loss"]


@pytest.mark.parametrize("kind", KINDS)
def test_no_data_gives_no_scores(kind):
    engine, validate = build(kind, list)
    assert validate(engine.module) == {}


def test_the_loss_is_a_mean_over_samples_in_uneven_batches(splits):
    class Brightness(torch.nn.Linear):
        def forward(self, images):
            return images.mean()

    engine, source = Engine(Brightness(1, 1)), at_most(splits[1], 19)
    validate = unet_validator(
        engine, lambda: source.scan(16, image_size=SIZE), KINDS["stage"][1], CONFIG, None
    )
    expected = next(source.scan(19, image_size=SIZE)).images.mean().item()
    assert validate(engine.module) == pytest.approx({"loss": expected})


def test_sorted_data_is_mixed_for_the_contrastive_loss(splits):
    config = CONFIG.replace(batch_size=8)
    engine, validate = build("clip", lambda: splits[0].scan(8, image_size=SIZE), config)
    # In stored order most batches hold one caption, and score 0.
    assert validate(engine.module)["loss"] > 1.5


def test_a_few_samples_come_from_all_over_sorted_data(splits):
    assert len(set(next(at_most(splits[0], 24).scan(64)).captions)) >= 6


@pytest.mark.parametrize("kind", ["stage", "vqgan"])
def test_only_the_ema_leaves_images_and_lost_steps_leave_none(kind, splits, tmp_path):
    folder = tmp_path / "samples"
    engine, validate = build(kind, lambda: splits[1].scan(16, image_size=SIZE), samples=folder)
    validate(engine.module)
    assert not folder.exists()
    for engine.step in 10, 30, 20:
        validate(engine.ema_module)
    names = ["real.png", "step-000000010.png", "step-000000020.png"]
    assert sorted(path.name for path in folder.iterdir()) == names
    assert (folder / names[1]).read_bytes() == (folder / names[2]).read_bytes()
    with Image.open(folder / names[1]) as row:
        assert row.size == (8 * SIZE, SIZE)


def test_an_upsamplers_preview_is_the_pipelines_and_needs_no_other_unet(splits, tmp_path):
    decoder, batch = new_decoder((4, SIZE)), next(splits[1].scan(1, image_size=SIZE))
    engine = Engine(decoder.stages[1])
    options = {"sampler": "ddim", "timesteps": 12, "generator": generators(batch, "validation")}
    expected = DALLE2(decoder=decoder).upscale(resize(batch.images, (4, 4)), **options)
    decoder.stages[0].to("meta")
    validate = unet_validator(engine, lambda: [batch], KINDS["stage"][1], CONFIG, decoder, tmp_path)
    validate_module(engine, validate, engine.ema_module)
    with Image.open(tmp_path / "step-000000000.png") as preview:
        assert preview.tobytes() == to_pil(expected)[0].tobytes()


def test_training_logs_scores_that_show_learning(trained):
    last = {row["stage"]: row for row in read_metrics(trained)}
    for prefix in "validation/", "validation/online/":
        assert last["clip"][f"{prefix}image_to_text_recall_at_1"] > 0.9
        assert (
            last["prior"][f"{prefix}similarity_to_image"] > last["prior"][f"{prefix}control_similarity"] + 0.3
        )
        assert last["unet1"][f"{prefix}loss"] < 0.3


def test_the_loss_takes_no_float64_which_apples_gpus_lack(splits):
    class Without64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert getattr(result, "dtype", None) != torch.float64, function
            return result

    engine, validate = build("stage", lambda: splits[1].scan(16, image_size=SIZE))
    with Without64():
        assert validate(engine.module)["loss"] > 0
