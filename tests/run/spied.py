"""`dalle2-train`, but each process leaves its own weights after each stage, beside the run.

Only the main one may read how far the run is: on a network file system, the others' view can be stale.
"""

import os

from dalle2_train import cli
from dalle2_train.run import workflow
from dalle2_train.run.folder import RunFolder
from dalle2_train.run.training.job import Job
from diffusion_core.pretrained import write_tensors

fit, train = Job.fit, workflow.train


def fit_and_tell(job, stage, model, engine, *rest):
    fit(job, stage, model, engine, *rest)
    write_tensors(job.folder.path.parent / f"{stage}-{os.environ['RANK']}.safetensors", engine.state_dict())


def train_without_looking(*arguments):
    if os.environ["RANK"] != "0":
        del RunFolder.record, RunFolder.has_checkpoint
    return train(*arguments)


if __name__ == "__main__":
    Job.fit, workflow.train = fit_and_tell, train_without_looking
    cli.main()
