"""What a command says before it trains."""

from collections.abc import Iterator

from dalle2_data import Source

from ...layout import PRIOR, holds
from .job import Job


def introduction(job: Job, source: Source) -> Iterator[str]:
    config, stages, accelerator = job.config, job.plan.stages, job.accelerator
    if config.minutes:
        limit = "1 minute" if config.minutes == 1 else f"{config.minutes:g} minutes"
    else:
        limit = " + ".join(f"{job.budget(stage).steps:,}" for stage in stages) + " steps"
    precision = accelerator.mixed_precision.replace("no", "fp32")
    yield f"Data: {source}; {job.held_out.count:,} held out."
    yield (
        f"Plan: {', '.join(stages)}; preset {config.preset}; {limit}; "
        f"{accelerator.num_processes} x {accelerator.device.type} in {precision}."
    )
    if source.has_image_embed and config.data.embeddings != "stored":
        yield "The data's own embeddings are not used. To use them, give --clip the CLIP that made them."
    if config.decoder:
        sizes = " to ".join("{}x{}".format(*stage.size) for stage in config.decoder.model.stages)
        yield f"Pictures: {sizes}."
        if config.decoder.model.unconditional:
            cause = "The" if source.has_captions else "There are no captions, so the"
            yield f"{cause} decoder is unconditional: it draws without prompts."
        elif not (config.clip and (config.prior or holds(job.folder.path, PRIOR))):
            yield "Without a CLIP and a prior, this run draws from image embeddings, not from prompts."
    elif not source.has_images:
        yield "There are no pictures, so only the prior is trained."
