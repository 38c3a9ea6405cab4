"""The metrics that need a network with weights from elsewhere: FID, KID, IS, LPIPS and DINOv2's distance."""

import math
import socket
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from accelerate.utils import patch_environment
from torch import Tensor, nn

from dalle2_clip_adapters.base import convert_channels, resize
from diffusion_core.errors import ConfigError, InputError, import_extra
from diffusion_core.seeds import seeded

from ..engine.ranks import on_main
from .config import EvaluationConfig

Key = TypeVar("Key")

DOWNLOAD_TIMEOUT = 30
LPIPS_SMALLEST_SIDE = 32
DINOV2_SIZE = 224
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class NetworkMetric(nn.Module):
    """Each process extracts `features` from its own images; `score` then sees those of all at once."""

    name: str
    paired = False
    """Whether it compares each image with its own original, and so suits reconstructions alone."""

    def features(self, generated: Tensor, real: Tensor) -> Tensor:
        """(images, 2, width): the features of the generated and the real images."""
        return torch.stack([self._extract(_rgb(generated)), self._extract(_rgb(real))], dim=1)

    def _extract(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def score(self, features: Tensor) -> float:
        raise NotImplementedError


class _OnInception(NetworkMetric):
    title: str
    class_name: str
    default_layer: int | str = 2048

    def __init__(self, **keywords: Any) -> None:
        super().__init__()
        import_extra("torch_fidelity", "dalle2-train", "metrics")
        antialias = keywords.pop("antialias", False)
        metric = _torchmetric(self.class_name, keywords | {"normalize": False})
        # Published scores resize as TensorFlow 1 did. torchmetrics did so too, until 1.8 changed its default.
        metric.inception.use_antialias = antialias
        self.name = f"{self.title} (Inception v3, {keywords.get('feature', self.default_layer)} features)"
        self.inception, metric.inception = metric.inception, nn.Identity()
        self._fresh = metric.clone

    def _extract(self, images: Tensor) -> Tensor:
        return self.inception((images * 255).round().byte())

    def _filled(self, features: Tensor) -> Any:
        metric = self._fresh()
        metric.update(features[:, 0].double(), real=False)
        metric.update(features[:, 1].double(), real=True)
        return metric


class Fid(_OnInception):
    title, class_name = "FID", "FrechetInceptionDistance"

    def score(self, features: Tensor) -> float:
        return self._filled(features).compute().item()


class Kid(_OnInception):
    title, class_name = "KID", "KernelInceptionDistance"

    def score(self, features: Tensor) -> float:
        metric = self._filled(features)
        metric.subset_size = min(metric.subset_size, len(features))
        return metric.compute()[0].item()


class InceptionScore(_OnInception):
    title, class_name, default_layer = "Inception Score", "InceptionScore", "logits_unbiased"

    def features(self, generated: Tensor, real: Tensor) -> Tensor:
        return self._extract(_rgb(generated))

    def score(self, features: Tensor) -> float:
        metric = self._fresh()
        metric.splits = min(metric.splits, len(features) // 2)  # A split of one image always scores 1.
        metric.update(features.double())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The spread over one split, which is not used, is undefined.
            return metric.compute()[0].item()


class Lpips(NetworkMetric):
    paired = True

    def __init__(self, **keywords: Any) -> None:
        super().__init__()
        metric = _torchmetric("LearnedPerceptualImagePatchSimilarity", keywords)
        if metric.reduction not in ("mean", "sum"):
            raise ValueError(f"reduction is {metric.reduction!r}, but one figure needs 'mean' or 'sum'")
        self.net, self.reduction = metric.net, metric.reduction
        self.name = f"LPIPS ({keywords.get('net_type', 'alex')} features, {self.reduction})"

    def features(self, generated: Tensor, real: Tensor) -> Tensor:
        pair = [_rgb(generated), _rgb(real)]
        if (factor := math.ceil(LPIPS_SMALLEST_SIDE / min(real.shape[2:]))) > 1:
            pair = [F.interpolate(images, scale_factor=factor) for images in pair]
        return self.net(*pair, normalize=True).flatten()

    def score(self, features: Tensor) -> float:
        return getattr(features, self.reduction)().item()


class Dinov2Distance(NetworkMetric):
    """The Fréchet distance between class tokens, as in Stein et al. (2023)."""

    def __init__(self, source: str) -> None:
        super().__init__()
        transformers = import_extra("transformers", "dalle2-train", "metrics")
        self.model = transformers.AutoModel.from_pretrained(
            source, use_safetensors=True, trust_remote_code=False
        )
        if not self.model.config.model_type.startswith("dinov2"):
            raise ValueError(f"{source} is a {self.model.config.model_type} model, but should be a DINOv2")
        self.name = f"Fréchet distance (DINOv2 features, {Path(source).name})"

    def _extract(self, images: Tensor) -> Tensor:
        mean, std = (images.new_tensor(values)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_STD))
        return self.model((resize(images, DINOV2_SIZE, squash=True) - mean) / std).pooler_output

    def score(self, features: Tensor) -> float:
        return frechet_distance(features[:, 0], features[:, 1])


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Between Gaussians fitted to two sets of (samples, width) features, however few they are."""
    first, second = first.double(), second.double()
    # With each covariance written as R'R, the trace of the root of their product is a nuclear norm.
    a, b = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, mode="r").R for x in (first, second))
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.matrix_norm(a @ b.T, "nuc")
    return ((first.mean(0) - second.mean(0)).square().sum() + spread).clamp_min(0).item()


def score_features(metrics: Mapping[Key, NetworkMetric], columns: Mapping[Key, Tensor]) -> dict[Key, float]:
    """Each metric's score from its column, if that holds two samples or more."""
    with seeded(0, torch.device("cpu")):  # KID and the Inception Score take random subsets.
        return {key: each.score(columns[key]) for key, each in metrics.items() if len(columns[key]) > 1}


def load_metric(option: str, config: EvaluationConfig) -> NetworkMetric:
    """The metric that an option of `config` asks for; its weights are downloaded if need be."""
    kinds = {"fid": Fid, "kid": Kid, "inception_score": InceptionScore, "lpips": Lpips}
    setting, timeout = getattr(config, option), socket.getdefaulttimeout()
    # Left alone, these libraries would wait for ever on a silent host, and unpickle anything.
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT)
    try:
        with patch_environment(TORCH_FORCE_WEIGHTS_ONLY_LOAD=1), torch.random.fork_rng(devices=[]):
            metric = Dinov2Distance(setting) if option == "dinov2" else kinds[option](**setting)
    finally:
        socket.setdefaulttimeout(timeout)
    return metric.eval().requires_grad_(False)


