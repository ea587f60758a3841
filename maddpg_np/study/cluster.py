"""Train a study's runs on a Dask cluster.

Only standard-library functions, strings and bytes are serialized. The scheduler therefore does not
need this package, and machines may differ in Python version and operating system.
"""

import json
import logging
import pkgutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from operator import methodcaller
from pathlib import Path
from typing import Any

from ..config import Config
from ..errors import MaddpgError, import_optional
from ..storage.config_file import deserialize_settings, serialize_config
from ..storage.files import wrap_os_errors, write_bytes
from ..storage.run_directory import RUN_FILES
from ..training.train import train
from .workers import format_error


def run_remote_job(config_json: str) -> dict[str, bytes] | str:
    """Train one run on a Dask worker. Return its files by name, or an error message."""
    with tempfile.TemporaryDirectory() as directory:
        try:
            config = Config(**deserialize_settings(Path("the job"), json.loads(config_json)))
            train(config, directory, quiet=True, keep_checkpoint=False)
        except Exception as error:
            return format_error(error)
        paths = [Path(directory, name) for name in RUN_FILES]
        return {path.name: path.read_bytes() for path in paths if path.exists()}


@contextmanager
def connect_client(address: str) -> Iterator[Any]:
    distributed = import_optional("distributed", extra="cluster")
    try:
        with wrap_os_errors("reach --scheduler", address):
            distributed.comm.resolve_address(address)  # Client takes 20 s to reject a bad address.
            client = distributed.Client(address, timeout=10, set_as_default=False)
    except ValueError as error:
        raise MaddpgError(f"--scheduler {address} is not a valid address: {error}") from None
    except TypeError:  # An older scheduler rejects the arguments of the first request.
        version = distributed.__version__
        raise MaddpgError(f"Dask versions differ: install {version} on the scheduler") from None
    logger = logging.getLogger("distributed.client")  # It would repeat the connection error.
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        with client:
            yield client
    finally:
        logger.disabled = was_disabled


def run_cluster_jobs(
    runs: dict[Path, Config], address: str, on_job_done: Callable[[], Any]
) -> dict[Path, str]:
    """Train `runs` on the scheduler at `address`. Return the error message of each failed run."""
    if any(callable(config.env) for config in runs.values()):
        raise MaddpgError("--scheduler needs an importable env, such as pettingzoo:FILE:NAME")
    errors = {}
    with connect_client(address) as client:
        from distributed import as_completed

        job = client.submit(pkgutil.resolve_name, f"{__name__}:{run_remote_job.__name__}")
        futures = {}
        for run, config in runs.items():
            call_job = methodcaller("__call__", json.dumps(serialize_config(config)))
            futures[client.submit(call_job, job, pure=False)] = run
        for future in as_completed(futures, loop=client.loop):
            run = futures.pop(future)
            try:
                result = future.result()
            except (CancelledError, OSError):
                raise MaddpgError(
                    f"the connection to --scheduler {address} was lost; check that it is running "
                    f"and that all machines have one Dask version. {run.parent} keeps finished runs"
                ) from None
            except Exception as error:
                result = format_error(error)
            if isinstance(result, str):
                errors[run] = f"on its worker: {result}"
            else:
                for name in filter(result.__contains__, RUN_FILES):
                    write_bytes(run / name, result[name])
            on_job_done()
    return errors
