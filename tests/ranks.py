"""Starts ranks as torchrun does, but with its store on loopback alone. Each runs the given command lines in turn."""

import socket
from contextlib import contextmanager
from unittest import mock

import forks
import torch.distributed as dist


@contextmanager
def launched(count, commands, logs, fresh=False):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= {"WORLD_SIZE": str(count), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    ranks = []
    try:
        for rank in map(str, range(count)):
            own = shared | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(forks.start(_run_all, commands, log=logs / f"rank-{rank}.log", environment=own, fresh=fresh))
        yield ranks
    finally:
        for process in ranks:
            process.kill()
            process.join()


def run(count, commands, logs, fresh=False):
    with launched(count, commands, logs, fresh) as ranks:
        codes = [forks.status(process, 900) for process in ranks]
    assert codes == [0] * count, "\n".join(path.read_text()[-4000:] for path in sorted(logs.glob("rank-*.log")))


def _run_all(commands):
    return next(filter(None, map(_run_command, commands)), 0)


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
