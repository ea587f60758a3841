"""A Unity player process and its gRPC connection.

Python is the server. Each request of the player carries observations, and the player blocks until
the reply brings the next command.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import grpc
import psutil
from google.protobuf.message import DecodeError

from ...errors import MaddpgError
from ..base import VectorEnv
from .launch import OUTPUT_LOG, PLAYER_LOG, find_executable, start_process
from .messages import STATUS_OK

API_V4_SERVICE = "communicator_objects.UnityToExternal"
API_V1_SERVICE = "communicator_objects.UnityToExternalProto"
SHUTDOWN_MESSAGE = bytes.fromhex("0a03089003")  # A header with status 400, in both protocols.
TIMEOUT_SECONDS = 60.0  # For each request, including the first.
POLL_INTERVAL_SECONDS = 0.05


class Player:
    def __init__(self, path: str, show: bool) -> None:
        self.file = find_executable(Path(path))
        self.show = show
        self.service = ""  # Empty until the player's first request.
        self.requests: SimpleQueue[bytes] = SimpleQueue()
        self.replies: SimpleQueue[bytes] = SimpleQueue()
        self.server = grpc.server(ThreadPoolExecutor(2), options=[("grpc.so_reuseport", 0)])
        for service in (API_V4_SERVICE, API_V1_SERVICE):
            method = grpc.unary_unary_rpc_method_handler(partial(self.handle_request, service))
            handler = grpc.method_handlers_generic_handler(service, {"Exchange": method})
            self.server.add_generic_rpc_handlers([handler])
        self.port = self.server.add_insecure_port("127.0.0.1:0")
        self.server.start()  # Listen first, because the player does not retry its connection.
        self.log_directory = Path(tempfile.mkdtemp(prefix="maddpg-np-"))
        self.keep_logs = False
        try:
            self.process = start_process(self.file, self.port, show, self.log_directory)
        except BaseException:
            self.stop_server()
            raise

    def handle_request(self, service: str, request: bytes, _context: object) -> bytes:
        """Pass the request from gRPC's thread to the main thread, and wait for the reply."""
        self.service = service
        self.requests.put(request)
        reply = self.replies.get()
        if reply is SHUTDOWN_MESSAGE:  # Later requests get the same reply.
            self.replies.put(SHUTDOWN_MESSAGE)
        return reply

    def exchange(self, message_class: Any, **unity_input: Any) -> Any:
        """Reply with `unity_input`, and return the unity_output of the next request."""
        reply = message_class(header={"status": STATUS_OK}, unity_input=unity_input)
        self.replies.put(reply.SerializeToString())
        return self.decode_output(message_class, self.receive_request())

    def decode_output(self, message_class: Any, request: bytes) -> Any:
        try:
            message = message_class.FromString(request)
        except DecodeError:
            raise self.make_error("sent a message that cannot be decoded") from None
        if message.header.status != STATUS_OK:
            raise self.make_error("was closed")
        return message.unity_output

    def receive_request(self) -> bytes:
        """Wait for the next request, and poll the process, because a dead player sends nothing.

        The timeout counts polls, so time that this process spends suspended (Ctrl-Z) is excluded.
        """
        for _ in range(round(TIMEOUT_SECONDS / POLL_INTERVAL_SECONDS)):
            with suppress(Empty):
                return self.requests.get(timeout=POLL_INTERVAL_SECONDS)
            if (status := self.process.poll()) is not None:
                cause = "was terminated by signal" if status < 0 else "exited with status"
                hint = f"is {self.file.stem}_Data beside it?"
                raise self.make_error(f"{cause} {abs(status)}", hint)
        if self.service:
            raise self.make_error(f"did not respond for {TIMEOUT_SECONDS:g} s")
        hint = "is a dialog or firewall prompt open, or does the build lack an external brain?"
        raise self.make_error(f"did not connect to port {self.port} in {TIMEOUT_SECONDS:g} s", hint)

    def make_error(self, cause: str, launch_hint: str = "") -> MaddpgError:
        """Report `cause`, hints if the player never connected, and the last lines of its logs."""
        parts = [f"the Unity player {cause}"]
        self.keep_logs = True
        if not self.service:
            if sys.platform == "linux" and self.show and not os.environ.get("DISPLAY"):
                launch_hint = "there is no display (DISPLAY is unset); use xvfb-run or a desktop"
            elif sys.platform == "linux" and not os.environ.get("DISPLAY"):
                launch_hint += " With no display, try the NoVis build or xvfb-run"
            elif sys.platform == "darwin":
                app = shlex.quote(str(self.file).partition("/Contents/")[0])
                launch_hint += f" If macOS blocks it: xattr -dr com.apple.quarantine {app}"
            parts.append(launch_hint)
        for log in (self.log_directory / PLAYER_LOG, self.log_directory / OUTPUT_LOG):
            text = log.read_text(errors="replace") if log.exists() else ""
            last_lines = " | ".join(text[-400:].strip().splitlines()[-3:])
            parts.append(f"{log} ends: {last_lines or '(empty)'}")
        return MaddpgError("; ".join(parts))

    def close(self) -> None:
        """Request a shutdown, then kill the process: a player cannot quit during the handshake."""
        child_processes = []
        if self.process.poll() is None:
            child_processes = psutil.Process(self.process.pid).children(recursive=True)
        self.replies.put(SHUTDOWN_MESSAGE)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0.4)
        self.process.kill()
        for child in child_processes:  # The executable can be a script that starts the player.
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self.process.wait()
        self.stop_server()

    def stop_server(self) -> None:
        self.server.stop(None)
        if not self.keep_logs:
            shutil.rmtree(self.log_directory, ignore_errors=True)


class UnityEnv(VectorEnv):
    """What the environments of both protocols have in common."""

    player: Player
    display_name = "in Unity"
    resume_warning = "Unity's state cannot be saved, so the unfinished episodes are discarded."

    def close(self) -> None:
        self.player.close()
