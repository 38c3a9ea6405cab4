"""Finding out, before training starts, which of the wanted metrics are available."""

import torch

from diffusion_core.errors import ConfigError, InputError

from ..engine.ranks import on_main
from .config import EvaluationConfig
from .metrics.networks import NetworkMetric, load_metric

_DINOV2_REMEDY = "Check the name and the connection, or give a folder that holds the model."
_TORCH_HUB_REMEDY = (
    "Check the connection, or copy torch's hub cache (TORCH_HOME) from a machine that has them."
)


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
        raise ConfigError(
            f"evaluation.{option} cannot be used: {error}. Correct it, or leave it out."
        ) from error
    except Exception as error:  # Each library has errors of its own for a failed download or a damaged file.
        cause = str(error).partition("\n")[0][:160]
        remedy = _DINOV2_REMEDY if option == "dinov2" else _TORCH_HUB_REMEDY
        return f"Its weights are not available ({type(error).__name__}: {cause}). {remedy}"
    return None
