"""Does the report find a known fault, and does its advice help? Each run is spoiled in one way.

    python -m benchmarks.quality.advice runs/stamps/data runs/advice

DATA is a collection with a caption for each image, such as one that benchmarks.quality.collection wrote.
"""

import argparse
import json
import re
import subprocess
from pathlib import Path

from dalle2_train.evaluation.report.page import conclusion

from .__main__ import dalle2_train

SOUND = {"clip.train.steps": 60, "prior.train.steps": 200, "decoder.train.steps": 250}
BRIEF = {"evaluation.prompts": 48, "evaluation.pictures": 8, "evaluation.samples": 128}
FAULTS = {
    "short prior": {"prior.train.steps": 20},
    "short unet": {"decoder.train.steps": 40},
    "short clip": {"clip.train.steps": 4},
    "high rate": {"prior.train.lr": 3},
}


def look(run: Path) -> str:
    """Prints the run's scores, and returns what its report concludes."""
    scores = json.loads((run / "evaluation.json").read_text())["scores"]["ema"]["collection"]
    said = conclusion(run)
    print(f"* {run.name}: {scores['recognisable']:.0%} recognisable at {scores['distance']:.2f}. {said}")
    return said


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", choices=FAULTS, nargs="+", default=list(FAULTS))
    options = parser.parse_args()

    def train(run: Path, settings: dict[str, object], *more: str) -> str:
        """What the report concludes, or the error with which the run stopped."""
        sets = [f"--set={name}={value}" for name, value in (BRIEF | settings).items()]
        words = ["run", options.data, "--out", run, "--image-size", 32, "--steps", 1, *sets, *more]
        try:
            dalle2_train(*words, stderr=subprocess.PIPE, text=True)
        except subprocess.CalledProcessError as ended:
            print(f"* {run.name} stopped. {(error := ended.stderr.splitlines()[-1])}")
            return error
        return look(run)

    for fault in options.only:
        run, new = (options.work / f"{fault.replace(' ', '-')}{end}" for end in ("", "-again"))
        said = train(run, settings := SOUND | FAULTS[fault])
        if option := re.search(r"--set [\w.]+=[\de.-]*\d", said):
            train(new if "new --out" in said else run, settings, *option[0].split())
        elif command := re.search(r"dalle2-train (.* --steps \d+)", said):
            places = {"DATA": options.data, "RUN": run}
            dalle2_train(*(places.get(word, word) for word in command[1].split()))
            look(run)


if __name__ == "__main__":
    main()
