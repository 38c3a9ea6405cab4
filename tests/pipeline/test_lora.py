"""LoRA on our own networks: training, checkpoints, saving, export and generating with an adapter."""

import copy
import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close

from dalle2_train import DecoderTrainer, DiffusionPriorTrainer
from dalle2_train.engine.checkpoints.file import Checkpoint, save_checkpoint, write_checkpoint
from dalle2_train.engine.checkpoints.folder import CheckpointFolder
from dalle2_train.pipeline.adapters import apply_adapter
from dalle2_train.pipeline.dalle2 import DALLE2
from dalle2_train.pipeline.loading import load_model
from dalle2_unet import Decoder
from diffusion_core import CheckpointError, InputError, add_lora, merge_lora
from diffusion_core.lora import adapters_of
from diffusion_core.pretrained import load_saved

from .command import run
from .models import differ, seeds, tiny_dalle2


def generated(model):
    return model("a cat", cond_scale=2.0, generator=seeds(0))


def with_adapter(base, adapter):
    models, defaults = apply_adapter(*load_model(base), adapter)
    return DALLE2(prior=models.prior, decoder=models.decoder, **dict(defaults))


def as_if_trained(model):
    for name, tensor in adapters_of(model).items():
        if "lora_B" in name:
            tensor.normal_(std=0.1)


@pytest.fixture
def base(tmp_path):
    tiny_dalle2(sizes=(4, 8)).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def tuned(base, tmp_path):
    """A LoRA run in the middle: the saved models are the base's, and the checkpoints hold the adapters."""
    model, folder = DALLE2.from_pretrained(base), tmp_path / "run"
    model.clip.save_pretrained(folder / "clip")
    for name in "prior", "decoder":
        getattr(model, name).save_pretrained(folder / name, refer="hub")
    for module in model.prior, model.decoder.stages[0]:
        add_lora(module, 2)
        as_if_trained(module)
    trainers = {"prior": DiffusionPriorTrainer(model.prior), "unet1": DecoderTrainer(model.decoder)}
    for stage, trainer in trainers.items():
        save_checkpoint(
            CheckpointFolder(folder / "checkpoints" / stage).path_of(1), trainer, {"stage": stage}
        )
    return model


@pytest.mark.parametrize("part", ["prior", "decoder"])
def test_adapters_learn_while_the_base_stays_and_checkpoints_hold_only_them(part, tmp_path):
    model = getattr(tiny_dalle2(), part)
    before, again = copy.deepcopy(model), copy.deepcopy(model)
    trainer_class = DecoderTrainer if part == "decoder" else DiffusionPriorTrainer
    data = {"image_embed": torch.randn(4, 8)}
    data |= {"images": torch.rand(4, 3, 8, 8)} if part == "decoder" else {"text_embed": torch.randn(4, 8)}

    def loss(function):
        torch.manual_seed(0)
        return function(**data)

    add_lora(model, 2)
    assert_close(loss(model), loss(before))
    trainer = trainer_class(model, lr=1e-2)
    for _ in range(30):
        loss(trainer)
        trainer.update()
    assert loss(model) < 0.9 * loss(before)
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    assert_close(
        sorted(float(each.sum()) for each in frozen),
        sorted(each.sum().item() for each in before.parameters()),
    )

    trainer.save(tmp_path / "checkpoint.safetensors")
    stored = Checkpoint(tmp_path / "checkpoint.safetensors")
    assert all("lora_" in name for name in stored if "/counters/" not in name)
    add_lora(again, 2)
    trainer_class(again).load(tmp_path / "checkpoint.safetensors")
    assert_close(again.state_dict(), model.state_dict())

    expected = loss(model)
    merge_lora(model)
    assert model.state_dict().keys() == before.state_dict().keys()
    assert_close(loss(model), expected)


