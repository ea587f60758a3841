"""Locating the executable of a Unity build, and starting it."""

import errno
import os
import shlex
import subprocess
from pathlib import Path

from ...errors import MaddpgError

EXECUTABLE_SUFFIXES = ".x86_64", ".exe", ".app", ".x86"  # In order of preference.
PLAYER_LOG = "player.log"  # Written by the engine.
OUTPUT_LOG = "output.log"  # The player's stdout and stderr.


def find_executable(path: Path) -> Path:
    """`path` is the executable, with or without its suffix, or a directory that contains it."""
    if path.suffix == ".zip":
        raise MaddpgError(f"{path} is still zipped; unzip it and pass the directory")
    candidates = [path, *(Path(f"{path}{suffix}") for suffix in EXECUTABLE_SUFFIXES)]
    for pattern in ("[!.]*", "*/[!.]*"):  # Unzipping can add a directory level.
        for suffix in EXECUTABLE_SUFFIXES:
            matches = sorted(path.glob(pattern + suffix))
            candidates += [file for file in matches if "CrashHandler" not in file.name]
    for candidate in candidates:
        for file in [candidate, *sorted(candidate.glob("Contents/MacOS/[!.]*"))]:
            if file.is_file():
                return file
    hint = f"; {path}.zip is still zipped" if Path(f"{path}.zip").is_file() else ""
    raise MaddpgError(f"no Unity build found; tried {', '.join(map(str, candidates))}{hint}")


def start_process(
    file: Path, port: int, show: bool, log_directory: Path
) -> subprocess.Popen[bytes]:
    """Each protocol's player reads one of the two port flags and ignores the other."""
    if file.suffix == ".exe" and os.name != "nt":
        raise MaddpgError(f"{file} is the Windows build; download the one for this system")
    if not os.access(file, os.X_OK):
        raise MaddpgError(f"the player is not executable; run: chmod +x {shlex.quote(str(file))}")
    argv = [str(file), "--port", str(port), "--mlagents-port", str(port)]
    argv += ["-logFile", str(log_directory / PLAYER_LOG)]
    try:
        with (log_directory / OUTPUT_LOG).open("wb") as output:
            return subprocess.Popen(
                argv if show else [*argv, "-nographics", "-batchmode"],
                cwd=log_directory,  # The player writes another log into its working directory.
                env={k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C must not kill the player before we checkpoint.
            )
    except OSError as error:
        cause = "a 32-bit build lacks its loader" if error.errno == errno.ENOENT else error.strerror
        raise MaddpgError(
            f"cannot run {file} ({cause}): the builds are for x86 only; use this system's 64-bit "
            "build, Rosetta on Apple silicon, or --env tennis"
        ) from error
