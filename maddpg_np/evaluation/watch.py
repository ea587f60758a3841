"""`watch`: render a saved policy in a window, in a GIF, or in the Unity player."""

import time
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from PIL import Image

from ..display import format_html_image, is_in_notebook
from ..env_spec import EnvSpec, get_env_backend
from ..envs.base import VectorEnv
from ..errors import MaddpgError
from ..storage.files import open_atomic
from .evaluate import load_policy_and_config, open_eval_env
from .policy import Policy

MAX_WINDOW_SECONDS = 3600
MAX_GIF_SECONDS = 120  # Pillow keeps every frame of a GIF in memory.


def watch(
    path: str | Path,
    out: str | Path | None = None,
    seconds: float = 10,
    env: EnvSpec | None = None,
    env_args: dict[str, Any] | None = None,
    seed: int = 0,
) -> Path | None:
    """Render the policy of a run directory or policy file. Return the path of any GIF written."""
    policy, config = load_policy_and_config(path, env, env_args, seed)
    has_own_window = get_env_backend(config.env) == "unity"
    gif_path = resolve_gif_path(out, has_own_window)
    max_seconds = MAX_GIF_SECONDS if gif_path else MAX_WINDOW_SECONDS
    if not 0 < seconds <= max_seconds:
        raise MaddpgError(f"--seconds must be above 0 and at most {max_seconds}, not {seconds}")
    with open_eval_env(policy, config, 1, show=True) as eval_env:
        steps = generate_frames(policy, eval_env, config.seed)
        frames = islice(chain.from_iterable(steps), max(1, round(seconds * eval_env.fps)))
        if has_own_window:  # The player steps in real time.
            next(steps)
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                next(steps)
        elif gif_path:
            write_gif(frames, eval_env.fps, gif_path)
        else:
            show_frames(frames, eval_env.fps)
    if gif_path and is_in_notebook():
        from IPython.display import HTML, display

        display(HTML(format_html_image(gif_path)))
    return gif_path


def resolve_gif_path(out: str | Path | None, has_own_window: bool) -> Path | None:
    """Return the path of the GIF to write, or None to render in a window."""
    if out is None:
        from tennis_sim.window import has_display  # Importing pyplot is slow.

        if has_own_window or (not is_in_notebook() and has_display()):
            return None
        names = chain(["rally.gif"], (f"rally-{number}.gif" for number in count(2)))
        return next(Path(name) for name in names if not Path(name).exists())
    path = Path(out).expanduser()
    if has_own_window:
        raise MaddpgError("--out cannot record a Unity window; add --env tennis for the simulator")
    if path.suffix.lower() != ".gif":
        raise MaddpgError(f"--out must end in .gif, not {path}")
    if path.exists():
        raise MaddpgError(f"--out {path} exists; choose another name, or delete it")
    return path


def generate_frames(policy: Policy, env: VectorEnv, seed: int) -> Iterator[list[Image.Image]]:
    """Step `env` indefinitely, and yield the frames of each step."""
    obs = env.reset(seed)
    while True:
        obs = env.step(policy.act(obs)).obs
        yield env.render_frames()


def write_gif(frames: Iterator[Image.Image], fps: float, path: Path) -> None:
    """All frames share one palette, so that each stores only the pixels that changed."""
    first_frames = list(islice(frames, 25))
    samples = first_frames[::6]
    width, height = samples[0].size
    mosaic = Image.new("RGB", (width, height * len(samples)))
    for index, frame in enumerate(samples):
        mosaic.paste(frame, (0, index * height))
    palette = mosaic.quantize(255, Image.Quantize.FASTOCTREE)
    frames = chain(first_frames, frames)
    quantized = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    duration_ms = max(20, round(1000 / fps, -1))  # GIF uses units of 10 ms; browsers need 20.
    options = {"duration": duration_ms, "loop": 0, "optimize": False}
    with open_atomic(path) as file:
        next(quantized).save(file, "GIF", save_all=True, append_images=quantized, **options)


def show_frames(frames: Iterator[Image.Image], fps: float) -> None:
    from tennis_sim.window import Window

    with closing(Window(fps)) as window:
        for frame in frames:
            window.show(frame)
            if window.is_closed:
                break
