"""The program that test_processes.py starts, alone or under torchrun: `job.py FOLDER SCENE...`."""

import json
import math
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from accelerate import Accelerator, DDPCommunicationHookType, DistributedDataParallelKwargs
from safetensors.torch import save_file
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from dalle2_train.engine import ranks
from dalle2_train.engine.checkpoints.writing import Snapshot
from dalle2_train.engine.config import Budget, CheckpointConfig, EngineConfig, TrackerConfig
from dalle2_train.engine.engine import Engine
from dalle2_train.engine.errors import Interrupted
from dalle2_train.engine.runtime import Runtime, make_runtime
from dalle2_train.engine.trackers import open_tracker
from diffusion_core.errors import InputError
from tests.engine.toy import Stream, toy, train
from tests.trainers.models import cascade

folder = Path(sys.argv[1])
runtime = make_runtime("fp32")
rank, size = runtime.process_index, runtime.num_processes


def report(name, tensors, **facts):
    dense = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file(dense, folder / f"{name}-{rank}.safetensors")
    (folder / f"{name}-{rank}.json").write_text(json.dumps(facts))


def run(name, on_batch=None, **options):
    engine = Engine(toy(seed=rank), EngineConfig(lr=1e-2), runtime)
    stream = Stream(rank=rank, world_size=size, on_batch=on_batch)
    with open_tracker(TrackerConfig(console=False, every_steps=1), folder / name, runtime) as tracker:
        _, result = train(folder / name, engine=engine, stream=stream, tracker=tracker, **options)
    report(name, engine.state_dict(), steps=result.steps, position=stream.position, samples=result.samples)


def gradient():
    engine = Engine(toy(norm=False), EngineConfig(max_batch_size=2), runtime)
    images, noise = torch.randn(2, 10, 3, 4, 4)[:, rank * 5 : rank * 5 + 5]
    exchanges = []
    engine._forward.register_comm_hook(
        None, lambda _, bucket: exchanges.append(1) or allreduce_hook(None, bucket)
    )
    engine.backward(images=images, noise=noise)
    assert len(exchanges) == 1, "only the last chunk should be exchanged"
    gradients = {name: p.grad for name, p in engine.module.named_parameters() if p.grad is not None}
    means = ranks.mean_over_samples({"x": [1.0, 5.0][rank]}, [3, 1][rank])
    lonely = ranks.mean_over_samples({"x": 2.0} if rank else {}, rank)
    report("gradient", gradients, device=str(engine.device), size=size, means=means, lonely=lonely)


def handlers():
    """A user's DDP settings, here gradients in fp16, hold beside our search for unused parameters."""
    handler = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)
    engine = Engine(toy(norm=False), runtime=Runtime.of(Accelerator(kwargs_handlers=[handler])))
    for _ in range(2):
        engine.update()
        engine.backward(images=torch.randn(4, 3, 4, 4) + rank)
    report("handlers", {"gradient": engine.module.head.weight.grad})


def waiting():
    """Nothing of this may use the default group, which on GPUs is NCCL with its ten minutes."""
    late, errors = folder / "late", []
    if rank == 0:
        threading.Timer(0.3, late.touch).start()
    default = torch.distributed.group.WORLD
    before = default._get_sequence_number_for_group()
    ranks.see_files(folder, [late] if rank == 0 else [])
    seen = late.exists()
    ranks.wait()
    ranks._SECONDS_FOR_FILES_TO_SHOW = 0
    for fail in lambda: ranks.see_files(folder, [folder / "never"]), lambda: ranks.on_main(folder.read_text):
        try:
            fail()
        except (InputError, OSError) as error:
            errors.append(type(error).__name__)
    order = ranks.gather([rank] * (rank + 1))
    default_calls = default._get_sequence_number_for_group() - before
    report("waiting", {}, seen=seen, errors=errors, order=order, default_calls=default_calls)


def seeds():
    model, noise = toy(), []
    model.register_forward_pre_hook(lambda *_: noise.extend([torch.rand(1).item()] * torch.is_grad_enabled()))
    train(folder / "seeds", 3, engine=Engine(model, EngineConfig(), runtime))
    report("seeds", {}, noise=noise)


def unbroken():
    run("unbroken")


def stopped():
    try:
        run("stopped", lambda n, _: os.kill(os.getpid(), signal.SIGTERM) if (n, rank) == (5, 1) else None)
    except Interrupted:
        run("stopped")
    else:
        sys.exit("the signal to the other rank went unheard")


def timed():
    run("timed", lambda *_: time.sleep(0.02 * rank), budget=Budget(seconds=0.2))


def poisoned():
    run("poisoned", lambda n, batch: batch * math.nan if (n, rank) == (3, 1) else None)


def grown():
    run("grown")


def trainer():
    from dalle2_train.trainers import DecoderTrainer

    torch.manual_seed(0)
    decoder, noise = cascade(), []
    decoder.stages[0].register_forward_pre_hook(lambda *_: noise.append(torch.rand(1).item()))
    trainer = DecoderTrainer(decoder, lr=1e-2, warmup_steps=10)
    for number in (1, 2, 1, 2, 2, 1):
        trainer(torch.rand(3, 3, 16, 16), image_embed=torch.randn(3, 8), unet_number=number, max_batch_size=2)
        trainer.update(number)
    trainer.save(folder / f"saved-by-{rank}")
    report("trainer", decoder.state_dict(), noise=noise, lr=trainer.engine.lr)


def dying():
    run("dying", lambda n, _: os.kill(os.getpid(), signal.SIGKILL) if (n, rank) == (3, 1) else None)


def killed_while_saving():
    write, drafts = Snapshot._write_pieces, []

    def save_half(snapshot, draft, start):
        drafts.append(draft)
        term = write(snapshot, draft, start)
        if len(drafts) == 2:
            os.truncate(draft, 5000)
            os.kill(os.getpid(), signal.SIGKILL)
        return term

    Snapshot._write_pieces = save_half
    run("killed", checkpoints=CheckpointConfig(every_steps=4, keep_last=1))


for scene in sys.argv[2:]:
    globals()[scene]()
