"""Each remedy can be typed as it stands."""

import re
import shlex

import pytest

from dalle2_train.evaluation.report.advice import PRESERVE, Advice
from dalle2_train.workflow.folder import RunFolder

from ..evaluation.toy import write_bars
from ..release.projects import ROOT
from ..run.commands import succeed

BRIEF = "--preset", "debug", "--set", "evaluation.pictures=1", "--set", "evaluation.prompts=0"


def test_each_command_trains_its_stage_for_longer(tmp_path):
    data, run, new = tmp_path / "data", tmp_path / "run", tmp_path / "new"
    write_bars(data, 8)
    succeed("run", data, "--out", run, "--steps", 1, "--set", "prior.train.steps=1", *BRIEF)
    advice, places = Advice(steps={"clip": 1, "prior": 1, "unet1": 1}), {"DATA": data, "RUN": run}
    for stage in "prior", "unet1":
        words = shlex.split(re.search(r"dalle2-train (.*)", advice.improve(stage))[1])
        succeed(*(places.get(word, word) for word in words))
        assert RunFolder(run).finished[stage]["steps"] == 4
    option = re.search(r"a new --out and (.*)\.", advice.improve("clip"))[1]
    succeed("run", data, "--out", new, "--steps", 1, *BRIEF, *option.split())
    assert RunFolder(new).finished["clip"]["steps"] == 4


@pytest.mark.parametrize("stage", ["clip", "prior", "vqgan", "unet1", "unet2"])
def test_each_flag_and_option_exists(stage):
    surface = (ROOT / "tests/release/surface.txt").read_text()
    advice = Advice(steps=dict.fromkeys([stage, "unet2"], 1))
    text = " ".join([advice.improve(stage), advice.lower_rate(stage), advice.new_captions, PRESERVE])
    for flag in re.findall(r"--[\w-]+", text):
        assert re.search(rf"{flag}\b", surface), flag
    for option in re.findall(r"--set ([\w.]+)=", text):
        assert f"run option {re.sub(r'[.][0-9]', '', option)}=" in surface


def test_more_time_is_advised_only_where_it_can_help():
    advice = Advice({"prior": 5, "unet1": 5}, diverged={"unet1": 0.002}, overfitting=frozenset({"prior"}))
    assert advice.improve("unet1").endswith("--set decoder.train.0.lr=5.0e-04")
    assert advice.improve("prior").startswith("Add images")
    assert advice.improve("prior", by_heart=True).endswith("--steps 20")
    assert advice.improve("clip") == ""
