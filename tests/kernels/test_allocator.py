import os
import platform
import subprocess
import sys

import pytest

FAULTS_IN_A_LATER_PASS = """
import resource
{}
for _ in range(6):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(64 << 20)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
COMMAND = "from dalle2_train.cli.training import keep_freed_memory; keep_freed_memory()"
LIBRARY = """
import torch, dalle2_train, dalle2_unet
unet = dalle2_unet.Unet(8, dim_mults=(1,))
decoder = dalle2_unet.Decoder(unet, image_size=4, timesteps=2, unconditional=True)
trainer = dalle2_train.DecoderTrainer(decoder)
trainer(torch.rand(1, 3, 4, 4)), trainer.update(), trainer.sample(batch_size=1)
"""
DOCUMENTED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "1000000000000"}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these options")
@pytest.mark.parametrize(
    ("program", "variables", "kept"),
    [
        (COMMAND, {}, True),
        (COMMAND, {"MALLOC_ARENA_MAX": "2"}, False),
        (LIBRARY, {}, False),
        ("", DOCUMENTED, True),
    ],
    ids=["command", "the user's own setting", "library", "documented variables"],
)
def test_only_the_command_or_the_user_makes_glibc_keep_freed_memory(program, variables, kept):
    others = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    command = [sys.executable, "-c", FAULTS_IN_A_LATER_PASS.format(program)]
    assert (int(subprocess.check_output(command, env=others | variables)) < 16) == kept
