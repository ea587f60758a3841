"""Defer SIGINT, SIGTERM and SIGHUP until the training state is consistent and can be saved."""

import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

GRACE_PERIOD_SECONDS = 0.25  # Time that a slow or hung call gets to return after a signal.

T = TypeVar("T")


class RunInterrupted(KeyboardInterrupt):
    """A signal stopped the work, and all of it is saved in `run_directory`."""

    def __init__(self, signal_number: int, run_directory: Path) -> None:
        super().__init__(f"interrupted; the work so far is saved in {run_directory}")
        self.signal_number = signal_number
        self.run_directory = run_directory


def signal_main_thread(signal_number: int) -> None:
    """Signal the main thread from another one. On POSIX this also interrupts a blocking call."""
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, signal_number)
    else:
        signal.raise_signal(signal_number)


class DeferredSignals:
    """A context in which a signal raises RunInterrupted only in `call_interruptible` or on exit."""

    def __init__(self, run_directory: Path, save_state: Callable[[BaseException], None]) -> None:
        self.run_directory = run_directory
        self.save_state = save_state
        self.pending_signal = 0
        self.is_interruptible = False
        self.previous_handlers: dict[int, Any] = {}
        self.exit_event = threading.Event()
        self.resend_thread = threading.Thread(target=self.resend_signal, daemon=True)

    def __enter__(self) -> "DeferredSignals":
        if threading.current_thread() is threading.main_thread():  # No other can set handlers.
            numbers = [signal.SIGINT, signal.SIGTERM]
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                numbers.append(signal.SIGHUP)  # Under nohup, it stays ignored.
            for number in numbers:
                self.previous_handlers[number] = signal.signal(number, self.handle_signal)
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self.exit_event.set()
        if self.resend_thread.is_alive():
            self.resend_thread.join()
        for number, handler in self.previous_handlers.items():
            signal.signal(number, handler)
        if error_type is None:
            self.raise_pending_signal()

    def call_interruptible(self, function: Callable[..., T], *args: Any) -> T:
        """Return `function(*args)`, which must not modify the training state.

        That state is therefore consistent, and is saved, if a signal or an error ends the call.
        """
        try:
            self.raise_pending_signal()
            self.is_interruptible = True
            result = function(*args)
            self.is_interruptible = False
        except BaseException as error:
            self.is_interruptible = False
            self.save_state(error)
            raise
        return result

    def handle_signal(self, signal_number: int, _: object) -> None:
        if not self.pending_signal:
            self.pending_signal = signal_number
            self.resend_thread.start()
        elif self.is_interruptible:
            self.is_interruptible = False  # The next signal must not interrupt the cleanup.
            self.raise_pending_signal()

    def resend_signal(self) -> None:
        while not self.exit_event.wait(GRACE_PERIOD_SECONDS):
            signal_main_thread(self.pending_signal)

    def raise_pending_signal(self) -> None:
        if self.pending_signal:
            raise RunInterrupted(self.pending_signal, self.run_directory)
