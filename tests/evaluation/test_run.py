import json
import shutil
from dataclasses import replace

import pytest
import torch

from dalle2_clip_adapters import load_clip
from dalle2_data import open_source
from dalle2_data.embeddings.writing import write_embeddings
from dalle2_prior import DiffusionPrior
from dalle2_train import DALLE2
from dalle2_train.engine.runtime import make_runtime
from dalle2_train.evaluation.batches import generators
from dalle2_train.evaluation.decoder import DecoderEvaluator
from dalle2_train.evaluation.record import read_evaluation
from dalle2_train.evaluation.report.advice import Advice
from dalle2_train.evaluation.report.diagnosis import diagnose, summary
from dalle2_train.evaluation.report.page import write_report
from dalle2_train.evaluation.run import evaluate_run
from dalle2_train.pipeline.config import read_pipeline, write_pipeline
from dalle2_unet import Decoder, VQGanVAE
from diffusion_core import CheckpointError, InputError

from .toy import CONFIG, SIZE, new_clip, new_decoder, new_prior, write_bars


@pytest.fixture
def evaluate(run, splits, runtime):
    def evaluate(held_out=splits[1], train=splits[0], online=False, **options):
        return evaluate_run(run, held_out, CONFIG.replace(**options), runtime, train=train, online=online)

    return evaluate


def weak_parts(evaluation):
    findings = diagnose(evaluation.scores["ema"])
    return {title: finding.verdict for title, finding in findings.items() if finding.level == "weak"}


def change(kind, folder, edit):
    model = kind.from_pretrained(folder)
    with torch.no_grad():
        edit(model)
    model.save_pretrained(folder)


def test_a_sound_run_has_no_weak_stage(run, evaluate):
    evaluation = evaluate(prior_timesteps=(1, 1001))
    assert evaluation.notices == ["The prior is not scored at more steps than the 1,000 that it has."]
    assert read_evaluation(run) == evaluation
    assert (evaluation.samples, evaluation.distinct_captions, evaluation.held_out) == (41, 8, True)
    scores = evaluation.scores["ema"]
    *stages, collection = scores.values()
    assert list(scores) == ["clip", "prior", "unet1", "unet2", "decoder", "pipeline", "collection"]
    assert all((part.get("match") or part["picture_match"]) > 0.9 for part in stages)
    assert collection["neighbour_agrees"] > 0.9
    assert summary(diagnose(scores))[0] in ("good", "fair")
    assert scores["prior"]["similarity_to_image_in_1_steps"] != scores["prior"]["similarity_to_image"]
    assert len(evaluation.comparisons) == sum(len(gallery.pictures) for gallery in evaluation.galleries) == 16
    assert all(len(set(gallery.pictures)) == 4 for gallery in evaluation.galleries)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_scored_images_are_those_that_the_pipeline_gives_users(run, splits, monkeypatch, precision):
    write_pipeline(run, read_pipeline(run).replace(prior_num_samples=2, guidance_rescale=0.5))
    compared, scores = [], DecoderEvaluator.scores
    monkeypatch.setattr(
        DecoderEvaluator, "scores", lambda *both: compared.append(both[0].comparisons) or scores(*both)
    )
    evaluate_run(run, splits[1], CONFIG.replace(pictures=3, batch_size=1), make_runtime(precision, "cpu"))
    [(batch, generated)], pipeline = compared, DALLE2.from_pretrained(run)
    for caption, generator, image in zip(
        batch.captions, generators(batch, "caption"), generated["pipeline"], strict=True
    ):
        assert torch.equal(pipeline(caption, generator=generator), image)


def test_stored_embeddings_go_through_the_pipeline_without_a_clip(run, splits, runtime):
    clip = load_clip(run / "clip")
    shutil.rmtree(run / "clip")
    batch = next(splits[1].scan(4, image_size=SIZE))
    stored = replace(batch, captions=None, text_embed=clip.embed_text(batch.captions).text_embed)
    evaluator = DecoderEvaluator(DALLE2.from_pretrained(run), splits[1], stored, CONFIG, runtime)
    with_clip = DALLE2.from_pretrained(run, clip=clip)
    expected = with_clip(batch.captions, generator=generators(stored, "caption"))
    assert torch.equal(evaluator.from_captions(stored), expected)


def test_a_prior_that_repeats_the_text_is_named(evaluate, monkeypatch):
    monkeypatch.setattr(DiffusionPrior, "sample", lambda self, text_embed, **_: text_embed)
    assert weak_parts(evaluate())["Prior"] == "is no better than the text baseline"


