"""Data written by the real img2dataset, and read from real servers."""

import math
import os
import shutil
import subprocess
import threading

import pytest
import s3fs

from dalle2_data import (
    create_image_embedding_dataloader,
    get_reader,
    make_splits,
    open_source,
)
from dalle2_data.embeddings.writing import write_embeddings
from dalle2_train.cli import main
from dalle2_train.engine.trackers import read_metrics

from . import numbered
from .numbered import numbers_of, scanned, take
from .servers import QuietHandler, S3Server, program, web_server

DOWNLOADED = [number for number in range(40) if number % 9 != 4]


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """Four shards by img2dataset, with gaps where a download failed, and their embeddings."""
    command, root = [program("img2dataset")], tmp_path_factory.mktemp("outside")
    site = numbered.write_files(
        root / "site", {f"{n}.png": numbered.encoded_image(n, (40, 32)) for n in DOWNLOADED}
    )
    folder = root / "s3/bucket"
    with web_server(site) as address:
        rows = "".join(f"{address}/{number}.png,sample {number}\n" for number in range(40))
        (root / "urls.csv").write_text("url,caption\n" + rows)
        command += [root / "urls.csv", "--input_format=csv", "--caption_col=caption", "--thread_count=4"]
        command += [f"--output_folder={folder}/shards", "--output_format=webdataset", "--resize_mode=no"]
        command += ["--encode_format=png", "--encode_quality=9", "--number_sample_per_shard=10"]
        quiet = {"NO_ALBUMENTATIONS_UPDATE": "1", "WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
        subprocess.run(command, check=True, env=os.environ | quiet | {"no_proxy": "127.0.0.1"})
    write_embeddings(open_source(folder / "shards"), folder / "stored", numbered.embed, "clip", image_size=4)
    return folder


@pytest.fixture
def server(bucket, monkeypatch):
    server = S3Server(bucket.parent)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    server.start()
    yield server
    server.stop()
    s3fs.S3FileSystem.clear_instance_cache()


def test_img2dataset_shards_on_disk_and_on_s3(bucket, server):
    local = open_source(bucket / "shards")
    assert sorted(scanned(local)) == DOWNLOADED and local.problems == []
    for data in "s3://bucket/shards", "s3://bucket/shards/*.tar", "s3://bucket/shards/{00000..00003}.tar":
        remote = open_source(data)
        assert remote.fingerprint == local.fingerprint
        assert scanned(remote, embeddings="s3://bucket/stored") == scanned(open_source("s3://bucket/stored"))
    loader = create_image_embedding_dataloader("s3://bucket/shards", 2, 8, "s3://bucket/stored/img_emb")
    pairs = [(numbered.spelled(images), embeds["img"][:, 0].tolist()) for images, embeds in loader]
    assert all(seen == stored for seen, stored in pairs) and sum(len(seen) for seen, _ in pairs) == 36
    reader = get_reader(True, "s3://bucket/stored/img_emb", "s3://bucket/stored/metadata")
    images, captions = next(iter(make_splits(True, 50, 50, 1, 0, reader)[0]))
    assert captions == [f"sample {n}" for n in images[:, 0].long().tolist()] and len(captions) == 36


def test_a_run_trains_from_s3(bucket, server, tmp_path):
    with pytest.raises(SystemExit) as stop:
        main(["run", "s3://bucket/shards", "--out", str(tmp_path), "--preset", "debug", "--steps", "2"])
    assert stop.value.code == 0
    losses = {row["stage"]: row["loss"] for row in read_metrics(tmp_path) if "loss" in row}
    assert {"clip", "prior", "unet1"} <= set(losses) and all(map(math.isfinite, losses.values()))
    assert open_source(tmp_path / "embeddings").count == len(DOWNLOADED)


def test_a_restart_of_the_server_loses_nothing(bucket, server):
    numbered.write_shards(bucket / "many", [4] * 24)
    expected = numbers_of(take(open_source(bucket / "many").stream(4, image_size=4), 30))
    batches = iter(open_source("s3://bucket/many").stream(4, image_size=4, workers=2))
    before = take(batches, 2)
    server.stop()
    restart = threading.Timer(4, server.start)  # Longer than the S3 client's own retries.
    restart.start()
    try:
        assert numbers_of(before + take(batches, 28)) == expected
    finally:
        batches.close()
        restart.join()


def test_a_download_that_breaks_off_is_repeated(tmp_path):
    numbers, broken = numbered.write_shards(tmp_path, [5, 5]), set()

    class BreaksOnce(QuietHandler):
        def copyfile(self, source, target):
            if self.path in broken:
                return shutil.copyfileobj(source, target)
            broken.add(self.path)
            return target.write(source.read(4096))

    with web_server(tmp_path, BreaksOnce) as address:
        source = open_source(address + "/{00000..00001}.tar")
        assert sorted(scanned(source)) == numbers and source.problems == [] and len(broken) == 2
