"""`dalle2-train serve` in a process of its own."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def serving(folder, *arguments):
    """Yields its address, and the process. It runs in `folder`."""
    command = [sys.executable, "-m", "dalle2_train", "serve", *map(str, arguments)]
    variables = os.environ | {"no_proxy": "", "NO_PROXY": ""}
    # A proxy that refuses every connection: the studio must not need one.
    proxy = socket.socket()
    proxy.bind(("127.0.0.1", 0))
    variables["http_proxy"] = f"http://127.0.0.1:{proxy.getsockname()[1]}"
    with (
        proxy,
        subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True) as process,
    ):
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
