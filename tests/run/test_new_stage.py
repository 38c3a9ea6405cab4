"""Adding a stage takes one new file and one line. This test makes that change to a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file

import dalle2_train

SCRIPT = """
import sys
from dalle2_train.cli import main
start = ["run", sys.argv[1], "--out", "run"]
first = "--preset debug --steps 1 --set colour.start=5 --set colour.train.lr=0.1 --set colour.train.steps=10"
for options in first, "--set colour.train.steps=20", "", "--set colour.start=6", "--set colour.strat=6":
    try:
        main(start + options.split())
    except SystemExit as end:
        print("status", end.code)
"""


def test_a_new_stage_takes_options_trains_and_resumes(uncaptioned, tmp_path):
    stages = shutil.copytree(Path(dalle2_train.__file__).parent, tmp_path / "dalle2_train") / "stages"
    shutil.copy(Path(__file__).with_name("toy_stage.py"), stages / "colour.py")
    listing = stages / "__init__.py"
    listing.write_text(listing.read_text().replace('"decoder")', '"decoder", "colour")'))

    environment = os.environ | {"PYTHONSAFEPATH": ""}  # The copy is found in the current folder.
    command = [sys.executable, "-c", SCRIPT, uncaptioned]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    ends = [line for line in done.stdout.splitlines() if line.startswith("status")]
    assert ends == ["status 0"] * 3 + ["status 2"] * 2, done.stderr
    assert "Plan: unet1, colour" in done.stdout and "colour: finished earlier, at step 20" in done.stdout
    assert "begun with colour.start 5.0" in done.stderr and "Did you mean 'start'?" in done.stderr
    colour = load_file(tmp_path / "run" / "colour.safetensors")["colour"]
    assert colour.min() > 3 and colour.max() < 4.5  # From 5, by 20 steps of at most 0.1.
