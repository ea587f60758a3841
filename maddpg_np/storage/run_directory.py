"""Creating and locking output directories. An existing run is never overwritten."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import MaddpgError
from .files import wrap_os_errors

LOCK_FILE = ".lock"
RUN_FILES = [  # summary.json is last, because it marks the run as finished.
    "config.json",
    "episodes.csv",
    "diagnostics.csv",
    "policy.npz",
    "critic.npz",
    "learners.npz",
    "checkpoint.npz",
    "curve.png",
    "diagnostics.png",
    "summary.json",
]
LEFTOVER_FILES = {LOCK_FILE, "config.json.partial", "study.json.partial"}  # after a hard kill
FILE_MANAGER_FILES = {".DS_Store", "Thumbs.db", "desktop.ini"}


def make_output_directory(out: str | Path | None, name: str) -> Path:
    """Create `out` if it is missing. Without `out`, create runs/NAME-TIMESTAMP."""
    if out is not None:
        with wrap_os_errors("create --out", directory := Path(out).expanduser()):
            directory.mkdir(parents=True, exist_ok=True)
        return directory
    parent, stem = make_output_directory("runs", name), f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in count(1):  # Another run may have started in the same second.
        directory = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        with wrap_os_errors("create", directory), suppress(FileExistsError):
            directory.mkdir()
            break
    return directory


def check_directory_empty(directory: Path) -> None:
    with wrap_os_errors("read --out", directory):
        if names := set(os.listdir(directory)) - LEFTOVER_FILES - FILE_MANAGER_FILES:
            remedy = "choose an empty directory, or resume the run in this one"
            raise MaddpgError(f"--out {directory} is in use (it contains {min(names)}); {remedy}")


def check_not_symlink(path: Path) -> None:
    """Prevent an untrusted run directory from redirecting a write to outside itself."""
    if os.path.realpath(path) != os.path.join(os.path.realpath(path.parent), path.name):
        raise MaddpgError(f"{path} is a link, so a write could alter other files; remove it")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock, which the operating system releases if the process is killed."""
    check_not_symlink(directory / LOCK_FILE)
    lock = FileLock(directory / LOCK_FILE, timeout=0)
    with wrap_os_errors("write in", directory):
        try:
            lock.acquire()
        except Timeout:
            raise MaddpgError(f"{directory} is in use by another process") from None
    try:
        yield
    finally:
        lock.release()
