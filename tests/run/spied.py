"""`dalle2-train`, but each process leaves its own weights after each stage, beside the run.

Only the main one may read how far the run is: on a network file system, the others' view can be stale.
"""

import os

from dalle2_train import cli
from dalle2_train.workflow import run as workflow
from dalle2_train.workflow.folder import RunFolder
from dalle2_train.workflow.training import job
from diffusion_core.weights import write_tensors

fit, train = job.fit, workflow.train


def fit_and_tell(engine, *rest, name, folder, **options):
    result = fit(engine, *rest, name=name, folder=folder, **options)
    write_tensors(folder.parents[2] / f"{name}-{os.environ['RANK']}.safetensors", engine.state_dict())
    return result


def train_without_looking(*arguments):
    if os.environ["RANK"] != "0":
        del RunFolder.record, RunFolder.has_checkpoint
    return train(*arguments)


if __name__ == "__main__":
    job.fit, workflow.train = fit_and_tell, train_without_looking
    cli.main()
