"""A worker process: it runs the jobs that come down its input, and dies with its parent.

Messages are pickles on its standard input and output, which every system has.
"""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import IO, Any

READY = b"probekit worker\n"
"""What came before this line was printed while Python started."""


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    given, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # so that what a plugin prints is no message
    inbox: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_receive, args=(given, inbox), daemon=True).start()

    def receive() -> Any:
        return pickle.loads(inbox.get())

    def send(*message: object) -> None:
        replies.write(pickle.dumps(pickle.dumps(message)))
        replies.flush()

    replies.write(b"\n" + READY)
    sys.path[:] = receive()
    with receive().active():  # the run's snapshot, before anything else is imported
        _work(receive, send)


def _work(receive: Callable[[], Any], send: Callable[..., None]) -> None:
    import torch

    from probekit.execution.resources import Resources
    from probekit.ground.errors import StorageError

    threads, files, cache, digests = receive()
    torch.set_num_threads(threads)
    for file in files:
        file.load()
    resources = Resources(cache, digests)
    while True:
        job = receive()
        try:
            failure = job.run(
                resources, *(partial(send, k) for k in ("advance", "deliver", "keep"))
            )
        except StorageError as error:
            send("stop", error)
        else:
            send("finish", failure)


def _receive(given: IO[bytes], inbox: SimpleQueue[bytes]) -> None:
    try:
        while True:
            inbox.put(pickle.load(given))
    finally:
        os._exit(1)  # the parent is gone


if __name__ == "__main__":
    try:
        serve()
    except ConnectionError:
        os._exit(1)
