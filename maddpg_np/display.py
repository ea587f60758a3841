"""Console lines, progress bars and notebook output."""

import base64
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm


def print_line(text: str) -> None:
    """Print `text`. A stdout that is full, closed or unable to encode it never raises an error."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with suppress(OSError):
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def format_html_image(path: Path) -> str:
    content = base64.b64encode(path.read_bytes()).decode()
    return f'<img src="data:image/{path.suffix[1:].lower()};base64,{content}">'


def make_progress_bar(total: float, description: str, quiet: bool, initial: float = 0) -> Any:
    """Return a tqdm bar, which is disabled unless stderr is a terminal or a notebook.

    Its time estimate uses an exponential moving average of the rate of `update()` calls.
    """
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        disable=quiet or not (sys.stderr.isatty() or is_in_notebook()),
        leave=False,
        miniters=0,
        bar_format="{percentage:3.0f}%|{bar}| {desc} [{remaining} left]",
    )
