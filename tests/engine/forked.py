"""The processes of one job, as torchrun would set them up, forked from a server that imports torch once."""

import multiprocessing
import os
import socket
import sys
from multiprocessing.connection import wait

CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED = ["dalle2_train.workflow.run", "dalle2_train.cli", "dalle2_train.engine.fsdp", "torch._dynamo"]


def _as_rank(environment, function, arguments):
    import torch

    os.environ.update({name: str(value) for name, value in environment.items()})
    torch.set_num_threads(1)
    function(*arguments)


def launch(processes, function, *arguments, per_node=None, **environment):
    """Calls `function` in each process. Once one fails the others are killed. Returns whether none failed."""
    CONTEXT.set_forkserver_preload([*PRELOADED, "pytest"])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
    per_node = per_node or processes
    environment |= {"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": per_node, "CUDA_VISIBLE_DEVICES": ""}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    places = [environment | {"RANK": rank, "LOCAL_RANK": rank % per_node} for rank in range(processes)]
    ranks = [CONTEXT.Process(target=_as_rank, args=(place, function, arguments)) for place in places]
    try:
        for rank in ranks:
            rank.start()
        while not any(rank.exitcode for rank in ranks) and (alive := [r for r in ranks if r.is_alive()]):
            assert wait([rank.sentinel for rank in alive], timeout=900), "the job hangs"
    finally:
        for rank in filter(CONTEXT.Process.is_alive, ranks):
            rank.kill()
            rank.join()
    return not any(rank.exitcode for rank in ranks)