def test_a_prior_that_ignores_the_caption_is_named_and_the_decoder_is_not(run, evaluate, monkeypatch):
    sample = DiffusionPrior.sample

    def deaf(self, text_embed, **options):
        return sample(self, text_embed=text_embed.roll(len(text_embed) // 2, 0), **options)

    monkeypatch.setattr(DiffusionPrior, "sample", deaf)
    evaluation = evaluate()
    assert set(weak_parts(evaluation)) == {"Your collection", "Prior", "Caption to image"}
    said = summary(diagnose(evaluation.scores["ema"]))[1]
    assert said.startswith("The model does not draw what your captions say. The weak link is the prior")


def test_a_decoder_that_ignores_its_embedding_is_named(evaluate, monkeypatch):
    sample = Decoder.sample

    def deaf(self, image_embed=None, **options):
        return sample(self, image_embed=None if image_embed is None else image_embed.roll(8, 0), **options)

    monkeypatch.setattr(Decoder, "sample", deaf)
    weak = weak_parts(evaluate())
    assert weak.keys() == {"Your collection", "Unet 1", "Caption to image"}
    assert weak["Unet 1"] == "largely ignores its embedding"


def test_the_unet_of_a_cascade_that_generates_noise_is_named(run, evaluate):
    untrained = new_decoder((4, SIZE)).stages[1].state_dict()
    change(Decoder, run / "decoder", lambda decoder: decoder.stages[1].load_state_dict(untrained))
    weak = weak_parts(evaluate())
    assert weak["Unet 2"] == "generates noise"
    assert "Unet 1" not in weak


def test_a_latent_unet_is_not_blamed_for_its_autoencoder(run, evaluate, monkeypatch):
    pytest.importorskip("vector_quantize_pytorch")
    vae = VQGanVAE(dim=8, image_size=SIZE, layers=1, use_attn=False, use_vgg_and_gan=False)
    new_decoder(vae=vae).save_pretrained(run / "decoder")
    # An autoencoder that loses the contrast, and a Unet that draws exactly the real image's latents.
    monkeypatch.setattr(VQGanVAE, "encode", lambda self, images: images)
    monkeypatch.setattr(VQGanVAE, "decode", lambda self, latents: 0.45 + latents / 10)
    monkeypatch.setattr(DecoderEvaluator, "from_embeddings", lambda _, batch: 0.45 + batch.images / 10)
    monkeypatch.setattr(
        DecoderEvaluator, "from_captions", lambda _, batch: torch.rand(len(batch), 3, SIZE, SIZE)
    )
    findings = diagnose(evaluate(prompts=0).scores["ema"], Advice(steps={"vqgan": 10}))
    assert summary(findings)[1].startswith("The weak link is the VQGAN: it generates nearly blank images.")
    assert findings["VQGAN"].remedy.endswith("a new --out and --set vqgan.train.steps=40.")
    assert "--set vqgan.train.share=8," in Advice(steps={"vqgan": 10}, shares={"vqgan": 2}).improve("vqgan")
    assert findings["Unet 1"].level == "good"


def test_a_prior_without_sample_timesteps_is_scored_in_fewer_steps_than_all(run, evaluate, monkeypatch):
    shutil.rmtree(run / "decoder")
    new_prior(sample_timesteps=None, standardize_embeds=False).save_pretrained(run / "prior")
    asked = set()
    monkeypatch.setattr(
        DiffusionPrior, "sample", lambda self, text_embed, timesteps, **_: asked.add(timesteps) or text_embed
    )
    assert "after 64 steps and not all 1,000" in evaluate().notices[0]
    assert asked == {64}


def test_an_untrained_clip_is_named_first(run, evaluate):
    new_clip().save_pretrained(run / "clip")
    assert "The weak link is CLIP" in summary(diagnose(evaluate().scores["ema"]))[1]


def test_non_finite_weights_are_named_in_strict_json(run, evaluate):
    change(DiffusionPrior, run / "prior", lambda prior: [p.fill_(torch.nan) for p in prior.parameters()])
    assert weak_parts(evaluate())["Prior"] == "gives non-finite values"
    json.loads((run / "evaluation.json").read_text(), parse_constant=pytest.fail)
    assert "gives non-finite values" in write_report(run).read_text()


def test_online_weights_come_from_the_checkpoints(run, evaluate):
    change(Decoder, run / "decoder", lambda decoder: decoder.stages[0].standardizer.deviation.fill_(1e6))
    scores = evaluate(online=True).scores
    assert list(scores["online"]) == list(scores["ema"])
    assert scores["ema"]["unet1"]["picture_match"] < 0.7 < 0.9 < scores["online"]["unet1"]["picture_match"]
    shutil.rmtree(run / "checkpoints")
    assert "online weights are left out" in evaluate(online=True).notices[0]


def test_online_weights_come_from_the_checkpoint_before_a_damaged_one(run, evaluate, caplog):
    damaged = run / "checkpoints/unet1/step-000000200.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-100])
    assert "unet1" in evaluate(online=True, pictures=4).scores["online"]
    assert f"{damaged} is damaged" in caplog.text and damaged.exists()


def test_evaluation_repeats_and_keeps_only_its_own_images(run, evaluate):
    state = torch.get_rng_state()
    first = evaluate(pictures=4)
    assert torch.equal(torch.get_rng_state(), state)
    files = set((run / "evaluation").iterdir())
    defaults = read_pipeline(run)
    write_pipeline(run, defaults.replace(cond_scale=3))
    assert evaluate(pictures=4).comparisons != first.comparisons
    write_pipeline(run, defaults)
    assert evaluate(pictures=4) == first
    assert set((run / "evaluation").iterdir()) == files


@pytest.mark.parametrize("count", [0, 1])
def test_training_data_stands_in_for_next_to_none_held_out(run, evaluate, splits, count):
    train, held_out = splits[0].split(count)
    evaluation = evaluate(held_out, train, samples=20, pictures=2)
    assert (evaluation.held_out, evaluation.samples) == (False, 20)
    assert "scores are of training data" in write_report(run).read_text()


@pytest.mark.parametrize("count", [1, 2])
def test_a_sample_or_two_convict_nobody(run, evaluate, splits, count):
    findings = diagnose(evaluate(splits[1].split(count)[1], None).scores["ema"])
    assert {finding.level for finding in findings.values()} == {"unclear"}
    write_report(run)


def test_no_data_and_no_models_are_errors(run, evaluate, splits):
    with pytest.raises(InputError, match="no usable samples"):
        evaluate(splits[1].split(0)[1], None)
    for part in "clip", "prior", "decoder":
        shutil.rmtree(run / part)
    with pytest.raises(CheckpointError, match="no finished model"):
        evaluate()


@pytest.mark.parametrize(
    ("missing", "parts"),
    [
        (["prior", "decoder"], ["clip"]),
        (["decoder"], ["clip", "prior"]),
        (["prior"], ["clip", "unet1", "unet2", "decoder"]),
    ],
)
def test_an_unfinished_run_is_scored_as_far_as_it_goes(run, evaluate, missing, parts):
    for part in missing:
        shutil.rmtree(run / part)
    evaluation = evaluate(pictures=4)
    assert list(evaluation.scores["ema"]) == parts
    assert not evaluation.galleries
    assert ("Real and generated" in write_report(run).read_text()) == ("decoder" in parts)


def test_a_prior_on_stored_embeddings_needs_no_clip(run, evaluate, splits, tmp_path):
    clip = load_clip(run / "clip")

    def embed(batch):
        return clip.embed_image(batch.images)[0], clip.embed_text(batch.captions)[0]

    write_embeddings(splits[0], tmp_path / "embeddings", embed, clip.identity, image_size=SIZE)
    for part in "clip", "decoder":
        shutil.rmtree(run / part)
    scores = evaluate(open_source(tmp_path / "embeddings"), None).scores["ema"]
    assert list(scores) == ["prior"]
    assert scores["prior"]["match"] > 0.9


@pytest.mark.parametrize("options", [{}, {"channels": 1, "auto_normalize_img": False}])
def test_an_untrained_unconditional_decoder_generates_noise(tmp_path, runtime, options):
    run, source = tmp_path / "run", write_bars(tmp_path / "data", 12, captioned=False)
    new_decoder([(SIZE, SIZE // 2)], unconditional=True, **options).save_pretrained(run / "decoder")
    evaluation = evaluate_run(run, source, CONFIG, runtime)
    assert weak_parts(evaluation) == {"Unet 1": "generates noise"}
    assert [(gallery.prompt, len(gallery.pictures)) for gallery in evaluation.galleries] == [(None, 16)]
    assert "Real images" in write_report(run).read_text()


def test_data_without_captions_is_refused_for_a_prior(evaluate, tmp_path):
    with pytest.raises(InputError, match="captioned images"):
        evaluate(write_bars(tmp_path / "plain", 8, captioned=False), None)


def test_a_newer_format_is_refused(run, evaluate):
    evaluate(pictures=1)
    path = run / "evaluation.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(CheckpointError, match="format version 99"):
        write_report(run)
