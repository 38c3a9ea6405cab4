import json
import re
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from dalle2_train.engine.checkpoints.file import write_checkpoint
from dalle2_train.engine.checkpoints.folder import CheckpointFolder
from dalle2_train.pipeline.config import DALLE2Config, write_pipeline
from dalle2_train.pipeline.dalle2 import DALLE2
from dalle2_unet import Decoder

from .command import run
from .models import seeds, tiny_dalle2


def save_checkpoint(folder, model, stage, step=10, ema=None):
    """As training leaves it: the EMA weights are the model's, and the online ones are zero."""
    whole = model.prior if stage == "prior" else model.decoder
    module = ema or (whole if stage == "prior" else whole.stages[int(stage[4:]) - 1])
    tensors = {f"{stage}/ema/{name}": tensor for name, tensor in module.state_dict().items()}
    tensors |= {name.replace("/ema/", "/model/"): torch.zeros_like(each) for name, each in tensors.items()}
    metadata = {"config": whole.config.model_dump(mode="json")}
    record = {"stage": stage, "step": step, "clip_identity": model.clip.identity, "metadata": metadata}
    path = CheckpointFolder(folder / "checkpoints" / stage).path_of(step)
    write_checkpoint(path, tensors, record)
    return path


def unfinished(folder, model, *stages):
    model.clip.save_pretrained(folder / "clip")
    for stage in stages:
        save_checkpoint(folder, model, stage)
    return folder


def generated(model):
    return model("a cat", cond_scale=2.0, generator=seeds(0))


def test_an_export_generates_as_its_run_and_its_card_loads_each_part(cascade, tmp_path, capsys):
    cascade.save_pretrained(tmp_path / "run")
    (tmp_path / "run/metrics.jsonl").touch()
    out = tmp_path / "out"
    assert run(capsys, "export", tmp_path / "run", "--out", out)[0] == 0
    assert {entry.name for entry in out.iterdir()} == {
        "README.md",
        "pipeline.json",
        "clip",
        "prior",
        "decoder",
    }
    exported = DALLE2.from_pretrained(out)
    assert exported.config == cascade.config
    assert_close(generated(exported), generated(cascade))
    card, names = (out / "README.md").read_text(), {}
    assert str(tmp_path) not in card
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1].replace("FOLDER", out.as_posix()), names)
    assert (
        names["clip"].identity == names["prior"].config.clip_identity == names["decoder"].config.clip_identity
    )


def test_separate_jobs_are_assembled_from_their_ema_weights(cascade, tmp_path, capsys):
    jobs = [unfinished(tmp_path / stage, cascade, stage) for stage in ("unet3", "prior", "unet1", "unet2")]
    assert run(capsys, "export", *jobs, "--out", tmp_path / "out")[0] == 0
    assert_close(generated(DALLE2.from_pretrained(tmp_path / "out")), generated(cascade))


def test_a_unet_from_before_deblock_joins_one_with_it(cascade, tmp_path, capsys):
    newer = Decoder.from_config(cascade.decoder.config.replace(deblock=0.02), clip=cascade.clip)
    first = unfinished(tmp_path / "first", cascade, "unet1")
    second = unfinished(tmp_path / "second", DALLE2(decoder=newer), "unet2")
    assert run(capsys, "export", first, second, "--out", tmp_path / "out")[0] == 0


@pytest.mark.parametrize("count", [1, 2])
def test_an_unfinished_cascade_is_exported_as_far_as_it_is_trained(tmp_path, capsys, count):
    options = {"random_crop_sizes": (4, 8), "use_noise_for_lowres_cond": True, "sample_timesteps": (4, 3, 2)}
    model = tiny_dalle2(sizes=(4, 8, 16), blur_sigma=(0.4, 0.6), **options)
    job = unfinished(tmp_path / "run", model, *(f"unet{number + 1}" for number in range(count)))
    assert run(capsys, "export", job, "--out", tmp_path / "out")[0] == 0
    embed = torch.randn(1, 8)
    expected = model.decoder.sample(embed, stop_at_unet_number=count, generator=seeds(0))
    assert_close(
        Decoder.from_pretrained(tmp_path / "out/decoder").sample(embed, generator=seeds(0)), expected
    )


