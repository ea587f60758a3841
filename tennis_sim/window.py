"""A window that shows frames at a fixed rate. Without a display, it shows nothing."""

import time
from typing import Any

import numpy as np
from matplotlib import pyplot
from PIL import Image


def has_display() -> bool:
    """Return whether Matplotlib found a display and a GUI toolkit."""
    figure = pyplot.figure()
    toolkit = figure.canvas.required_interactive_framework
    pyplot.close(figure)
    return toolkit is not None


class Window:
    def __init__(self, fps: float) -> None:
        self.interval = 1 / fps
        self.figure: Any = None
        self.is_closed = not has_display()

    def open(self, frame: Image.Image) -> None:
        with pyplot.rc_context({"toolbar": "none"}):
            self.figure = pyplot.figure(figsize=(frame.width / 100, frame.height / 100), dpi=100)
        self.figure.canvas.manager.set_window_title("maddpg-np")
        axes = self.figure.add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        self.image = axes.imshow(frame, interpolation="nearest")
        self.figure.show()
        self.deadline = time.monotonic()
        self.dropped_count = 0

    def show(self, frame: Image.Image) -> None:
        """Show `frame` for one interval. When behind schedule, drop nine frames in ten."""
        if self.figure and not pyplot.fignum_exists(self.figure.number):  # The user closed it.
            self.is_closed = True
        if self.is_closed:
            return
        if not self.figure:
            self.open(frame)
        self.deadline = max(self.deadline + self.interval, time.monotonic() - 1)
        remaining = self.deadline - time.monotonic()
        self.dropped_count += 1
        if remaining > 0 or self.dropped_count == 10:
            self.dropped_count = 0
            self.image.set_data(np.asarray(frame))
            self.figure.canvas.draw_idle()
            self.figure.canvas.start_event_loop(max(remaining, 1e-3))

    def close(self) -> None:
        self.is_closed = True
        if self.figure:
            pyplot.close(self.figure)
