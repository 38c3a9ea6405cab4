"""`dalle2-train serve` in a process of its own."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def serving(folder, *arguments):
    """Yields its address, and the process. It runs in `folder`."""
    command = [sys.executable, "-m", "dalle2_train", "serve", *map(str, arguments)]
    variables = os.environ | {"NO_PROXY": "127.0.0.1,localhost"}
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            found = next(filter(None, (re.search(r"http://[\d.:]+", line) for line in process.stdout)), None)
            assert found, "The studio did not start."
            yield found[0], process
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(20)
            finally:
                process.kill()
