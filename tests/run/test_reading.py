"""The flags that say how a run reads its data."""

import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from dalle2_train.engine.loop import Loop
from dalle2_train.pipeline.config import read_pipeline
from dalle2_train.workflow.folder import RunFolder, reopen

from .commands import refuse, same, succeed, train, weights


@pytest.fixture
def wide(tmp_path):
    """Wide black images, and a table with two columns of text."""
    (folder := tmp_path / "data").mkdir()
    for number in range(4):
        Image.new("RGB", (48, 16)).save(folder / f"{number}.png")
    rows = [{"file_name": f"{n}.png", "text": "long", "short": f"night {n}\nsecond line"} for n in range(4)]
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def test_a_run_remembers_its_columns_and_its_fit(wide, tmp_path):
    out = tmp_path / "run"
    assert "Cropping" not in train(
        "run", wide, out, "--caption-column", "short", "--first-line", "--fit", "pad"
    )
    batch = next(reopen(RunFolder(out))[0].scan(4, image_size=12))
    assert batch.captions == [f"night {number}" for number in range(4)]
    assert batch.images.mean().item() == pytest.approx(2 / 3, abs=0.02)
    assert read_pipeline(out).fit == "pad"
    assert "finished earlier" in succeed("run", wide, "--out", out)
    assert "data.fit pad" in refuse("run", wide, "--out", out, "--fit", "crop")


def test_a_run_says_what_it_will_not_see(wide, tmp_path, caplog):
    (wide / "metadata.jsonl").unlink()
    (wide / "labels.json").write_text('{"about": "some text that names no image"}')
    assert "loses 67%" in train("run", wide, tmp_path / "run", steps=1)
    assert "labels.json" in caplog.text


def test_a_run_stored_without_rules_keeps_the_first_ones(run):
    record = json.loads((run / "run.json").read_text())
    assert record["config"]["data"].pop("rules") == 2
    (run / "run.json").write_text(json.dumps(record))
    assert RunFolder(run).config.data.rules == 1


def test_a_run_remembers_its_image_column_and_its_split(wide, tmp_path):
    (data := tmp_path / "parquet").mkdir()
    Image.new("RGB", (16, 16), "white").save(tmp_path / "white.png")
    black, white = ({"bytes": file.read_bytes()} for file in (wide / "0.png", tmp_path / "white.png"))
    for split, count in ("train", 5), ("test", 3):
        columns = {"before": [black] * count, "after": [white] * count}
        pq.write_table(pa.table(columns), data / f"{split}-00000-of-00001.parquet")
    train("run", data, out := tmp_path / "run", "--image-column", "after", "--split", "test", steps=1)
    images = next(reopen(RunFolder(out))[0].scan(8, image_size=8)).images
    assert len(images) == 3 and images.min() == 1


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_tokenize_and_change_no_weight(pictures, tmp_path, monkeypatch):
    reads_text = "prior.model.net.max_text_len=77", "decoder.model.unets.cond_on_text_encodings=true"
    options = [f"--set={option}" for option in (*reads_text, "decoder.model.unets.cross_attn=true")]
    monkeypatch.setattr("dalle2_train.workflow.run._evaluate_and_report", lambda _: None)
    train("run", pictures, tmp_path / "plain", *options)
    step, tokenized = Loop._step, set()

    def spied(loop, batches):
        batch = next(batches)
        tokenized.add((loop.name, batch.tokens is not None and batch.tokens.is_shared()))
        return step(loop, iter([batch]))

    monkeypatch.setattr(Loop, "_step", spied)
    train("run", pictures, tmp_path / "forked", *options, "--set=data.workers=2")
    assert tokenized == {(stage, sys.platform == "linux") for stage in ("clip", "prior", "unet1")}
    for part in "clip", "prior", "decoder":
        assert same(weights(tmp_path / "plain", part), weights(tmp_path / "forked", part))
