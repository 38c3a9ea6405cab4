"""A run's report, as an HTML page and as lines for the terminal."""

import base64
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike, atomic_path, read_json
from diffusion_core.versions import installed_version

from ...engine.trackers import FILE_NAME as LOG_FILE
from ...layout import CLIP, EVALUATION_FILE, EVALUATION_IMAGES, RUN_FILE, SAMPLES, VQGAN, is_run
from ..record import (
    COLLECTION,
    FORGETTING,
    PIPELINE,
    PREVIEWS,
    REAL_PREVIEW,
    Evaluation,
    read_evaluation,
    steps_trained,
)
from . import charts
from .advice import Advice
from .diagnosis import OUTCOMES, diagnose, summary
from .findings import Finding
from .names import METRICS, duration, figure, metric_title, part_title
from .training import StageLog, read_training

REPORT_FILE = "report.html"
MOST_PREVIEWS = 8
SHARP_UP_TO = 128  # Smaller images are enlarged by repeating pixels, so they look no smoother than they are.
FEW_SAMPLES = 30


def write_report(run_folder: PathLike) -> Path:
    """Writes `report.html` from whatever the run folder holds so far, and returns its path."""
    page, path = render_report(Path(run_folder)), Path(run_folder, REPORT_FILE)
    with atomic_path(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
    return path


def render_report(run: Path) -> str:
    if not (is_run(run) or (run / LOG_FILE).is_file() or (run / EVALUATION_FILE).is_file()):
        raise InputError(f"{run} holds no run. Give a folder that `dalle2-train run --out` wrote.")
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": duration, "part_title": part_title}
    return environment.get_template("report.html").render(_content(run))


class _Reading(NamedTuple):
    """What a run's files say, and what follows from it."""

    evaluation: Evaluation | None
    settings: dict[str, Any]
    stages: list[StageLog]
    findings: dict[str, Finding]
    warnings: list[str]


def _read(run: Path) -> _Reading:
    evaluation = read_evaluation(run)
    # Only the config is shown: reports get shared, and the data's address may hold a secret.
    settings = (read_json(run / RUN_FILE).get("config") if (run / RUN_FILE).is_file() else None) or {}
    data, parts = settings.get("data", {}), evaluation.scores.get("ema", {}) if evaluation else {}
    stages = read_training(run, held_out=data.get("held_out") != 0)
    advice = Advice(
        steps={stage.name: stage.step for stage in stages if stage.peak_rate},
        shares={
            name: settings[name]["train"]["share"]
            for name in (CLIP, VQGAN)
            if settings.get("minutes") and settings.get(name)
        },
        diverged={stage.name: stage.peak_rate for stage in stages if stage.sign_of_divergence()},
        overfitting=frozenset(stage.name for stage in stages if stage.sign_of_overfitting()),
        own_clip=(settings.get("clip") or {}).get("pretrained") in (None, settings.get("init_from")),
        varies=bool(data.get("augmentation")) or FORGETTING in parts,
    )
    if COLLECTION in parts:
        own_captions = "recognisable" in parts[COLLECTION]
    else:
        own_captions = evaluation is None or 2 * evaluation.distinct_captions > evaluation.samples
    warnings = [warning for stage in stages for warning in stage.warnings(advice, own_captions)]
    return _Reading(evaluation, settings, stages, diagnose(parts, advice), warnings)


def conclusion(run: Path) -> str:
    """The report's summary."""
    return summary(_read(run).findings)[1]


def _content(run: Path) -> dict[str, Any]:
    evaluation, settings, stages, findings, warnings = _read(run)
    previews = {folder.name: _previews(folder) for folder in sorted(run.glob(f"{SAMPLES}/*"))}
    return {
        "name": run.resolve().name,
        "version": installed_version("dalle2_train"),
        "evaluation": evaluation,
        "outcomes": {title: finding for title, finding in findings.items() if title in OUTCOMES},
        "findings": {title: finding for title, finding in findings.items() if title not in OUTCOMES},
        "summary": summary(findings),
        "notes": [*caveats(run, evaluation), *warnings],
        "tables": tables(evaluation) if evaluation else {},
        "stages": stages,
        "previews": {name: rows for name, rows in previews.items() if rows},
        "inline": lambda name: name and _image(run / EVALUATION_IMAGES / Path(name).name),
        "settings": settings and json.dumps(_without_secrets(settings), indent=2, ensure_ascii=False),
        "plot": charts,
    }


def _without_secrets(value: Any) -> Any:
    """A URL may hold a login before its host, and a token after its path."""
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    if isinstance(value, str) and "://" in value:
        without_login = re.sub(r"(?s)://.*@", "://…@", value)
        return re.sub(r"(?s)[?#].*", "?…", without_login)
    return value


def _previews(folder: Path) -> list[tuple[str, dict[str, Any]]]:
    """Rows of images from the first step to the last, then the real ones."""
    paths = sorted(folder.glob(PREVIEWS))
    if len(paths) > MOST_PREVIEWS:
        paths = [paths[round(i * (len(paths) - 1) / (MOST_PREVIEWS - 1))] for i in range(MOST_PREVIEWS)]
    labelled = [(f"step {int(path.stem.removeprefix('step-')):,}", path) for path in paths]
    if labelled:
        labelled.append(("real", folder / REAL_PREVIEW))
    return [(label, image) for label, path in labelled if (image := _image(path))]


def _image(path: Path) -> dict[str, Any] | None:
    """What the template needs to embed it. A lost or damaged file gives `None`, and spoils nothing else."""
    try:
        content = path.read_bytes()
        with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
            image.verify()
    except (OSError, SyntaxError):
        return None
    url = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    return {"url": url, "width": image.width, "height": image.height, "sharp": image.height <= SHARP_UP_TO}


def describe(run: Path) -> Iterator[str]:
    """An evaluated run's lines for the terminal: the figures, then the diagnosis."""
    evaluation, _, _, findings, _ = _read(run)
    assert evaluation
    heads = ["EMA" if weights == "ema" else weights for weights in evaluation.scores]
    for part, rows in tables(evaluation).items():
        for title, cells in [(part_title(part), heads), *((f"  {title}", cells) for title, cells in rows)]:
            yield f"{title:<62}" + "".join(f"{cell:>16}" for cell in cells)
    yield ""
    for title, finding in findings.items():
        yield f"{title} ({finding.level}): it {finding.verdict}. {finding.remedy}".rstrip()
    yield from caveats(run, evaluation)
    yield summary(findings)[1]


def caveats(run: Path, evaluation: Evaluation | None) -> list[str]:
    """What to know before trusting the scores."""
    if evaluation is None:
        return ["This run has not been evaluated. Once a stage is finished, run: dalle2-train evaluate RUN"]
    notes = list(evaluation.notices)
    if not evaluation.held_out:
        notes.append(
            "Too little data was held out, so the scores are of training data, and flatter the models."
        )
    if PIPELINE in (parts := evaluation.scores.get("ema", {})) and COLLECTION not in parts:
        notes.append(
            "These scores do not compare with the training images, so they cannot tell blobs from pictures. "
            "With the run's own data, dalle2-train evaluate RUN does."
        )
    if evaluation.samples < FEW_SAMPLES:
        notes.append(f"The scores rest on few samples ({evaluation.samples}), so trust your eyes over them.")
    if evaluation.steps != steps_trained(run):
        notes.append("Training went on after this evaluation. To renew it, run: dalle2-train evaluate RUN")
    return notes


def tables(evaluation: Evaluation) -> dict[str, list[tuple[str, list[str]]]]:
    """By part, each metric's title and its figure for each kind of weights."""
    tables, order = {}, list(METRICS)
    for part, first in evaluation.scores.get("ema", {}).items():
        names = [name for name in first if not name.endswith("_error")]
        names.sort(key=lambda name: order.index(name) if name in order else len(order))
        columns = [parts.get(part, {}) for parts in evaluation.scores.values()]
        if rows := [(metric_title(name), [figure(name, scores) for scores in columns]) for name in names]:
            tables[part] = rows
    return tables
