import json
import math
import sys
import time

import pytest

from dalle2_train.engine.config import CheckpointConfig, TrackerConfig
from dalle2_train.engine.trackers import Sink, Tracker, open_tracker, read_metrics
from diffusion_core.errors import InputError
from tests.engine.toy import Rows, Stream, train

from .wandb_files import records

PROMISED = {"loss", "lr", "grad_norm", "ema_decay", "samples", "samples_per_second"}


def crash_and_resume(folder, pause=0, **options):
    """Logs steps 1 to 6, loses the two after the checkpoint at 4, and then goes on to 8."""

    def run(stream):
        with open_tracker(TrackerConfig(every_steps=1, **options), folder) as tracker:
            train(
                folder / "toy", 8, stream=stream, tracker=tracker, checkpoints=CheckpointConfig(every_steps=4)
            )

    with pytest.raises(ZeroDivisionError):
        run(Stream(on_batch=lambda n, _: 1 / 0 if n == 7 else None))
    time.sleep(pause)
    run(Stream())


def test_the_log_has_each_step_once_and_the_console_says_where_it_goes_on(tmp_path, capsys):
    with open_tracker(TrackerConfig(console=False), tmp_path) as tracker:
        tracker.log("earlier", 100, {"loss": 1.0})
    crash_and_resume(tmp_path)
    earlier, *rows = read_metrics(tmp_path)
    assert earlier["step"] == 100
    assert [row["step"] for row in rows] == list(range(1, 9))
    assert rows[0].keys() >= PROMISED
    printed = capsys.readouterr().err
    assert "toy: resuming from step 4" in printed and "toy: step 8, loss" in printed


def test_the_log_stays_strict_json_after_a_cut_line_and_a_nan(tmp_path):
    path = tmp_path / "metrics.jsonl"
    tracker = open_tracker(TrackerConfig(console=False), tmp_path)
    tracker.log("a", 1, {"loss": 1.0})
    path.write_text(path.read_text() + '{"stage": "a", "st')
    tracker.begin("a", 1)
    tracker.log("a", 2, {"loss": math.nan, "lr": 0.5})
    rows = [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]
    assert [(row["step"], row.get("loss")) for row in rows] == [(1, 1.0), (2, None)]


def test_a_terminal_gets_a_bar_with_time_left_and_names_stay_text(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr("dalle2_train.engine.bar._SECONDS_BETWEEN_REDRAWS", 0)
    tracker = open_tracker(TrackerConfig(), tmp_path)
    tracker.begin("[red]a", 0)
    tracker.log("[red]a", 5, {"loss": 1, "samples_per_second": 9, "progress": 0.25, "seconds_left": 90})
    tracker.end("[red]a")
    printed = capsys.readouterr().err
    assert "25%" in printed and "[red]a: step 5, loss 1.0000, 9 samples/s, 0:01:30 left" in printed


def test_tensorboard_shows_each_step_once(tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    crash_and_resume(tmp_path, tensorboard=True)
    events = reading.EventAccumulator(str(tmp_path / "tensorboard" / "toy")).Reload()
    assert set(events.Tags()["tensors"]) >= {f"toy/{name}" for name in PROMISED}
    shown = [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors("toy/loss")]
    assert shown == [(row["step"], pytest.approx(row["loss"])) for row in read_metrics(tmp_path)]


def test_wandb_continues_one_run_with_each_step_once(tmp_path, wandb, caplog):
    # Offline runs are filed by the second in which they start.
    crash_and_resume(tmp_path, pause=1, wandb={"project": "toys"})
    assert "failed" not in caplog.text
    stored = list(records(tmp_path))
    runs = {(record.run.project, record.run.run_id) for record in stored if record.HasField("run")}
    assert runs == {("toys", json.loads((tmp_path / "wandb.json").read_text())["id"])}
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in stored
        if record.HasField("history")
    ]
    assert [row["toy/step"] for row in rows] == list(range(1, 9))
    assert rows[0].keys() >= {f"toy/{name}" for name in PROMISED}


def test_an_unreachable_wandb_is_tried_once_a_stage(tmp_path, wandb, monkeypatch, caplog):
    attempts = []
    monkeypatch.setattr(wandb, "init", lambda **_: attempts.append(1) or 1 / 0)
    with open_tracker(TrackerConfig(every_steps=1, wandb={}), tmp_path) as tracker:
        assert train(tmp_path, 3, tracker=tracker)[1].steps == 3
    assert attempts == [1] and "WandbSink failed" in caplog.text


def test_a_failing_tracker_is_named_once_and_stops_nothing(tmp_path, caplog):
    class Broken(Sink):
        def log(self, *_):
            raise OSError("no route")

    rows = Rows()
    train(tmp_path, 3, tracker=Tracker([Broken(), rows], every_steps=1))
    assert len(rows.rows) == 3 and caplog.text.count("Broken failed: no route") == 1


def test_a_missing_extra_is_named_before_training(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match=r"dalle2-train\[tensorboard\]"):
        open_tracker(TrackerConfig(tensorboard=True), tmp_path)
