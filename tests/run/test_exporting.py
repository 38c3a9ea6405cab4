"""Exports of runs that began as another model."""

import shutil
import sys

from dalle2_train import DALLE2, export
from dalle2_unet import Decoder

from .commands import command, refuse, same, weights


def test_a_run_that_is_still_growing_exports_its_old_unet_and_the_new(
    finished, pictures, tmp_path, monkeypatch
):
    run, options = tmp_path / "run", ("--from", finished, "--image-size", 32)
    save = Decoder.save_pretrained

    def stop_at_the_end(self, folder, **options):
        return sys.exit(1) if folder == run / "decoder" else save(self, folder, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "save_pretrained", stop_at_the_end)
        assert command("run", pictures, "--out", run, "--preset", "debug", "--steps", 2, *options).status == 1
    assert not (run / "decoder").exists()
    export(run, tmp_path / "early")
    before, early = weights(finished, "decoder"), weights(tmp_path / "early", "decoder")
    assert same(before, {name: early[name] for name in before})
    assert DALLE2.from_pretrained(tmp_path / "early")("red", timesteps=1).shape == (3, 32, 32)


def test_a_damaged_model_in_a_run_points_to_its_checkpoints(finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    (run / "prior" / "model.safetensors").write_bytes(b"cut")
    assert "repeat the run's training command" in refuse("generate", run, "red", "--out", tmp_path / "out")
