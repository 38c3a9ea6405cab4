import json
import shutil

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from dalle2_train.pipeline.dalle2 import DALLE2
from diffusion_core import InputError

from ..core.hub_server import local_hub
from .models import differ, seeds, tiny_clip, tiny_dalle2, tiny_decoder, tiny_prior


def test_the_predecessors_call_forms(model):
    ids = model.clip.tokenize(["a cat", "a dog"])
    assert model("a cat").shape == model(ids[:1]).shape == (3, 8, 8)
    assert model(["a cat"]).shape == (1, 3, 8, 8)
    assert model(("a cat", "a dog")).shape == model(ids).shape == (2, 3, 8, 8)
    assert isinstance(model("a cat", 2.0, 3.0, True), Image.Image)
    assert [image.size for image in model(["a", "b"], return_pil_images=True)] == [(8, 8)] * 2
    assert model("a cat", batch_size=3).shape == (3, 3, 8, 8)
    assert_close(model(ids, generator=seeds(1, 2)), model(["a cat", "a dog"], generator=seeds(1, 2)))


def test_a_built_model_has_the_predecessors_defaults(model):
    assert model.prior_num_samples == 2
    assert_close(model("a cat", generator=seeds(0)), model("a cat", 1.0, 1.0, generator=seeds(0)))


@pytest.mark.parametrize(
    "option",
    [
        {"text": "a dog"},
        {"cond_scale": 5.0},
        {"prior_cond_scale": 5.0},
        {"guidance_rescale": 1.0},
        {"negative_text": "a dog"},
        {"sampler": "ddpm"},
        {"timesteps": 2},
        {"generator": seeds(1)},
    ],
)
def test_each_option_changes_the_image(model, option):
    usual = {"text": "a cat", "cond_scale": 3.0}
    assert differ(model(**usual, generator=seeds(0)), model(**usual | {"generator": seeds(0)} | option))


def test_a_negative_prompt_acts_through_either_guidance_and_is_refused_without(model):
    call = {"text": "a cat", "prior_cond_scale": 3.0}
    assert differ(model(**call, generator=seeds(0)), model(**call, negative_text="a dog", generator=seeds(0)))
    with pytest.raises(InputError, match="guidance, which is off"):
        model("a cat", negative_text="a dog")


def test_more_candidates_change_what_the_prior_keeps():
    model, prompts = tiny_dalle2({"prior_num_samples": 1}), ["a cat"] * 4
    one = model(prompts, generator=seeds(0, 1, 2, 3))
    model.prior_num_samples = 8
    assert differ(one, model(prompts, generator=seeds(0, 1, 2, 3)))


def test_a_image_depends_on_its_seed_and_not_on_its_batch(cascade):
    prompts, call = ["a cat", "a dog", "a cow"], {"negative_text": "a hen"}
    together = cascade(prompts, generator=seeds(5, 6, 7), **call)
    assert_close(together[1], cascade("a dog", generator=seeds(6), **call), atol=1e-4, rtol=0)
    assert_close(
        together, cascade(prompts, generator=seeds(5, 6, 7), max_batch_size=2, **call), atol=1e-4, rtol=0
    )
    assert_close(
        cascade(prompts, generator=seeds(5)[0])[0], cascade("a cat", generator=seeds(5)[0]), atol=1e-4, rtol=0
    )


def test_a_decoder_that_reads_text_gets_it_from_the_priors_clip():
    clip = tiny_clip()
    model = DALLE2(prior=tiny_prior(clip), decoder=tiny_decoder(None, reads_text=True))
    seen = []
    model.decoder.unets[0].conditioner.text.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model("a cat", cond_scale=2.0, negative_text="a dog")
    assert_close(torch.cat(seen), clip.embed_text(["a cat", "a dog"]).text_encodings)


def test_images_are_in_the_unit_range_whatever_the_decoder_works_in(images):
    results = []
    for normalize in (True, False):
        torch.manual_seed(1)
        model = tiny_dalle2(auto_normalize_img=normalize)
        results.append(model.variations(images, generator=seeds(0, 1)))
    assert_close(*results, atol=1e-4, rtol=0)


def test_an_unconditional_model_generates_without_prompts(tmp_path):
    DALLE2(decoder=tiny_decoder(None, unconditional=True)).save_pretrained(tmp_path)
    model = DALLE2.from_pretrained(tmp_path)
    assert model(batch_size=3).shape == (3, 3, 8, 8)
    with pytest.raises(InputError, match="takes no prompt"):
        model("a cat")


