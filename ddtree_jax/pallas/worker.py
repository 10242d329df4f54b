"""A worker process that runs the Pallas interpreter.

Each interpreted warpgroup blocks one of XLA's threads while it waits at a barrier. XLA starts one
thread for each core, so on a small machine the caller's own process would deadlock. The
interpreter's state is also global, and the devices of a mesh would trample it.
"""

import atexit
import functools
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_XLA_THREADS = 32  # more than the warpgroups of the largest cluster
_LOCK = threading.Lock()


def call_in_worker(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` in the worker process, one call at a time.

    The function must be importable, and its result made of host values.
    """
    with _LOCK:
        worker = _worker()
        try:
            pickle.dump((function, arguments), worker.stdin)
            worker.stdin.flush()
            result, failure = pickle.load(worker.stdout)
        except BaseException:  # Interrupted, or it died: either way the pipes are out of step.
            _worker.cache_clear()
            worker.kill()
            raise
    if failure:
        raise RuntimeError(f"the Pallas interpreter failed:\n{failure}")
    return result


@functools.cache
def _worker() -> Any:
    settings = {
        "JAX_PLATFORMS": "cpu",
        "PJRT_NPROC": str(_XLA_THREADS),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    worker = subprocess.Popen(
        [sys.executable, "-c", f"import {__name__} as worker; worker._serve()"],
        env=os.environ | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is the caller's to handle.
    )
    atexit.register(worker.kill)
    return worker


def _serve() -> None:
    """Serves calls until the parent closes the pipe, as it does when it exits."""
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever is printed must not be taken for a reply.
    while requests.peek(1):
        function, arguments = pickle.load(requests)
        # A failed kernel leaves its error in the thread, for the next one to trip over.
        with ThreadPoolExecutor(1) as pool:
            call = pool.submit(function, *arguments)
        if error := call.exception():
            pickle.dump((None, "".join(traceback.format_exception(error))), replies)
        else:
            pickle.dump((call.result(), None), replies)
        replies.flush()
