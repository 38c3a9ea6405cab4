"""The suggestion of what to type next, with which a command ends after it has made a model."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from dalle2_data import Source
from dalle2_data.stats import collect_stats

from ..layout import CLIP, DECODER, PARTS, PRIOR, model_options, parts_in
from ..workflow.folder import RunFolder


def after_training(folder: RunFolder, source: Source, data: str) -> str:
    run, parts = folder.path, parts_in(folder.path)
    untrained = [name for name, spec in folder.config.specs.items() if spec.stages.keys() - folder.finished]
    if waiting := [part for part in untrained if part not in parts]:
        command = _command(waiting[0], data, "--out", run)
    elif _is_unconditional(run):
        command = _generate(run)
    elif parts == set(PARTS):
        shortest = min(collect_stats(source, 8).captions, key=len, default="")
        prompt = "".join(c if c.isprintable() else " " for c in shortest).lstrip("- ")
        command = _generate(run, prompt or "an image")
    else:
        command = _command("inspect", run)
    return f"Next, type:\n  {command}"


def after_import(out: Path) -> str:
    parts = parts_in(out)
    if _is_unconditional(out):
        return f"Next: {_generate(out)}"
    if missing := [part for part in (PRIOR, DECODER) if part not in parts]:
        clip = "" if CLIP in parts else " [--clip NAME]"
        return f"For prompts, add its {missing[0]}: {_command('import', 'FILE', '--out', out)}{clip}"
    clip = "" if CLIP in parts else " --clip NAME"
    return f"Next: {_generate(out, 'a prompt')}{clip}"


def _is_unconditional(folder: Path) -> bool:
    return DECODER in parts_in(folder) and model_options(folder, DECODER)["unconditional"]


def _generate(folder: Path, *prompt: str) -> str:
    return _command("generate", folder, *prompt, "--num", 4, "--out", "pictures")


def _command(*words: object) -> str:
    """As it can be typed here, also when its environment is not on the PATH."""
    name = "dalle2-train"
    beside = Path(sys.executable).with_name(name)
    if beside.exists() and not shutil.which(name):
        name = os.path.relpath(beside)
    return shlex.join([name, *map(str, words)])