def test_saving_keeps_the_images_and_the_defaults(tmp_path):
    model = tiny_dalle2(
        {"cond_scale": 3.0, "prior_cond_scale": 2.0, "prior_num_samples": 1, "guidance_rescale": 0.5}
    )
    model.save_pretrained(tmp_path / "first")
    loaded = DALLE2.from_pretrained((tmp_path / "first").rename(tmp_path / "moved"))
    assert loaded.config == model.config
    assert_close(loaded("a cat", generator=seeds(0)), model("a cat", 3.0, 2.0, generator=seeds(0)))


def test_an_imported_folder_needs_no_defaults_and_takes_a_clip(model, tmp_path):
    model.save_pretrained(tmp_path / "run")
    (tmp_path / "run/pipeline.json").unlink()
    clip = (tmp_path / "run/clip").rename(tmp_path / "clip")
    with pytest.raises(InputError, match="--clip NAME"):
        DALLE2.from_pretrained(tmp_path / "run")("a cat")
    loaded = DALLE2.from_pretrained(tmp_path / "run", clip=clip)
    assert_close(loaded("a cat", generator=seeds(0)), model("a cat", generator=seeds(0)))
    with pytest.raises(InputError, match="different CLIPs"):
        DALLE2.from_pretrained(tmp_path / "run", clip=tiny_clip())


def test_a_hub_id_is_downloaded(model, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path / "model")
    with local_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("owner/model", tmp_path / "model")
        assert DALLE2.from_pretrained("owner/model").clip.identity == model.clip.identity


def test_a_wrong_folder_is_named_for_what_it_is(model, tmp_path):
    def refused(folder, message):
        with pytest.raises(InputError, match=message):
            DALLE2.from_pretrained(folder)

    refused(tmp_path / "absent", "not a folder")
    refused(tmp_path, "holds no decoder")
    model.save_pretrained(tmp_path)
    refused(tmp_path / "decoder", "one model alone")
    record = json.loads((tmp_path / "pipeline.json").read_text())
    (tmp_path / "pipeline.json").write_text(json.dumps(record | {"format_version": 99}))
    refused(tmp_path, "format version 99")
    (tmp_path / "pipeline.json").write_text(json.dumps(record | {"config": {"cond_scal": 2}}))
    refused(tmp_path, "pipeline.json.*Did you mean 'cond_scale'")
    shutil.rmtree(tmp_path / "decoder")
    (tmp_path / "checkpoints").mkdir()
    refused(tmp_path, "not finished")


def test_parts_that_do_not_belong_together_are_refused(model):
    with pytest.raises(InputError, match="different CLIPs"):
        DALLE2(prior=tiny_prior(tiny_clip()), decoder=model.decoder)
    with pytest.raises(InputError, match="width 16, but decoder takes 8"):
        DALLE2(prior=tiny_prior(None, 16), decoder=model.decoder)
    with pytest.raises(InputError, match="decoder is a DiffusionPrior"):
        DALLE2(prior=model.decoder, decoder=model.prior)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({}, "prompt is missing"),
        ({"text": []}, "should be a string"),
        ({"text": "a", "timestep": 3}, "Did you mean 'timesteps'"),
        ({"text": ["a", "b"], "batch_size": 3}, "text has 2 items, but should have 1 or 3"),
        ({"text": "a", "batch_size": 0}, "batch_size is 0"),
    ],
)
def test_a_wrong_call_is_explained(model, call, message):
    with pytest.raises(InputError, match=message):
        model(**call)


def test_each_word_that_the_clip_never_saw_is_named_once(recwarn):
    model = tiny_dalle2({"cond_scale": 2.0})
    model.clip.text_encoder.note_seen(model.clip.tokenize("a red circle"))
    model("A red circle!")
    model(["a red zebra", "a purple zebra"])
    model("a zebra", negative_text="purple fog")
    named = [str(warning.message).partition(" in training")[0] for warning in recwarn]
    assert named == ["This model never saw 'zebra', 'purple'", "This model never saw 'fog'"]


def test_saving_never_mixes_two_models_parts(model, tmp_path):
    model.save_pretrained(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    with pytest.raises(InputError, match="another model's prior"):
        DALLE2(decoder=tiny_decoder(model.clip)).save_pretrained(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before
    other = tiny_dalle2()
    other.save_pretrained(tmp_path)
    assert DALLE2.from_pretrained(tmp_path).clip.identity == other.clip.identity