def test_a_saved_model_loads_merged_or_trains_on(tuned, tmp_path):
    tuned.save_pretrained(tmp_path / "saved")
    loaded = DALLE2.from_pretrained(tmp_path / "saved")
    assert not adapters_of(loaded)
    assert_close(generated(loaded), generated(tuned))

    resumed = Decoder.from_config(tuned.decoder.config)
    load_saved(resumed, tmp_path / "saved" / "decoder")
    assert_close(resumed.state_dict(), tuned.decoder.state_dict())
    trains = lambda model: [name for name, weight in model.named_parameters() if weight.requires_grad]  # noqa: E731
    assert trains(resumed) == trains(tuned.decoder)
    with pytest.raises(InputError, match="rank 2 already, not 3"):
        add_lora(resumed, 3)


@pytest.mark.parametrize("rank", [0, 1.5, True, 10**6])
def test_an_impossible_rank_is_refused(rank):
    with pytest.raises(InputError, match="rank is"):
        add_lora(tiny_dalle2().decoder, rank)


def test_an_export_is_the_adapters_alone_or_merged(base, tuned, tmp_path, capsys):
    slim, whole, expected = tmp_path / "slim", tmp_path / "whole", generated(tuned)
    assert differ(expected, generated(DALLE2.from_pretrained(base)))
    assert run(capsys, "export", tmp_path / "run", "--out", slim)[0] == 0
    assert run(capsys, "export", tmp_path / "run", "--out", whole, "--merge")[0] == 0
    shutil.rmtree(tmp_path / "run")
    for part in "prior", "decoder":
        assert all("lora_" in name for name in load_file(slim / part / "model.safetensors"))
        assert (
            load_file(whole / part / "model.safetensors").keys()
            == load_file(base / part / "model.safetensors").keys()
        )
    assert sorted(each.name for each in (slim / "lora").iterdir()) == ["prior", "unet1"]
    assert_close(generated(DALLE2.from_pretrained(slim)), expected)
    assert str(base) in run(capsys, "inspect", slim)[1]

    moved = base.rename(tmp_path / "moved")
    assert_close(generated(DALLE2.from_pretrained(whole)), expected)
    with pytest.raises(CheckpointError, match="--adapter"):
        DALLE2.from_pretrained(slim)
    assert_close(generated(with_adapter(moved, slim)), expected)
    assert load_model(moved, adapter=slim, skip_prior=True)[0].prior is None

    unet = Decoder.from_pretrained(moved / "decoder").unets[0]
    PeftModel.from_pretrained(unet, slim / "lora" / "unet1")
    assert_close(unet.state_dict(), tuned.decoder.unets[0].state_dict())


def test_an_adapter_that_peft_wrote_is_merged_at_its_own_scale(base, tmp_path):
    model = DALLE2.from_pretrained(base)
    config = LoraConfig(r=2, lora_alpha=5, target_modules=["to_q"], init_lora_weights=False)
    get_peft_model(model.prior.net, config).save_pretrained(tmp_path / "peft")
    assert differ(generated(model), generated(DALLE2.from_pretrained(base)))
    assert_close(generated(with_adapter(base, tmp_path / "peft")), generated(model))

    file = tmp_path / "peft" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_dora": True}))
    with pytest.raises(CheckpointError, match="use_dora, so it is no plain LoRA"):
        with_adapter(base, tmp_path / "peft")
    with pytest.raises(CheckpointError, match="holds no adapter"):
        with_adapter(base, base)


def test_export_best_takes_the_lowest_validation_loss(base, tmp_path, capsys, caplog):
    prior, folder = DALLE2.from_pretrained(base).prior, CheckpointFolder(base / "checkpoints" / "prior")
    for step, loss in (1, 0.5), (2, 0.1), (3, 0.3):
        tensors = {f"prior/ema/{name}": torch.full_like(x, step) for name, x in prior.state_dict().items()}
        record = {"stage": "prior", "step": step, "metadata": {"config": prior.config.to_dict()}}
        write_checkpoint(folder.path_of(step), tensors, record | {"validation": {"loss": loss}})
    for flags, step in ((), 3), (["--best"], 2):
        said = run(capsys, "export", base, "--out", tmp_path / str(step), *flags)[1:]
        assert all(
            (x == step).all() for x in load_file(tmp_path / f"{step}/prior/model.safetensors").values()
        )
    assert "unet1 has no validated checkpoint" in "".join(said) + caplog.text
