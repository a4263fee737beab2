"""Starts ranks as torchrun does, but with its store on loopback alone. Each runs the given command lines in turn."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist


@contextmanager
def launched(count, commands, logs):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= {"WORLD_SIZE": str(count), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    ranks = []
    try:
        for rank in map(str, range(count)):
            with (logs / f"rank-{rank}.log").open("w") as log:
                environment = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
                command = [sys.executable, __file__, json.dumps(commands)]
                ranks.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        yield ranks
    finally:
        for process in ranks:
            process.kill()
            process.wait()


def run(count, commands, logs):
    with launched(count, commands, logs) as ranks:
        codes = [process.wait(900) for process in ranks]
    assert codes == [0] * count, "\n".join(path.read_text()[-4000:] for path in sorted(logs.glob("rank-*.log")))


def _run_command(command):
    """`frozen FOLDER train ...` has rank 0 check that model's log-probs before it saves its own."""
    from rollwise.cli import main

    if command[0] != "frozen":
        return main(command)

    import tiny

    from rollwise.distributed.driver import Driver

    _, folder, *command = command
    save_model = Driver.save_model

    def checked(driver, *given):
        tiny.assert_scores_as_stock(driver, folder)
        print("The frozen model's log-probs agree.")
        save_model(driver, *given)

    with mock.patch.object(Driver, "save_model", checked):
        return main(command)


if __name__ == "__main__":
    from rollwise.runs.report.charts import Chart

    Chart.svg = lambda _: ""  # as in conftest.py
    sys.exit(next(filter(None, map(_run_command, json.loads(sys.argv[1]))), 0))
