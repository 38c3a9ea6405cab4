"""How fast is Karlo's prior here, beside diffusers?

    python -m benchmarks.released_prior [--steps 25] [--repeats 3] [--prompts 1] [--tokens 10]

Both sample one guided embedding for each prompt from the same random weights, at the true size and in fp32,
given the same noise. The text encoder is left out. It needs 5 GB of memory.
"""

import argparse
import copy
import time
from collections.abc import Callable
from typing import Any

import torch
from diffusers import PriorTransformer, UnCLIPScheduler
from torch import Tensor

from dalle2_prior.pretrained import released_prior
from diffusion_core.clip import EmbeddedText
from diffusion_core.released_scheduler import scheduler_options
from diffusion_core.sampling import Step, ddpm
from diffusion_core.weights import uninitialized

SCHEDULER = {"_class_name": "UnCLIPScheduler", "prediction_type": "sample", "clip_sample_range": 5.0}
GUIDANCE, WIDTH, POSITIONS = 4.0, 768, 77


class RandomClip:
    """A text has a token for each character, and a start and an end token."""

    def embed_text(self, text: str) -> EmbeddedText:
        rows = torch.randn(1 + POSITIONS, WIDTH, generator=torch.Generator().manual_seed(len(text)))
        rows[1 + len(text) + 2 :] = 0
        return EmbeddedText(rows[None, 0], rows[None, 1:])

    embed_image = None


def random_module(layers: int) -> Any:
    """Zeros and ones would hide faults, so every tensor is random."""
    with uninitialized():
        module = PriorTransformer(num_layers=layers)
    for name, weight in module.named_parameters():
        spread = weight.shape[1] ** -0.5 if name.endswith("weight") and weight.ndim == 2 else 0.1
        centre = float(name == "clip_std" or ("norm" in name and name.endswith("weight")))
        weight.uniform_(centre - 1.7 * spread, centre + 1.7 * spread)
    return module.eval()


def with_diffusers(module: Any, text: EmbeddedText, start: Tensor, steps: int) -> Tensor:
    """The loop of its pipeline."""
    empty = RandomClip().embed_text("")
    embed, encodings = (torch.cat((a.expand_as(b), b)) for a, b in zip(empty, text, strict=True))
    scheduler, noise, x = UnCLIPScheduler.from_config(SCHEDULER), torch.Generator().manual_seed(0), start
    # In fp32, its own 1 - alpha is off by 4e-4 at the last step, which would hide a smaller difference.
    scheduler.alphas_cumprod = (1 - scheduler.betas.double()).cumprod(0)
    scheduler.set_timesteps(steps)
    for t, following in zip(scheduler.timesteps, [*scheduler.timesteps[1:], None], strict=True):
        away, toward = module(torch.cat((x, x)), t, embed, encodings, encodings.any(-1))[0].chunk(2)
        x = scheduler.step(away + GUIDANCE * (toward - away), t, x, following, noise).prev_sample
    return module.post_process_latents(x)


def with_ours(prior: Any, text: EmbeddedText, steps: int) -> tuple[Tensor, Tensor]:
    """The result, and the noise that it began with."""
    noise, inputs = torch.Generator().manual_seed(0), []

    def sampler(step: Step) -> Tensor:
        inputs.append(step.noisy)
        return ddpm(step._replace(noise=lambda: torch.randn(step.noisy.shape, generator=noise)))

    options = {"num_samples_per_batch": 1, "cond_scale": GUIDANCE, "timesteps": steps, "sampler": sampler}
    return prior.sample(**text._asdict(), **options), inputs[0]


def timed(work: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    seconds = []
    for _ in range(repeats):
        began, result = time.perf_counter(), work()
        seconds.append(time.perf_counter() - began)
    return min(seconds), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=25, help="At least 2, which diffusers needs.")
    parser.add_argument("--repeats", type=int, default=3, help="Our time is the best of this many.")
    parser.add_argument("--prompts", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=10, help="A prompt's length, with start and end.")
    parser.add_argument("--layers", type=int, default=20, help="Fewer, for a quick trial.")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)

    theirs = random_module(arguments.layers)
    weights = list(theirs.parameters())
    twin = copy.deepcopy(theirs, memo={id(weight): weight for weight in weights})  # It shares the weights.
    prior = released_prior(twin, RandomClip(), **scheduler_options(SCHEDULER))
    one = RandomClip().embed_text("x" * (arguments.tokens - 2))
    text = EmbeddedText(*(x.repeat_interleave(arguments.prompts, dim=0) for x in one))

    steps, repeats = arguments.steps, arguments.repeats
    with_ours(prior, text, 2)  # The libraries choose their kernels on first use.
    reading, _ = timed(lambda: [weight.sum() for weight in weights], repeats)
    our_time, (ours, start) = timed(lambda: with_ours(prior, text, steps), repeats)
    their_time, expected = timed(lambda: with_diffusers(theirs, text, start, steps), 1)
    print(f"{sum(map(torch.numel, weights)):,} parameters, {torch.get_num_threads()} threads, {steps} steps")
    print(f"diffusers {their_time:.2f} s, ours {our_time:.2f} s: {their_time / our_time:.1f}x")
    print(f"merely adding up the weights once for the text and once a step: {reading * (steps + 1):.2f} s")
    print(f"largest difference: {(ours - expected).abs().max() / expected.abs().max():.1e} of the scale")


if __name__ == "__main__":
    main()
