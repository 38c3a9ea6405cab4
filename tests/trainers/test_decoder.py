import numpy as np
import pytest
import torch

from dalle2_train.engine.checkpoints.folder import CheckpointFolder
from dalle2_train.engine.config import Budget, EngineConfig
from dalle2_train.engine.loop import Loop
from dalle2_train.engine.runtime import make_runtime
from dalle2_train.engine.trackers import Tracker
from dalle2_train.trainers import DecoderTrainer
from dalle2_train.trainers.options import Setup
from diffusion_core.errors import CheckpointError, ConfigError, InputError
from tests.engine.toy import Stream, assert_same, snapshot

from .models import cascade, clip

IMAGES = torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
EMBEDS = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))
LAGGING = {"lr": 1e-2, "ema_update_after_step": 0, "ema_update_every": 1}

pytestmark = pytest.mark.usefixtures("long_ema")


def steps(trainer, *numbers):
    for number in numbers:
        torch.manual_seed(trainer.num_steps_taken(number))
        trainer(IMAGES, image_embed=EMBEDS, unet_number=number)
        trainer.update(number)
    return trainer


def sample(trainer, **options):
    return trainer.sample(image_embed=EMBEDS, generator=torch.Generator().manual_seed(0), **options)


def gradients(module):
    return {name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None}


def test_chunks_equal_the_whole_batch():
    decoder = steps(DecoderTrainer(cascade(image_cond_drop_prob=0.0), lr=1e-2), 1).decoder
    given = {"image_embed": EMBEDS, "times": torch.tensor([1, 7, 19]), "noise": torch.randn(3, 3, 8, 8)}
    whole = decoder(IMAGES, unet_number=1, **given)
    whole.backward()
    expected = gradients(decoder)
    loss = DecoderTrainer(decoder)(IMAGES.numpy(), unet_number=1, max_batch_size=2, **given)
    assert isinstance(loss, float) and loss == pytest.approx(whole.item())
    torch.testing.assert_close(gradients(decoder), expected)


def test_updating_one_unet_leaves_the_others_weights_and_gradients():
    trainer = DecoderTrainer(cascade(), max_grad_norm=1e-4, accelerator_mixed_precision="fp16")
    for number in (1, 2):
        trainer(IMAGES, image_embed=EMBEDS, unet_number=number)
    second = trainer.decoder.unets[1]
    before = snapshot(second), gradients(second)
    trainer.update(1)
    assert_same(second.state_dict(), before[0])
    assert_same(gradients(second), before[1])
    assert before[1] and not gradients(trainer.decoder.unets[0])


