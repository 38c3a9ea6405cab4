"""The studio's time for four images, and the growth of its memory: `python -m benchmarks.studio MODEL`."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from gradio_client import Client

from tests.web.server import serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--prompt", default="a red circle")
    parser.add_argument("--requests", type=int, default=500, help="For the memory, each of one quick image.")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(folder, options.model.resolve()) as (address, server),
    ):
        client = Client(address, verbose=False, analytics_enabled=False, download_files=folder)

        def seconds(**more: int) -> float:
            began = time.perf_counter()
            client.predict(prompt=options.prompt, api_name="/generate", **more)
            return time.perf_counter() - began

        times = [seconds(num=4) for _ in range(10)]
        print(f"Four images: {times[0]:.2f} s at first, then {median(times[1:]):.2f} s.")
        for done in range(1, options.requests + 1):
            seconds(steps=2)
            if done % 100 == 0:
                print(
                    f"After {done} requests: {psutil.Process(server.pid).memory_info().rss / 2**20:.0f} MiB"
                )


if __name__ == "__main__":
    main()
