"""Call the methods of a SyncVectorEnv in a worker process or in this one, by one interface."""

import os
import pickle
import signal
import threading
import time
import traceback
from contextlib import closing, suppress
from multiprocessing import current_process
from typing import Any

import cloudpickle
import psutil

from ...config import SINGLE_THREAD_ENVIRONMENT
from ...errors import MaddpgError
from .factory import InstanceFactory
from .sync_env import SyncVectorEnv

STEP_TIMEOUT_SECONDS = 60.0
# Other calls may load a simulator, and a replay repeats whole episodes.
TIMEOUT_FACTORS = {"step": 1, "replay": float("inf")}
SLOW_CALL_FACTOR = 10
POLL_INTERVAL_SECONDS = 0.25
CLOSE_TIMEOUT_SECONDS = 5.0
WORKER_ENVIRONMENT = SINGLE_THREAD_ENVIRONMENT | dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"
)


class LocalWorker:
    """Runs each call in this process, in receive(), after the others have been sent theirs."""

    def __init__(self, factory: InstanceFactory) -> None:
        self.env = SyncVectorEnv(factory)

    def send(self, method: str, *args: Any) -> None:
        self.request = method, args

    def receive(self) -> Any:
        method, args = self.request
        return getattr(self.env, method)(*args)

    def request_close(self) -> None:
        pass

    def close(self) -> None:
        self.env.close()


class ProcessWorker:
    """loky starts the process without importing __main__, so a script needs no guard."""

    def __init__(self, factory: InstanceFactory) -> None:
        import loky

        try:
            pickled_factory = cloudpickle.dumps(factory)
        except (pickle.PicklingError, TypeError) as error:
            remedy = "name it as FILE:NAME, or use workers=0"
            raise MaddpgError(f"env cannot be sent to a worker ({error}); {remedy}") from None
        context = loky.backend.get_context("loky")
        self.connection, worker_connection = context.Pipe()
        parent_pipe, self.parent_pipe_writer = context.Pipe(duplex=False)
        args = pickled_factory, worker_connection, parent_pipe
        self.process = context.Process(target=serve, args=args, daemon=True, env=WORKER_ENVIRONMENT)
        with worker_connection, parent_pipe:
            self.process.start()
        self.pending_method = ""
        self.timeout = STEP_TIMEOUT_SECONDS

    def send(self, method: str, *args: Any) -> None:
        self.pending_method = method
        with suppress(OSError):  # receive() reports why the worker exited.
            self.connection.send_bytes(cloudpickle.dumps((method, args)))

    def receive(self) -> Any:
        try:
            self.wait_for_reply()
            reply = self.connection.recv()
        except (EOFError, OSError):
            self.process.join(CLOSE_TIMEOUT_SECONDS)
            code = self.process.exitcode or 0
            cause = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            raise MaddpgError(f"environment worker {self.process.pid} {cause}") from None
        self.pending_method = ""
        if isinstance(reply, Exception):
            raise reply
        return reply

    def wait_for_reply(self) -> None:
        """Count polls instead of reading a clock, so that a suspended machine is not a timeout."""
        timeout = self.timeout * TIMEOUT_FACTORS.get(self.pending_method, SLOW_CALL_FACTOR)
        elapsed = 0.0
        while not self.connection.poll(POLL_INTERVAL_SECONDS):
            elapsed += POLL_INTERVAL_SECONDS
            if elapsed >= timeout:
                raise MaddpgError(
                    f"environment worker {self.process.pid} did not finish "
                    f"{self.pending_method}() in {timeout:g} s; --workers 0 has no timeout"
                )
        self.timeout = max(self.timeout, SLOW_CALL_FACTOR * elapsed)

    def request_close(self) -> None:
        self.connection.close()

    def close(self) -> None:
        """Let the worker close its environments, and kill it if it is stuck in a call."""
        with self.parent_pipe_writer:
            self.process.join(1.0 if self.pending_method else CLOSE_TIMEOUT_SECONDS)
            if self.process.is_alive():
                kill_process_tree(self.process.pid)
                self.process.join()


def kill_process_tree(pid: int) -> None:
    root = psutil.Process(pid)
    for process in [*root.children(recursive=True), root]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def serve(pickled_factory: bytes, connection: Any, parent_pipe: Any) -> None:
    """The worker's main function. Answer calls until the parent closes `connection`."""
    # The parent handles Ctrl-C and the signals of its process group, and then closes the workers.
    if hasattr(os, "setsid"):
        os.setsid()
    else:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    current_process().daemon = False  # The environment may start processes of its own.
    threading.Thread(target=exit_after_parent, args=(parent_pipe,), daemon=True).start()
    try:
        with closing(SyncVectorEnv(pickle.loads(pickled_factory))) as env:
            while request := read_request(connection):
                method, args = request
                send_reply(connection, getattr(env, method)(*args))
    except MaddpgError as error:
        send_reply(connection, error)
    except Exception:
        text = f"the environment failed in worker {os.getpid()}:\n\n{traceback.format_exc()}"
        send_reply(connection, RuntimeError(text))


def read_request(connection: Any) -> Any:
    try:
        return connection.recv()
    except (EOFError, ConnectionError):
        return None


def send_reply(connection: Any, reply: Any) -> None:
    with suppress(OSError):  # The parent has closed the connection.
        connection.send_bytes(cloudpickle.dumps(reply))


def exit_after_parent(parent_pipe: Any) -> None:
    """End a worker whose parent was killed, even if its environment hangs."""
    with suppress(OSError):  # Windows reports the end of a pipe as an error.
        parent_pipe.poll(None)
    time.sleep(1.0)  # An idle worker closes its environments and exits in this time.
    kill_process_tree(os.getpid())