def test_options_apply_per_unet():
    trainer = DecoderTrainer(cascade(), lr=(0.0, 1e-2), warmup_steps=[None, 4], betas=(0.5, 0.9))
    before = snapshot(trainer.decoder)
    after = steps(trainer, 1, 2).decoder.state_dict()
    for stage, change in (("stages.0", 0), ("stages.1", 1e-2 / 4)):
        moved = max((after[name] - before[name]).abs().max() for name in before if stage in name)
        assert moved == pytest.approx(change, rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": (1, 2, 3)}, "3 values for 2"),
        ({"cosine_decay_max_step": 5}, "Did you mean 'cosine_decay_max_steps'"),
        ({"accelerator_cpus": True}, "Did you mean 'accelerator_cpu'"),
        ({"amp": "fp16"}, "accelerator_mixed_precision='fp16'"),
        ({"decay_share": 0.5}, "unknown option 'decay_share'"),
        ({"lr": -1}, "lr is -1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        DecoderTrainer(cascade(), **options)


@pytest.mark.parametrize("number", [None, 0, 3])
def test_a_cascade_needs_a_valid_unet_number(number):
    with pytest.raises(InputError, match="from 1 to 2"):
        DecoderTrainer(cascade()).update(number)


def test_sampling_uses_the_average_and_a_failure_leaves_the_online_weights_in_place():
    trainer = steps(DecoderTrainer(cascade(), **LAGGING), 1, 2, 1, 2, 1, 2)
    unets, before = list(trainer.decoder.unets), snapshot(trainer.decoder)
    with pytest.raises(InputError):
        trainer.sample(image_embed=torch.ones(1, 5))
    averaged = cascade()
    for unet, ema in zip(averaged.unets, trainer.ema_unets, strict=True):
        unet.load_state_dict(ema.ema_model.state_dict())
    assert torch.equal(sample(trainer), sample(averaged))
    assert torch.equal(sample(trainer, use_non_ema=True), sample(trainer.decoder))
    assert not torch.equal(sample(trainer), sample(trainer.decoder))
    assert list(trainer.decoder.unets) == unets and trainer.decoder.training
    assert_same(trainer.decoder.state_dict(), before)


def test_max_batch_size_leaves_a_scale_per_unet_whole():
    trainer = steps(DecoderTrainer(cascade(), lr=1e-2), 1, 1, 2)
    whole = sample(trainer, cond_scale=(3.0, 1.0))
    torch.testing.assert_close(
        sample(trainer, cond_scale=(3.0, 1.0), max_batch_size=1), whole, atol=1e-4, rtol=0
    )


def test_training_goes_on_exactly_after_save_and_load(tmp_path):
    options = {**LAGGING, "warmup_steps": 3, "cosine_decay_max_steps": 6}
    trainer = steps(DecoderTrainer(cascade(), **options), 1, 1, 2)
    extra = {"epoch": 3, "losses": (np.float32(0.5), [None]), "by_step": {1: "a"}}
    trainer.save(tmp_path / "a.pt", **extra, seen=torch.arange(3), config=trainer.decoder.config)
    resumed = DecoderTrainer(cascade(), **options)
    loaded = resumed.load(tmp_path / "a.pt")
    assert loaded.pop("seen").tolist() == [0, 1, 2] and loaded.pop("config")["timesteps"] == 20
    assert loaded == extra
    for each in (trainer, resumed):
        steps(each, 1, 2, 1)
    assert_same(resumed.decoder.state_dict(), trainer.decoder.state_dict())
    assert_same(resumed.ema_unets.state_dict(), trainer.ema_unets.state_dict())


@pytest.mark.parametrize("use_ema", [True, False])
def test_loading_only_the_model_leaves_no_untrained_average(tmp_path, use_ema):
    trained = steps(DecoderTrainer(cascade(), **LAGGING, use_ema=use_ema), 1, 2, 1, 2)
    trained.save(tmp_path / "a.pt")
    fresh = DecoderTrainer(cascade())
    fresh.load(tmp_path / "a.pt", only_model=True)
    assert torch.equal(sample(fresh), sample(trained))
    assert fresh.num_steps_taken(1) == 0


def test_unets_of_separate_jobs_assemble_into_the_cascade_of_one_job(tmp_path):
    def new():
        torch.manual_seed(0)
        return DecoderTrainer(cascade(), **LAGGING)

    assembled = DecoderTrainer(cascade())
    for number in (1, 2):
        steps(new(), number, number).save(tmp_path / f"{number}.pt")
        assembled.load(tmp_path / f"{number}.pt", unet_number=number)
    assert torch.equal(sample(assembled), sample(steps(new(), 1, 2, 1, 2)))


def test_a_file_that_does_not_fit_changes_nothing_unless_strict_is_off(tmp_path):
    source = steps(DecoderTrainer(cascade(learned_variance=(False, True)), lr=1e-2), 1, 2)
    source.save(tmp_path / "a.pt")
    trainer = DecoderTrainer(cascade(learned_variance=False))
    before = snapshot(trainer.decoder)
    with pytest.raises(CheckpointError, match=r"unet2 of .* does not fit: model/.* is \(6, "):
        trainer.load(tmp_path / "a.pt")
    assert_same(trainer.decoder.state_dict(), before)
    with pytest.warns(UserWarning, match="unet2 of .* does not fit"):
        trainer.load(tmp_path / "a.pt", strict=False)
    assert_same(trainer.decoder.stages[0].state_dict(), source.decoder.stages[0].state_dict())


def test_saving_refuses_to_overwrite_when_told_and_to_pickle_ever(tmp_path):
    trainer, path = DecoderTrainer(cascade()), tmp_path / "a.pt"
    trainer.save(path)
    content = path.read_bytes()
    with pytest.raises(CheckpointError, match="exists"):
        trainer.save(path, overwrite=False)
    with pytest.raises(InputError, match="hook holds a function"):
        trainer.save(path, hook=[steps])
    assert path.read_bytes() == content


def test_the_clip_stays_frozen_and_unsaved_and_another_is_refused(tmp_path):
    frozen = clip()
    before, trainer = snapshot(frozen), DecoderTrainer(cascade(clip=frozen), lr=1e-2)
    trainer(IMAGES, unet_number=1)
    trainer.update(1)
    assert_same(frozen.state_dict(), before)
    assert trainer.ema_decoder.clip is frozen
    assert torch.equal(trainer.embed_image(IMAGES)[0], frozen.embed_image(IMAGES)[0])
    trainer.save(tmp_path / "a.pt")
    assert b"text_encoder" not in (tmp_path / "a.pt").read_bytes()
    with pytest.raises(InputError, match="different CLIPs"):
        DecoderTrainer(cascade(clip=clip())).load(tmp_path / "a.pt")


def test_the_workflow_trains_one_unet_alone_and_any_trainer_loads_its_checkpoint(tmp_path):
    decoder, setup = cascade(), Setup(make_runtime("fp32"), EngineConfig(lr=1e-2), unet_number=2)
    trainer, first = DecoderTrainer(decoder, setup=setup), snapshot(decoder.stages[0])
    assert list(trainer.engines) == ["unet2"]
    stream = Stream(on_batch=lambda *_: IMAGES)
    Loop(trainer, stream, lambda x: {"images": x}, Budget(steps=3), tmp_path, Tracker()).fit()
    assert_same(decoder.stages[0].state_dict(), first)
    other = DecoderTrainer(cascade())
    assert other.load(CheckpointFolder(tmp_path).latest()) == {}
    assert (other.num_steps_taken(1), other.num_steps_taken(2)) == (0, 3)
    assert_same(other.engines["unet2"].state_dict(), trainer.engine.state_dict())
