import copy
import signal

import pytest
import torch
import torch.nn.functional as F

from dalle2_data import open_source
from dalle2_prior import DiffusionPrior, DiffusionPriorNetwork
from dalle2_train import ClipTrainer, DecoderTrainer, DiffusionPriorTrainer, VQGanVAETrainer
from dalle2_train.engine.config import EngineConfig
from dalle2_train.engine.engine import Engine
from dalle2_train.engine.runtime import make_runtime
from dalle2_train.engine.trackers import read_metrics
from dalle2_train.trainers.options import Setup
from dalle2_unet.student import Lesson

from ..data.numbered import take
from ..pipeline.models import WIDTH, stirred, tiny_clip, tiny_decoder
from ..run.commands import command, succeed, weights
from ..vqgan.models import tiny_vae

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


def example(stage):
    """A trainer's class, its model, and a batch whose loss draws no random numbers."""
    images, embed = torch.rand(4, 3, 16, 16), F.normalize(torch.randn(4, WIDTH))
    given = {
        "image_embed": embed,
        "text_encodings": torch.randn(4, 8, 12),
        "times": torch.tensor([1, 5, 12, 19]),
    }
    if stage == "clip":
        return (
            ClipTrainer,
            tiny_clip(),
            {"text": ["a cat", "a dog", "red", "blue"], "images": images, "return_loss": True},
        )
    if stage == "prior":
        net = DiffusionPriorNetwork(WIDTH, 2, heads=2, dim_head=8, max_text_len=8, text_encodings_dim=12)
        prior = stirred(DiffusionPrior(net, image_embed_dim=WIDTH, timesteps=20))
        return (
            DiffusionPriorTrainer,
            prior,
            given | {"text_embed": embed.flip(0), "noise": torch.randn(4, WIDTH)},
        )
    if stage in ("vqgan", "discriminator"):
        vae = tiny_vae()
        vae.autoencoder(images)  # The first batch sets the codebook, at random.
        return VQGanVAETrainer, vae, {"images": images}
    steady = {"image_cond_drop_prob": 0.0, "text_cond_drop_prob": 0.0, "use_blur_for_lowres_cond": False}
    decoder, side = tiny_decoder(None, (8, 16), reads_text=True, **steady), 8 * int(stage[-1])
    return DecoderTrainer, decoder, given | {"images": images, "noise": torch.randn(4, 3, side, side)}


def loss_and_gradient(stage, trainer_class, model, inputs, runtime):
    number = int(stage[-1]) if stage.startswith("unet") else None
    trainer = trainer_class(copy.deepcopy(model), setup=Setup(runtime, EngineConfig(), unet_number=number))
    engine = trainer.engines[stage]
    for _ in range(20):  # In fp16, steps are skipped until the loss scale has settled.
        loss = engine.backward(**inputs)
        gradient = torch.cat([p.grad.flatten() for p in engine.module.parameters() if p.grad is not None])
        engine.update()
        if gradient.isfinite().all():
            break
    assert engine.check_health()
    return float(loss), gradient.double().cpu()


def assert_alike(results, exact_results):
    (loss, gradient), (exact_loss, exact_gradient) = results, exact_results
    assert loss == pytest.approx(exact_loss, rel=0.05)
    assert F.cosine_similarity(gradient, exact_gradient, dim=0) > 0.95


@pytest.mark.parametrize("stage", ["clip", "prior", "vqgan", "discriminator", "unet1", "unet2"])
def test_a_stages_loss_and_gradient_are_the_cpus(stage, device, precision):
    parts, runtimes = example(stage), [make_runtime(precision, device), make_runtime("fp32", "cpu")]
    assert_alike(*(loss_and_gradient(stage, *parts, runtime) for runtime in runtimes))


def test_so_are_those_of_distilling(device, precision, monkeypatch):
    student = tiny_decoder(None, distilled=[{"times": (39, 19), "cond_scale": 2.0}])
    teacher, noise = stirred(copy.deepcopy(student.unets[0])).eval(), torch.randn(4, 3, 8, 8)
    inputs = {"images": torch.rand(4, 3, 8, 8), "image_embed": F.normalize(torch.randn(4, WIDTH))}
    monkeypatch.setattr(torch, "randn", lambda _, device: noise.to(device))

    def results(runtime):
        lesson = Lesson(teacher.to(runtime.device), substeps=2)
        return loss_and_gradient("unet1", DecoderTrainer, student, inputs | {"lesson": lesson}, runtime)

    assert_alike(results(make_runtime(precision, device)), results(make_runtime("fp32", "cpu")))


def test_workers_bring_the_cpus_batches_to_the_device(device, pictures):
    source = open_source(pictures)
    stream = source.stream(4, image_size=16, workers=2, processes=True, device=device)
    for batch, exact in zip(take(stream, 8), source.stream(4, image_size=16), strict=False):
        assert batch.images.device.type == device.type
        torch.testing.assert_close(batch.images.cpu(), exact.images)


def test_a_stopped_run_resumes_as_if_it_had_gone_on(device, precision, pictures, tmp_path, monkeypatch):
    """A GPU adds in no fixed order, so the two runs need not be equal bit for bit."""
    options = "--preset", "debug", "--steps", 6, "--device", device, "--precision", precision
    options += "--set", "data.workers=2", "--set", "tracker.every_steps=1"
    succeed("run", pictures, "--out", tmp_path / "whole", *options)
    update = Engine.update

    def stopping(engine, *args):
        update(engine, *args)
        if engine.step == 3:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Engine, "update", stopping)
    statuses = [command("run", pictures, "--out", tmp_path / "stopped", *options).status for _ in range(4)]
    assert statuses == [128 + signal.SIGTERM] * 3 + [0]
    rows = (read_metrics(tmp_path / run) for run in ("whole", "stopped"))
    whole, stopped = ([row.get("loss", 0) for row in each] for each in rows)  # A skipped step has none.
    assert len(whole) == 18 and stopped == pytest.approx(whole, rel=0.05)
    for part in "clip", "prior", "decoder":
        first, second = (weights(tmp_path / run, part) for run in ("whole", "stopped"))
        gaps = torch.cat(
            [(first[name] - second[name]).flatten() for name in first if first[name].is_floating_point()]
        )
        assert gaps.abs().median() < 2e-4  # A tenth of what one step moves a weight.