def test_a_shortened_cascade_keeps_the_guidance_of_its_own_unets(cascade, tmp_path, capsys):
    job = unfinished(tmp_path / "run", cascade, "prior", "unet1", "unet2")
    write_pipeline(job, DALLE2Config(cond_scale=(2.0, 1.0, 1.0)))
    assert run(capsys, "export", job, "--out", tmp_path / "out")[0] == 0
    exported = DALLE2.from_pretrained(tmp_path / "out")
    assert exported.config.cond_scale == (2.0, 1.0) and exported("a cat").shape == (3, 8, 8)


def test_the_newest_whole_checkpoint_wins_and_the_run_is_left_alone(model, tmp_path, capsys, caplog):
    model.save_pretrained(tmp_path / "run")
    newer = tiny_dalle2().decoder.stages[0]
    save_checkpoint(tmp_path / "run", model, "unet1", 10)
    save_checkpoint(tmp_path / "run", model, "unet1", 20, newer)
    damaged = save_checkpoint(tmp_path / "run", model, "unet1", 30)
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert run(capsys, "export", tmp_path / "run", "--out", tmp_path / "out")[0] == 0
    assert_close(Decoder.from_pretrained(tmp_path / "out/decoder").stages[0].state_dict(), newer.state_dict())
    assert damaged.exists()
    assert damaged.name in caplog.text


def test_export_refuses_what_does_not_fit_and_writes_nothing(cascade, tmp_path, capsys):
    first = unfinished(tmp_path / "first", cascade, "unet1")
    stranger = unfinished(tmp_path / "stranger", tiny_dalle2(), "prior")
    second = unfinished(tmp_path / "second", cascade, "unet2")
    other = DALLE2(
        decoder=Decoder.from_config(cascade.decoder.config.replace(timesteps=50), clip=cascade.clip)
    )
    for runs, out, message in [
        ([first, stranger], "out", "different CLIPs"),
        ([second], "out", "no given run holds Unet 1"),
        ([first, unfinished(tmp_path / "other", other, "unet2")], "out", "differ in timesteps"),
        ([first, tmp_path / "absent"], "out", "holds no trained model"),
        ([first], "second", "replaces nothing"),
    ]:
        status, _, error = run(capsys, "export", *runs, "--out", tmp_path / out)
        assert (status, message in error) == (2, True), error
        assert not (tmp_path / "out").exists()


def test_inspect_tells_versions_and_identity_without_torch(model, tmp_path):
    model.save_pretrained(tmp_path)
    checkpoint = save_checkpoint(tmp_path, model, "unet1", 1234)
    script = (
        "import sys; from pathlib import Path; from dalle2_train.cli.models import inspect\n"
        "for path in sys.argv[1:]: inspect(Path(path)); print('=')\n"
        "assert 'torch' not in sys.modules"
    )
    paths = [tmp_path, tmp_path / "decoder", checkpoint]
    done = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True, check=True)
    whole, decoder, file = done.stdout.split("=\n")[:3]
    for text in (whole, decoder, file):
        assert re.search(rf"CLIP identity +{model.clip.identity}", text)
        assert re.search(r"format version +[12]\n +written by +dalle2-diffusion-core \d", text)
    assert re.search(r"step +1234", whole) and re.search(r"step +1234", file)
    assert f"{sum(tensor.numel() for tensor in model.decoder.state_dict().values()):,}" in decoder


def test_inspect_names_what_is_damaged_or_too_new_and_shows_the_rest(model, tmp_path, capsys):
    model.save_pretrained(tmp_path)
    (tmp_path / "clip/model.safetensors").write_text("cut")
    record = json.loads((tmp_path / "prior/config.json").read_text())
    (tmp_path / "prior/config.json").write_text(json.dumps(record | {"packages": {"dalle2-prior": "99.0"}}))
    status, out, _ = run(capsys, "inspect", tmp_path)
    assert status == 0
    assert "is missing or damaged" in out
    assert "Upgrade dalle2-prior to 99.0" in out
    assert "Decoder" in out


def test_inspect_refuses_other_things(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("words")
    for path in (tmp_path, tmp_path / "absent", tmp_path / "notes.txt"):
        status, _, error = run(capsys, "inspect", path)
        assert (status, str(path) in error) == (2, True)
