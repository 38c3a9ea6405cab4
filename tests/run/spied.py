"""`dalle2-train`, but each process leaves its own weights after each stage, beside the run."""

import os

from dalle2_train import cli
from dalle2_train.run.job import Job
from diffusion_core.pretrained import write_tensors

fit = Job.fit


def fit_and_tell(job, stage, model, engine, *rest):
    fit(job, stage, model, engine, *rest)
    write_tensors(job.folder.path.parent / f"{stage}-{os.environ['RANK']}.safetensors", engine.state_dict())


if __name__ == "__main__":
    Job.fit = fit_and_tell
    cli.main()
