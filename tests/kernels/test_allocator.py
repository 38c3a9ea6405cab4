import os
import platform
import subprocess
import sys

import pytest

FAULTS_IN_A_LATER_PASS = """
import resource
from dalle2_train.cli.allocator import keep_freed_memory
keep_freed_memory()
for _ in range(6):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(64 << 20)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these options")
@pytest.mark.parametrize(("users_own", "kept"), [({}, True), ({"MALLOC_ARENA_MAX": "2"}, False)])
def test_freed_memory_is_used_again_unless_the_user_has_set_the_allocator(users_own, kept):
    others = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    faults = subprocess.check_output([sys.executable, "-c", FAULTS_IN_A_LATER_PASS], env=others | users_own)
    assert (int(faults) < 16) == kept
