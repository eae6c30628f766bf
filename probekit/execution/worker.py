"""A worker process: it runs the jobs that come down its pipe, and dies with its parent."""

import os
import pickle
import sys
import threading
from multiprocessing.connection import Connection


def serve(pipe: Connection) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    sys.path[:] = pipe.recv()
    with pipe.recv().active():  # the run's snapshot, before anything else is imported
        _work(pipe)


def _work(pipe: Connection) -> None:
    import torch

    from probekit.errors import StorageError
    from probekit.execution.resources import Resources

    threads, files, cache, digests = pipe.recv()
    torch.set_num_threads(threads)
    for file in files:
        file.load()
    resources = Resources(cache, digests)
    while True:
        job = pickle.loads(pipe.recv_bytes())
        try:
            failure = job.run(
                resources,
                lambda amount: pipe.send(("advance", amount)),
                lambda *outcome: pipe.send(("deliver", outcome)),
            )
        except StorageError as error:
            pipe.send(("stop", error))
        else:
            pipe.send(("finish", failure))


def _die_with_parent() -> None:
    os.read(0, 1)  # the parent writes nothing here, so this returns when it is gone
    os._exit(1)


if __name__ == "__main__":
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        os._exit(1)
