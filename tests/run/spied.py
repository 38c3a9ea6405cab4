"""`dalle2-train`, but each process leaves its own weights after each stage, beside the run.

Only the main one may read how far the run is: on a network file system, the others' view can be stale.
"""

import os

from dalle2_train import cli
from dalle2_train.engine.loop import Loop
from dalle2_train.workflow import run as workflow
from dalle2_train.workflow.folder import RunFolder
from diffusion_core.pretrained import write_tensors

fit, execute = Loop.fit, workflow.execute


def fit_and_tell(loop):
    result = fit(loop)
    file = loop.folder.parents[2] / f"{loop.name}-{os.environ['RANK']}.safetensors"
    write_tensors(file, loop.engine.state_dict())
    return result


def execute_without_looking(*arguments):
    if os.environ["RANK"] != "0":
        del RunFolder.record, RunFolder.has_checkpoint
    return execute(*arguments)


if __name__ == "__main__":
    Loop.fit, workflow.execute = fit_and_tell, execute_without_looking
    cli.main()
