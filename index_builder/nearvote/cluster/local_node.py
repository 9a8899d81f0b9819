"""The process that hosts a private Ray. It prints the address, and ends the Ray when its standard input closes.

Ray starts its parts with `fork`, which is unsafe in a process that runs gRPC, and Linux ends them with the thread that
started them. A process of its own has neither trouble. This file is run by its path, and imports nothing of nearvote's.
"""

import logging
import sys
from contextlib import AbstractContextManager
from unittest.mock import patch

import ray
from ray._private.node import Node


def without_dashboard() -> AbstractContextManager[object]:
    """Ray starts the dashboard's process even with the dashboard and usage reports off, and that process probes the
    clouds' metadata addresses. There is no setting against it. If a later Ray renames the method, nothing starts.
    """
    return patch.object(Node, "start_api_server")


if __name__ == "__main__":
    with without_dashboard():
        context = ray.init(
            "local",
            num_cpus=int(sys.argv[1]),
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    print(context.address_info["gcs_address"], flush=True)
    sys.stdin.read()
