"""A stage with a `max_share` measures whether it holds the run back, and if so trains on."""

import shutil
import signal
from itertools import count
from types import SimpleNamespace

import pytest

from dalle2_train import train
from dalle2_train.engine import meter
from dalle2_train.engine.loop import Loop
from dalle2_train.stages.clip import ClipStage
from dalle2_train.stages.prior import PriorStage
from dalle2_train.workflow.folder import RunFolder
from dalle2_train.workflow.request import make_request
from dalle2_train.workflow.run import execute
from diffusion_core.errors import ConfigError

from .test_plan import planned

# Of 200 seconds the CLIP gets 20, and the prior 20 or at most 90.
SHARES = {"clip.train.share": 1, "prior.train.share": 1, "prior.train.max_share": 8, "decoder.train.share": 8}


@pytest.fixture
def seconds_of(pictures, tmp_path, monkeypatch):
    """Trains by a clock on which each look takes two seconds."""
    monkeypatch.setattr(meter, "time", SimpleNamespace(monotonic=count(0.0, 2.0).__next__))

    def run():
        options = SHARES | {"checkpoints.every_seconds": 1000, "evaluation.prompts": 0}
        train(pictures, tmp_path / "run", preset="debug", minutes=200 / 60, set=options)
        return {stage: done["seconds"] for stage, done in RunFolder(tmp_path / "run").finished.items()}

    return run


@pytest.mark.parametrize(
    ("shortfalls", "least", "most"),
    [([0.01], 18, 30), ([0.9, 0.85], 36, 60), ([0.9, 0.5, 0.3], 68, 100)],
    ids=["good at once", "gains nothing", "gains"],
)
def test_the_prior_gets_the_time_that_helps_it(seconds_of, monkeypatch, shortfalls, least, most):
    measured = iter(shortfalls)
    monkeypatch.setattr(PriorStage, "shortfall", lambda *_: next(measured))
    seconds = seconds_of()
    assert least <= seconds["prior"] <= most and 200 <= sum(seconds.values()) <= 210
    assert seconds_of() == seconds


def test_a_run_that_stops_between_rounds_goes_on_with_them(seconds_of, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PriorStage, "shortfall", stop)
        seconds_of()
    assert seconds_of()["prior"] >= 36


def test_a_round_that_is_stopped_is_taken_to_its_end(seconds_of, monkeypatch):
    step, stopped = Loop._step, []

    def stopping(loop, batches):
        if loop.extends and not stopped:
            stopped.append(loop.budget.seconds)
            signal.raise_signal(signal.SIGTERM)
        step(loop, batches)

    measured = iter([0.9])
    monkeypatch.setattr(PriorStage, "shortfall", lambda *_: next(measured, 0.01))
    monkeypatch.setattr(Loop, "_step", stopping)
    with pytest.raises(SystemExit):
        seconds_of()
    assert seconds_of()["prior"] >= stopped[0]


def test_a_command_in_minutes_rebuilds_a_model_of_another_stage(seconds_of, pictures, tmp_path):
    seconds_of()
    shutil.rmtree(prior := tmp_path / "run" / "prior")
    request, folder = make_request("decoder", pictures), RunFolder(tmp_path / "run")
    execute(request, request.open_data(folder), folder)
    assert prior.is_dir()


def test_the_shortfall_runs_from_perfect_to_chance(pictures):
    config = planned(pictures)
    assert isinstance(config.clip, ClipStage)
    assert config.clip.shortfall({"image_to_text_recall_at_1": 0.75}) == 0.25
    for own, shortfall in (1, 0), (0.6, 0.5), (0.2, 1):
        scores = {"similarity_to_image": own, "similarity_to_unrelated_image": 0.2}
        assert config.prior.shortfall(scores) == pytest.approx(shortfall)
    assert config.prior.shortfall({"similarity_to_image": 0.5}) == config.clip.shortfall({}) == 0


def test_a_unet_takes_no_max_share(pictures):
    with pytest.raises(ConfigError, match=r"decoder\.train\.0 takes no max_share"):
        planned(pictures, "decoder.train.max_share=9")
