"""A classifier that shares nothing with the models it judges, and the scores built on it."""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from diffusion_core.pretrained import write_tensors

from .labelled import Labelled, Split

STEPS, BATCH, FEATURES = 2000, 128, 64


def load_judge(data: Labelled, path: Path) -> nn.Sequential:
    """The classifier, trained on first use and kept at `path`."""
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for wide, wider, stride in [(3, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 2)]:
        layers += [nn.Conv2d(wide, wider, 3, stride, 1, bias=False), nn.BatchNorm2d(wider), nn.ReLU()]
    head = [nn.Flatten(), nn.Linear(128 * 16, FEATURES), nn.ReLU(), nn.Linear(FEATURES, len(data.prompts))]
    judge = nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)
    if not path.exists():
        _train(judge, data.train)
        write_tensors(path, judge.state_dict())
    judge.load_state_dict(load_file(path))
    return judge.eval()


def _train(judge: nn.Module, train: Split) -> None:
    optimizer = torch.optim.AdamW(judge.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)
    for step in range(STEPS):
        rows = torch.randint(len(train.labels), (BATCH,))
        images = train.images[rows].flip(-1) if step % 2 else train.images[rows]
        optimizer.zero_grad()
        F.cross_entropy(judge(images / 255), train.labels[rows]).backward()
        optimizer.step()
        schedule.step()


def frechet_distance(a: Tensor, b: Tensor) -> float:
    a, b = a.double(), b.double()
    spread_a, spread_b = a.T.cov(), b.T.cov()
    shared = torch.linalg.eigvals(spread_a @ spread_b).real.clamp_min(0).sqrt().sum()
    return float((a.mean(0) - b.mean(0)).square().sum() + spread_a.trace() + spread_b.trace() - 2 * shared)


@torch.no_grad()
def features(judge: nn.Sequential, images: Tensor) -> Tensor:
    return torch.cat([judge[:-1](part / 255) for part in images.split(250)])


@torch.no_grad()
def scores(judge: nn.Sequential, generated: Split, data: Labelled, test_features: Tensor) -> dict[str, float]:
    """Agreement with the prompts, distance to the test set, variety, and distance to the training set."""
    seen, pixels = features(judge, generated.images), generated.images.flatten(1) / 255
    nearest = [torch.cdist(pixels, part.flatten(1) / 255).amin(1) for part in data.train.images.split(5000)]
    variety = [torch.pdist(pixels[generated.labels == label]).mean() for label in generated.labels.unique()]
    return {
        "accuracy": float((judge[-1](seen).argmax(1) == generated.labels).float().mean()),
        "frechet": frechet_distance(seen, test_features),
        "variety": float(torch.stack(variety).mean()),
        "nearest": float(torch.stack(nearest).amin(0).median()),
    }


def per_label(split: Split, count: int, seed: int = 0) -> Split:
    """`count` random images of each label."""
    order = torch.randperm(len(split.labels), generator=torch.Generator().manual_seed(seed))
    rows = torch.cat([order[split.labels[order] == label][:count] for label in split.labels.unique()])
    return Split(split.images[rows], split.labels[rows])