def _torchmetric(class_name: str, keywords: dict[str, Any]) -> Any:
    metric_class = getattr(import_extra("torchmetrics.image", "dalle2-train", "metrics"), class_name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*will save all extracted features")
        return metric_class(**keywords | {"sync_on_compute": False})


def _rgb(images: Tensor) -> Tensor:
    # Clamped, because a pixel outside [0, 1] would wrap around as a byte.
    return convert_channels(images.float().nan_to_num().clamp(0, 1), 3)


def available_metrics(config: EvaluationConfig) -> tuple[EvaluationConfig, list[str]]:
    """The config without the metrics whose weights are not available, and a notice for each of those.

    The others' weights are downloaded now. Every process calls this, and gets the same answer.
    """
    causes = on_main(lambda: {option: _obstacle(option, config) for option in config.downloaded_metrics})
    missing = {option: cause for option, cause in causes.items() if cause}
    notices = [f"The metric {option} is left out. {cause}" for option, cause in missing.items()]
    return config.replace(**dict.fromkeys(missing)), notices


def load_metrics(config: EvaluationConfig, device: torch.device) -> tuple[list[NetworkMetric], list[str]]:
    """As `available_metrics`, but with the metrics themselves."""
    config, notices = available_metrics(config)
    return [load_metric(option, config).to(device) for option in config.downloaded_metrics], notices


def _obstacle(option: str, config: EvaluationConfig) -> str | None:
    try:
        load_metric(option, config)
    except InputError as error:
        return str(error)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"evaluation.{option} cannot be used: {error}. Correct or remove it.") from error
    except Exception as error:  # Each library has errors of its own for a failed download or a damaged file.
        cause = str(error).partition("\n")[0][:160]
        remedy = "Check the connection, or copy torch's hub cache (TORCH_HOME) from a machine that has them."
        if option == "dinov2":
            remedy = "Check the name and the connection, or give a folder that holds the model."
        return f"Its weights are not available ({type(error).__name__}: {cause}). {remedy}"
    return None
