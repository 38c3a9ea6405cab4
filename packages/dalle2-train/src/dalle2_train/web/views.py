"""The page's pieces of HTML. The template escapes every text."""

import base64
import time
from collections import deque
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from dalle2_data.files.images import encode_png

from ..engine.trackers import FILE_NAME as LOG_FILE
from ..engine.trackers import iter_metrics
from ..evaluation.report.names import duration, part_title
from ..evaluation.report.page import render_report
from ..layout import EVALUATION_FILE
from .history import History

_TITLES = {
    "prompt": "Prompt",
    "source_text": "From",
    "negative_text": "Negative prompt",
    "seed": "Seed",
    "cond_scale": "Guidance",
    "prior_cond_scale": "Prior's guidance",
    "guidance_rescale": "Guidance rescale",
    "timesteps": "Steps",
    "prior_timesteps": "Prior's steps",
    "sampler": "Sampler",
    "strength": "Strength",
    "eta": "Eta",
}


def _data_url(image: Image.Image) -> str:
    return f"data:image/png;base64,{base64.b64encode(encode_png(image)).decode()}"


_environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
_environment.filters |= {"data_url": _data_url, "duration": duration, "part_title": part_title}
pieces: Any = _environment.get_template("pieces.html").module


def details(history: History, image: Path) -> str:
    settings = history.settings(image)
    with Image.open(image) as opened:
        rows = {"Size": f"{opened.width} by {opened.height} pixels"}
    rows = {title: settings[name] for name, title in _TITLES.items() if name in settings} | rows
    return pieces.details(rows, history.entry(image))


def last_change(run: Path) -> float:
    return max(
        (file.stat().st_mtime for file in (run / LOG_FILE, run / EVALUATION_FILE) if file.exists()), default=0
    )


def training(run: Path) -> str:
    """The stage that reported last, and the report as it would be written now."""
    last = deque(iter_metrics(run), maxlen=1)
    when = time.strftime("%H:%M:%S on %d %B", time.localtime(last_change(run)))
    return pieces.training(last[0] if last else None, when, render_report(run))
