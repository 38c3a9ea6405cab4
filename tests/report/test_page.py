import json
import math
import shutil
import subprocess
import sys

import pytest
import torch

from dalle2_train.engine.trackers import JsonlSink
from dalle2_train.evaluation.report.page import write_report
from diffusion_core import CheckpointError


def page(run):
    return write_report(run).read_text(encoding="utf-8")


def edit_evaluation(run, **changes):
    path = run / "evaluation.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_moved_run_gives_the_same_page(run, tmp_path):
    before = page(run)
    assert page(shutil.copytree(run, tmp_path / "elsewhere" / run.name)) == before
    assert "<script" not in before
    assert "secret" not in before


def test_the_settings_show_no_login_or_token(run):
    places = ["https://me:se/cret@example.org/a", "simplecache::s3://key:secret@bucket/b", "hf://owner/name"]
    config = {"checkpoints": {"copy_to": places, "load_from": "https://example.org/c?token=secret"}}
    (run / "run.json").write_text(json.dumps({"config": config}))
    text = page(run)
    assert "cret" not in text
    assert all(rest in text for rest in ("example.org/a", "bucket/b", "hf://owner/name", "example.org/c"))


def test_samples_over_time_span_the_training(run):
    text = page(run)
    assert text.count("<small>step ") == 8
    assert all(f"<small>{label}</small>" in text for label in ("step 5", "step 100", "real"))


def test_a_run_that_has_only_begun_has_a_report(run):
    (run / "evaluation.json").unlink()
    JsonlSink(run).log("unet2", 1, {"loss": 1.0, "progress": 0.25})
    assert all(
        words in page(run) for words in ("has not been evaluated", "Unet 2 is 25% trained", "<polyline")
    )
    (run / "metrics.jsonl").unlink()
    assert "nothing to judge yet" in page(run)


def test_an_unknown_stage_gets_its_curves(run):
    for step in 1, 2:
        row = {"loss": 1 / step, "validation/agreement": step / 4, "validation/agreement_error": 0.1}
        JsonlSink(run).log("distill", step, row)
        JsonlSink(run).log("clip", 100 + step, {"validation/match": 1.0})
    text = page(run)
    assert "CLIP: Match rate" not in text
    assert "distill: loss" in text and "distill: agreement" in text and "agreement_error" not in text


def test_trouble_in_training_is_named(run):
    troubles = (
        "Training went on after this evaluation",
        "skipped 3 of its steps",
        "rose from 0.01 at step 100",
    )
    assert not any(words in page(run) for words in troubles)
    JsonlSink(run).log("unet1", 200, {"loss": 0.001, "validation/loss": 0.04, "skipped_steps": 3})
    assert all(words in page(run) for words in troubles)


def test_a_single_validation_far_above_the_training_loss_is_named(run):
    JsonlSink(run).log("prior", 50, {"loss": 0.1, "validation/loss": 0.2})
    assert "validation loss is" not in page(run)
    JsonlSink(run).log("unet2", 50, {"loss": 0.1, "validation/loss": 0.9})
    assert "is 0.9, against 0.1 in training" in page(run)


def test_a_training_loss_that_an_adversarial_term_lowers_is_no_sign_of_overfitting(run):
    JsonlSink(run).log("vqgan", 50, {"loss": -0.2, "discriminator/loss": 2.0, "validation/loss": 0.05})
    assert "validation loss is" not in page(run)


def test_a_rising_validation_loss_is_a_fault_only_where_captions_are_shared(run):
    JsonlSink(run).log("clip", 200, {"loss": 0.001, "validation/loss": 1.2})
    text = page(run)
    assert "by heart" in text and "it is overfitting" not in text and "dalle2-train clip" not in text
    edit_evaluation(run, samples=500)
    assert "it is overfitting. Add images" in page(run)


@pytest.mark.parametrize("loss", [3.0, math.nan])
def test_divergence_is_not_taken_for_overfitting_or_for_an_interruption(run, loss):
    for step in 200, 300:
        JsonlSink(run).log("clip", step, {"loss": loss, "lr": 0.002, "validation/loss": 3.0, "progress": 0.5})
    text = page(run)
    assert "The weak link is CLIP: it diverged." in text and "--set clip.train.lr=5.0e-04" in text
    assert "validation loss" not in text and "to resume" not in text
    (run / "evaluation.json").unlink()
    assert "The weak link is CLIP: it diverged." in page(run)


def test_a_spike_and_the_noise_of_small_batches_are_no_divergence(run):
    for step, loss in enumerate([*torch.randn(100).exp().mul(0.05).tolist(), 9.0], start=1):
        JsonlSink(run).log("prior", step, {"loss": loss, "lr": 1e-3})
    assert "diverged" not in page(run)


def test_an_evaluation_that_never_saw_the_collection_says_so(run):
    edit_evaluation(run, scores={"ema": {"pipeline": {"clip_score": 1.0}}})
    assert "cannot tell blobs from pictures" in page(run)


def test_scores_from_few_samples_say_so(run):
    assert "few samples (5)" in page(run)
    edit_evaluation(run, samples=500)
    assert "rest on few" not in page(run)


def test_lost_and_damaged_images_leave_the_rest(run):
    shutil.rmtree(run / "evaluation")
    (run / "samples/unet1/real.png").write_bytes(b"\x89PNG")
    text = page(run)
    assert "image lost" in text
    assert text.count("<img") == 8


def test_images_outside_the_evaluations_folder_stay_out(run):
    edit_evaluation(run, galleries=[{"prompt": None, "pictures": ["../samples/unet1/real.png"]}])
    assert page(run).count("image lost") == 1


def test_a_damaged_evaluation_is_named_and_the_old_report_stays(run):
    before = page(run)
    edit_evaluation(run, scores=[])
    with pytest.raises(CheckpointError, match=r"evaluation\.json is damaged"):
        write_report(run)
    assert (run / "report.html").read_text(encoding="utf-8") == before


def test_the_report_and_the_config_need_no_torch(run):
    script = """
import sys
from dalle2_train.evaluation.config import EvaluationConfig
from dalle2_train.evaluation.report.page import write_report
EvaluationConfig()
write_report(sys.argv[1])
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, run], check=True)
