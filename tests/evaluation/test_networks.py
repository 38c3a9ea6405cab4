"""The real libraries and loading code, on random weights that the tests put where a download would."""

import os
import pickle
import socket
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from dalle2_train.engine.engine import Engine
from dalle2_train.engine.loop import validate_module
from dalle2_train.engine.trackers import read_metrics
from dalle2_train.evaluation.batches import at_most
from dalle2_train.evaluation.config import EvaluationConfig
from dalle2_train.evaluation.networks import available_metrics, frechet_distance, load_metric
from dalle2_train.evaluation.report.page import write_report
from dalle2_train.evaluation.run import evaluate_run
from diffusion_core import ConfigError

from .test_commands import command
from .toy import CONFIG, SIZE, new_clip, new_decoder, unet_validator, write_bars

image = pytest.importorskip("torchmetrics.image")
inception = pytest.importorskip("torch_fidelity.feature_extractor_inceptionv3")

ALL = CONFIG.replace(
    fid={"feature": 64},
    kid={"feature": 64, "subset_size": 10},
    inception_score={"feature": 64, "splits": 10},
    lpips={"net_type": "squeeze", "reduction": "mean"},
)


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    from torchvision.models import SqueezeNet1_1_Weights, squeezenet1_1

    home = tmp_path_factory.mktemp("torch")
    (home / "hub/checkpoints").mkdir(parents=True)
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inception, "load_state_dict_from_url", lambda *args, **kwargs: None)
        patch.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", lambda self, state: None)
        network = inception.FeatureExtractorInceptionV3("inception", ["64"])
    for parameter in network.parameters():
        parameter.mul_(3)  # Or the features of all images would be nearly zero.
    files = {inception.URL_INCEPTION_V3: network, SqueezeNet1_1_Weights.DEFAULT.url: squeezenet1_1()}
    for url, model in files.items():
        torch.save(model.state_dict(), home / "hub/checkpoints" / Path(url).name)
    return home


@pytest.fixture
def cached(hub_cache, offline, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(hub_cache))


@pytest.fixture
def images():
    """Drawn ones that vary, and real ones that are all alike."""
    generated = torch.rand(4, 3, 1, 1).expand(-1, -1, 32, 32) * (0.5 + torch.rand(4, 3, 32, 32) / 2)
    return (generated * 255).round() / 255, torch.full((4, 3, 32, 32), 128 / 255)


def as_bytes(images):
    return (images * 255).round().byte()


def test_the_default_needs_no_weights():
    assert available_metrics(EvaluationConfig()) == (EvaluationConfig(), [])


def test_weights_that_cannot_be_had_are_named_and_left_out():
    config, notices = available_metrics(ALL.replace(kid=None, inception_score=None))
    assert config.downloaded_metrics == []
    assert [notice.split()[2] for notice in notices] == ["fid", "lpips"]
    assert all("no route to the host" in notice and "TORCH_HOME" in notice for notice in notices)
    assert socket.getdefaulttimeout() is None
    assert "TORCH_FORCE_WEIGHTS_ONLY_LOAD" not in os.environ


def test_a_missing_library_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_fidelity", None)
    assert "dalle2-train[metrics]" in available_metrics(CONFIG.replace(fid={}))[1][0]


@pytest.mark.parametrize(
    "options", [{"fid": {"featur": 64}}, {"kid": {"feature": 65}}, {"lpips": {"net_type": "x"}}]
)
def test_a_wrong_keyword_is_an_error_before_training(options):
    with pytest.raises(ConfigError, match=f"evaluation.{next(iter(options))}"):
        available_metrics(CONFIG.replace(**options))


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_weights_file_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "weights.pth").write_bytes(pickle.dumps(Payload()))
    config = CONFIG.replace(fid={"feature_extractor_weights_path": str(tmp_path / "weights.pth")})
    assert available_metrics(config)[0].fid is None
    assert not (tmp_path / "ran").exists()


def test_fid_is_torchmetrics_own_and_pixels_out_of_range_do_not_wrap(cached, images):
    generated, real = images
    theirs = image.FrechetInceptionDistance(feature=64, antialias=False)
    theirs.update(as_bytes(generated), real=False)
    theirs.update(as_bytes(real), real=True)
    ours = load_metric("fid", ALL)
    assert ours.score(ours.features(generated, real)) == pytest.approx(theirs.compute().item(), rel=1e-3)
    assert ours.name == "FID (Inception v3, 64 features)"
    beyond, within = torch.tensor([[1.02, -0.02], [1, 0]]).view(2, 2, 1, 1, 1).expand(-1, -1, 1, 8, 8)
    assert torch.equal(ours.features(beyond, beyond), ours.features(within, within))


@pytest.mark.parametrize("option", ["fid", "kid"])
def test_inception_resizes_as_for_published_scores_unless_asked(cached, images, option):
    plain = load_metric(option, ALL)
    smooth = load_metric(option, ALL.replace(**{option: {"feature": 64, "antialias": True}}))
    reference = inception.FeatureExtractorInceptionV3.forward(plain.inception, as_bytes(images[0]))[0]
    torch.testing.assert_close(plain.features(*images)[:, 0], reference)
    assert not torch.allclose(smooth.features(*images)[:, 0], reference)


