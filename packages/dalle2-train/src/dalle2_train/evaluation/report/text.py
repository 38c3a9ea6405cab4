"""An evaluation in words and figures, for the page and for the terminal."""

from collections.abc import Iterator
from pathlib import Path

from ..record import Evaluation, read_evaluation, steps_trained
from .diagnosis import diagnose, summary
from .names import METRICS, figure, metric_title, part_title

_FEW_SAMPLES = 30


def describe(run: Path) -> Iterator[str]:
    """An evaluated run's lines for the terminal: the figures, then the diagnosis."""
    evaluation = read_evaluation(run)
    assert evaluation
    heads = ["EMA" if weights == "ema" else weights for weights in evaluation.scores]
    for part, rows in tables(evaluation).items():
        yield _line(part_title(part), heads)
        for title, figures in rows:
            yield _line(f"  {title}", figures)
    findings = diagnose(evaluation.scores["ema"])
    yield ""
    for title, finding in findings.items():
        yield f"{title} ({finding.level}): it {finding.verdict}. {finding.remedy}".rstrip()
    yield from caveats(run, evaluation)
    yield summary(findings)[1]


def _line(title: str, cells: list[str]) -> str:
    return f"{title:<60}" + "".join(f"{cell:>16}" for cell in cells)


def caveats(run: Path, evaluation: Evaluation | None) -> list[str]:
    """What to know before trusting the scores."""
    if evaluation is None:
        return ["This run has not been evaluated. Once a stage is finished, run: dalle2-train evaluate RUN"]
    notes = list(evaluation.notices)
    if not evaluation.held_out:
        notes.append(
            "Too little data was held out, so the scores are of training data, and flatter the models."
        )
    if evaluation.samples < _FEW_SAMPLES:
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
        if names:
            tables[part] = [
                (metric_title(name), [figure(name, scores) for scores in columns]) for name in names
            ]
    return tables
