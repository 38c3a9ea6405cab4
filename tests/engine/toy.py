"""A small denoiser with one of each awkward thing, and data for it."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

from dalle2_train.engine.checkpoints.file import read_record
from dalle2_train.engine.checkpoints.folder import CheckpointFolder
from dalle2_train.engine.config import Budget, EngineConfig
from dalle2_train.engine.engine import Engine
from dalle2_train.engine.loop import Loop
from dalle2_train.engine.trackers import Sink, Tracker
from diffusion_core.config import Config


class ToyConfig(Config):
    clip_identity: str | None = None


class Toy(nn.Module):
    """Has channels-last kernels, batch norm, dropout, a table, an unused weight and noise of its own."""

    def __init__(self, width=16, norm=True):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.hidden = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.norm = nn.BatchNorm2d(width) if norm else nn.Identity()
        self.dropout = nn.Dropout(0.05 if norm else 0.0)
        self.table = nn.Embedding(16, width)
        self.head = nn.Conv2d(width, 3, 1)
        self.unused = nn.Parameter(torch.ones(4, 4))
        self.to(memory_format=torch.channels_last)

    def forward(self, images, noise=None):
        noise = torch.randn_like(images) if noise is None else noise
        x = self.stem(images + 0.3 * noise) + self.table.weight[0, :, None, None]
        for layer in self.hidden:
            x = x + layer(F.silu(x))
        return F.mse_loss(self.head(self.dropout(self.norm(x))).float(), images.float())


def toy(seed=0, **options):
    torch.manual_seed(seed)
    return Toy(**options)


class Stream:
    """Item i is the same picture on any rank. `on_batch(number, batch)` may return a replacement."""

    def __init__(self, batch_size=4, rank=0, world_size=1, on_batch=None):
        self.batch_size, self.rank, self.world_size, self.on_batch = batch_size, rank, world_size, on_batch
        self.position = self.batches = 0
        self.pictures = torch.randn(101, 3, 4, 4, generator=torch.Generator().manual_seed(1))

    def __iter__(self):
        torch.rand(1)  # As a DataLoader does for its workers' seed.
        while True:
            first = self.position + self.rank * self.batch_size
            self.position += self.batch_size * self.world_size
            self.batches += 1
            batch = self.pictures[torch.arange(first, first + self.batch_size) % 101]
            number = self.position // (self.batch_size * self.world_size)
            replacement = self.on_batch and self.on_batch(number, batch)
            yield batch if replacement is None else replacement

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Rows(Sink):
    def __init__(self):
        self.rows = []

    def log(self, stage, step, metrics):
        self.rows.append({"step": step, **metrics})


def train(
    folder,
    steps=12,
    *,
    engine=None,
    stream=None,
    config=None,
    name="toy",
    partners=(),
    clip_identity=None,
    **options,
):
    """Fits a new toy, as a restarted process would. Returns the engine, and what came of it."""
    engine = engine or Engine(toy(), EngineConfig(**{"lr": 1e-2, **(config or {})}))
    model = SimpleNamespace(config=ToyConfig(clip_identity=clip_identity))
    trainer = SimpleNamespace(model=model, engines={name: engine, **dict(partners)})
    options = {"budget": Budget(steps=steps), "tracker": Tracker(), **options}
    stream = stream or Stream()
    steps, seconds = Loop(trainer, stream, lambda batch: {"images": batch}, folder=folder, **options).fit()
    record = read_record(CheckpointFolder(folder).latest())
    stored = {name: record[name] for name in ("samples", "validation")}
    return engine, SimpleNamespace(steps=steps, seconds=seconds, trained=stream.batches > 0, **stored)


def snapshot(holder):
    return {name: tensor.clone() for name, tensor in holder.state_dict().items()}


def assert_same(left, right):
    torch.testing.assert_close(dict(left), dict(right), rtol=0, atol=0, check_stride=False)
