"""A stage of a cascade whose backbone is distilled: it takes a few fixed steps, with guidance folded in."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diffusion_core._kernels.kept import fixed_kernels
from diffusion_core.distillation import Examples, distance, examples
from diffusion_core.errors import InputError
from diffusion_core.guidance import UNGUIDED, Guidance, own_threshold
from diffusion_core.sampling import CLEAN

from .config.decoder import DecoderConfig, StagePlan
from .prompt import Prompt, condition_for
from .stage import DecoderStage


@dataclass(frozen=True)
class Lesson:
    teacher: Any  # A frozen backbone like the student's.
    substeps: int  # Its steps for each of the student's.


class StudentStage(DecoderStage):
    """It refuses the ways of sampling that it was not trained for."""

    def __init__(self, config: DecoderConfig, plan: StagePlan, unet: Any, vae: Any) -> None:
        super().__init__(config, plan, unet, vae)
        assert plan.distilled
        self.distilled = plan.distilled
        self.diffusion.scheduler.fixed_times = self.distilled.times

    def forward(  # type: ignore[override]
        self,
        images: Tensor,
        image_embed: Tensor | None = None,
        text_encodings: Tensor | None = None,
        *,
        lesson: Lesson | None = None,
        **plain: Any,
    ) -> Tensor:
        """How far each of its steps lands from where the teacher's guided steps do.

        The images only give an upsampler its input. Without a lesson, this is the denoising loss.
        """
        if lesson is None:
            if self.training and torch.is_grad_enabled():
                raise self._refusal("so the denoising loss would undo that", "Train the original model.")
            return super().forward(images, image_embed, text_encodings, **plain)
        shape: tuple[int, ...] = len(images), *self.sample_shape
        lowres = level = None
        if self.plan.lowres_size:
            clean, lowres, level = self._example(self._check_images(images))
            shape = clean.shape
        noise = torch.randn(shape, device=images.device)
        teach = torch.compiler.disable(self._examples)  # As a decorator it would import the compiler for all.
        taught = teach(lesson, noise, Prompt(image_embed, text_encodings), lowres, level)
        torch.clear_autocast_cache()  # Else the weights cast without gradients would be used again.

        batch = len(taught.noisy)
        given = {
            "image_embed": self._standardize(image_embed, len(images)),
            "text_encodings": text_encodings,
            "lowres_cond_img": lowres,
            "lowres_noise_level": level,
        }
        repeated: dict[str, Any] = {
            name: torch.cat([x] * (batch // len(x))) for name, x in given.items() if x is not None
        }
        network = self._network(condition_for(self.unet.config, batch, **repeated))
        unclamped = self.diffusion.denoiser(network, threshold=lambda clean: clean)
        estimate, _ = unclamped(taught.noisy, taught.times, taught.previous)
        threshold = self.threshold or own_threshold(self.diffusion.scheduler.config)
        return distance(estimate, taught.target, threshold)

    def sample(self, *chunk: Any, guidance: Guidance, sampler: Any, **loop: Any) -> Tensor:
        self._check_guidance(guidance)
        if sampler not in (None, "ddim") and not callable(sampler):
            raise self._refusal(f"and cannot take those of {sampler}", "Leave out the sampler.")
        loop["eta"] = loop["eta"] or 0.0
        return super().sample(*chunk, guidance=UNGUIDED, sampler=sampler or "ddim", **loop)

    def invert(self, items: range, prompt: Prompt, images: Tensor, guidance: Guidance, **loop: Any) -> Tensor:
        self._check_guidance(guidance)
        return super().invert(items, prompt, images, UNGUIDED, **loop)

    def steps(self, timesteps: int | None) -> int:
        if timesteps not in (None, own := len(self.distilled.times)):
            remedy = "Leave out the steps, or distil the original model with another --sample-steps."
            raise self._refusal(f"and cannot take {timesteps!r}", remedy)
        return own

    @torch.no_grad()
    def _examples(
        self, lesson: Lesson, noise: Tensor, prompt: Prompt, lowres: Tensor | None, level: Tensor | None
    ) -> Examples:
        guidance = Guidance(self.distilled.cond_scale, self.distilled.guidance_rescale)
        student = self._denoiser(len(noise), prompt, UNGUIDED, lowres, level)
        guided = self._denoiser(len(noise), prompt, guidance, lowres, level, net=lesson.teacher)
        # A frozen network of its own takes the last step.
        times = self.distilled.times if self.has_last_step else (*self.distilled.times, CLEAN.t)
        with fixed_kernels(lesson.teacher):
            return examples(student, guided, self.diffusion.scheduler, noise, times, lesson.substeps)

    def _check_guidance(self, guidance: Guidance) -> None:
        config = self.unet.config
        if guidance.active and (config.cond_on_image_embeds or config.cond_on_text_encodings):
            raise self._refusal(
                f"with a CFG scale of {self.distilled.cond_scale:g} folded in, so it takes no guidance",
                "Leave that out, or distil the original model with another --guidance.",
            )

    def _refusal(self, reason: str, remedy: str) -> InputError:
        count = len(self.distilled.times)
        steps = "1 ddim step" if count == 1 else f"{count} ddim steps"
        return InputError(f"Unet {self.plan.number} is distilled to {steps}, {reason}. {remedy}")
