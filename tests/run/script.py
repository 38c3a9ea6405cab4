"""A user's script for torchrun: it trains their network on their data, and then makes the same call again."""

import os
import sys
from pathlib import Path

from dalle2_train import train
from diffusion_core.pretrained import write_tensors

from ..unet.dit import DiT
from .samples import sample

if __name__ == "__main__":
    folder, data = Path(sys.argv[1]), [sample(number) for number in range(20)]
    network = {"decoder.model.unets": {"kind": "dit", "dim": 16, "depth": 1}}
    for _ in range(2):
        pipeline = train(data, out=folder / "run", preset="debug", steps=2, set=network, classes=[DiT])
    write_tensors(folder / f"{os.environ['RANK']}.safetensors", pipeline.state_dict())