def test_inception_score_is_of_the_drawn_images(cached, images):
    varied, alike = torch.eye(4, 3)[..., None, None].expand(-1, -1, 32, 32), images[1]
    metric = load_metric("inception_score", ALL)
    assert metric.score(metric.features(alike, varied)) == pytest.approx(1)
    assert metric.score(metric.features(varied, alike)) > 1.05


def test_lpips_is_torchmetrics_own(cached, images):
    ours = load_metric("lpips", ALL)
    theirs = image.LearnedPerceptualImagePatchSimilarity("squeeze", normalize=True)
    assert ours.score(ours.features(*images)) == pytest.approx(theirs(*images).item())
    assert ours.score(ours.features(images[0], images[0])) == 0


def test_frechet_distance_in_closed_form():
    for count in 3, 200:  # Fewer samples than features give a singular covariance.
        x = torch.randn(count, 16).double()
        assert frechet_distance(x, x) == pytest.approx(0, abs=1e-9)
        expected = (2 * x.mean(0) + 1).square().sum() + 4 * x.var(0).sum()
        assert frechet_distance(x, 3 * x + 1) == pytest.approx(expected.item())
    x, y = (torch.randn(99, 4).double() @ torch.randn(4, 4).double() for _ in range(2))
    assert frechet_distance(x, y) == pytest.approx(
        image.fid._compute_fid(x.mean(0), x.T.cov(), y.mean(0), y.T.cov()).item()
    )


def test_a_run_reports_each_metric_under_the_name_of_its_features(cached, run, splits, runtime, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 56}
    network = transformers.Dinov2Model(transformers.Dinov2Config(hidden_dropout_prob=0.5, **sizes))
    network.save_pretrained(tmp_path / "dinov2-toy")
    config = ALL.replace(
        fid=None, inception_score=None, dinov2=str(tmp_path / "dinov2-toy"), samples=4, pictures=2
    )
    evaluation = evaluate_run(run, splits[1], config, runtime)
    scores, page = evaluation.scores["ema"], write_report(run).read_text(encoding="utf-8")
    names = ["KID (Inception v3, 64 features)", "Fréchet distance (DINOv2 features, dinov2-toy)"]
    assert all(name in scores["decoder"] and name in scores["pipeline"] and name in page for name in names)
    assert "LPIPS (squeeze features, mean)" in scores["decoder"].keys() - scores["pipeline"].keys()
    assert evaluation.notices == []

    metric, real = load_metric("dinov2", config), torch.rand(5, 3, 8, 8)
    assert metric.score(metric.features(real, real)) == pytest.approx(0, abs=1e-6)  # No dropout.


FID, CLIP_SCORE = "FID (Inception v3, 64 features)", "CLIP score (this run's CLIP)"


def unconditional_validator(source, config, **options):
    decoder = new_decoder(unconditional=True)
    engine = Engine(decoder.stages[0])
    batches = partial(at_most(source, 4).scan, 3, image_size=SIZE)
    validate = unet_validator(engine, batches, lambda b: {"images": b.images}, config, decoder, **options)
    return engine, partial(validate_module, engine, validate)


def test_validation_scores_the_given_weights_and_changes_nothing_else(cached, splits):
    engine, validate = unconditional_validator(splits[1], ALL.replace(inception_score=None))
    state = torch.get_rng_state()
    scores = validate(engine.module)
    assert torch.equal(torch.get_rng_state(), state)
    assert set(scores) == {"loss", FID, FID.replace("FID", "KID")}  # Nothing has an original for LPIPS.
    assert unconditional_validator(splits[1], CONFIG)[1](engine.module) == {"loss": scores["loss"]}
    with torch.no_grad():
        for parameter in engine.ema_module.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    assert validate(engine.module) == scores
    assert validate(engine.ema_module)[FID] != scores[FID]


@pytest.mark.parametrize(("fid", "names"), [(None, {"loss"}), ({}, {"loss", CLIP_SCORE})])
def test_validation_goes_on_without_weights_and_adds_clip_score_only_if_asked(fid, names, splits):
    engine, validate = unconditional_validator(splits[1], CONFIG.replace(fid=fid), clip=new_clip().eval())
    assert set(validate(engine.module)) == names


def test_a_run_logs_and_charts_the_metrics_while_it_trains(cached, tmp_path, capsys):
    run, data = tmp_path / "run", tmp_path / "data"
    write_bars(data, 24)
    settings = ["data.held_out=4", "checkpoints.every_steps=1", "evaluation.fid.feature=64"]
    settings += ["evaluation.lpips.net_type=squeeze"]
    options = [word for setting in settings for word in ("--set", setting)]
    status, said = command(capsys, "run", data, "--out", run, "--preset", "debug", "--steps", 2, *options)
    assert status == 0, said
    rows = [row for row in read_metrics(run) if row["stage"] == "unet1" and "validation/loss" in row]
    assert [row["step"] for row in rows] == [1, 2]
    for row in rows:
        for prefix in "validation/", "validation/online/":
            assert row[prefix + FID] > 0
            assert row[prefix + "LPIPS (squeeze features, mean)"] > 0
            assert 0 <= row[prefix + CLIP_SCORE] <= 100
    assert f"Unet 1: {FID}" in (run / "report.html").read_text(encoding="utf-8")
