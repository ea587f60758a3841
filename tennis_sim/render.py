"""Rendering of a court with Pillow."""

import math
from collections import deque

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .physics import BALL, BALL_RADIUS, COS, FLOOR, HALF_LENGTH, NET_TOP, SIGN, SIN, WALL

SCALE, HALF_WIDTH, TOP, BOTTOM = 28, 12.9, 8.0, -4.5  # Pixels per unit, and the viewport.
SIZE = round(2 * HALF_WIDTH * SCALE), round((TOP - BOTTOM) * SCALE)
SUPERSAMPLING = 4  # Shapes are drawn this many times larger and downsampled, for antialiasing.
BACKGROUND_COLOR, FLOOR_COLOR, WALL_COLOR = "#14233c", "#c8683f", "#2b4468"
LINE_COLOR, BALL_COLOR = "#eef2f7", "#e3f542"
RACKET_COLORS = "#ff7d8c", "#55c8ff"
TRAIL_LENGTH = 26  # In ticks.


def to_pixel(x: float, y: float, factor: int = 1) -> tuple[int, int]:
    return round((x + HALF_WIDTH) * SCALE * factor), round((TOP - y) * SCALE * factor)


def render_background() -> Image.Image:
    image = Image.new("RGB", (SIZE[0] * SUPERSAMPLING, SIZE[1] * SUPERSAMPLING), BACKGROUND_COLOR)
    draw = ImageDraw.Draw(image)

    def draw_box(left: float, top: float, right: float, bottom: float, color: str) -> None:
        draw.rectangle(
            (*to_pixel(left, top, SUPERSAMPLING), *to_pixel(right, bottom, SUPERSAMPLING)), color
        )

    draw_box(-HALF_WIDTH, TOP, -WALL, FLOOR, WALL_COLOR)
    draw_box(WALL, TOP, HALF_WIDTH, FLOOR, WALL_COLOR)
    draw_box(-HALF_WIDTH, FLOOR, HALF_WIDTH, BOTTOM, FLOOR_COLOR)
    draw_box(-WALL, FLOOR, WALL, FLOOR - 0.09, LINE_COLOR)
    for x in (-WALL + 0.05, -WALL / 2, 0, WALL / 2, WALL - 0.05):
        draw_box(x - 0.05, FLOOR, x + 0.05, FLOOR - 0.45, LINE_COLOR)
    for y in np.arange(FLOOR + 0.2, NET_TOP, 0.2).tolist():  # The net's mesh, posts and tape.
        draw_box(-0.16, y + 0.015, 0.16, y - 0.015, LINE_COLOR)
    for x in (-0.16, 0, 0.16):
        draw_box(x - 0.02, NET_TOP, x + 0.02, FLOOR, LINE_COLOR)
    draw_box(-0.2, NET_TOP, 0.2, NET_TOP - 0.18, LINE_COLOR)
    return image.reduce(SUPERSAMPLING)


def make_canvas(half_size: float) -> tuple[Image.Image, ImageDraw.ImageDraw, int]:
    """Return a transparent square image, its drawing context, and its center coordinate."""
    center = math.ceil(half_size * SCALE) * SUPERSAMPLING
    image = Image.new("RGBA", (2 * center, 2 * center))
    return image, ImageDraw.Draw(image), center


def render_racket(racket: int) -> Image.Image:
    image, draw, c = make_canvas(2)
    unit, color = SCALE * SUPERSAMPLING, RACKET_COLORS[racket]
    rx, ry = HALF_LENGTH * unit, 0.42 * unit  # Horizontal, with the handle on the left.
    for t in np.linspace(-0.75, 0.75, 7).tolist():
        chord = math.sqrt(1 - t * t)
        draw.line((c + t * rx, c - chord * ry, c + t * rx, c + chord * ry), LINE_COLOR, 2)
        draw.line((c - chord * rx, c + t * ry, c + chord * rx, c + t * ry), LINE_COLOR, 2)
    draw.ellipse((c - rx, c - ry, c + rx, c + ry), outline=color, width=unit // 8)
    draw.line((c - rx, c, c - rx - 0.3 * unit, c), color, unit // 7)
    draw.line((c - rx - 0.3 * unit, c, c - rx - 0.8 * unit, c), LINE_COLOR, unit // 5)
    image = image.rotate(-math.degrees(math.atan2(COS, SIN)), Image.Resampling.BICUBIC)
    if SIGN[racket] < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return image.reduce(SUPERSAMPLING)


def render_ball(size: float, opacity: float) -> Image.Image:
    image, draw, c = make_canvas(BALL_RADIUS)
    r = size * BALL_RADIUS * SCALE * SUPERSAMPLING
    draw.ellipse((c - r, c - r, c + r, c + r), f"{BALL_COLOR}{round(255 * opacity):02x}")
    if opacity == 1:  # Draw the seams.
        draw.arc((c - 2.2 * r, c - r, c - 0.35 * r, c + r), -50, 50, "white", 6)
        draw.arc((c + 0.35 * r, c - r, c + 2.2 * r, c + r), 130, 230, "white", 6)
    return image.reduce(SUPERSAMPLING)


class Renderer:
    """Renders one court. Call render_step() after every step, to update the ball's trail."""

    def __init__(self) -> None:
        self.background = render_background()
        self.font = ImageFont.load_default(22)
        self.rackets = [render_racket(racket) for racket in range(2)]
        weights = np.linspace(1, 0.1, TRAIL_LENGTH - 1).tolist()
        self.balls = [render_ball(1, 1), *(render_ball(0.7 * f, 0.3 * f) for f in weights)]
        self.trail: deque[list[float]] = deque(maxlen=TRAIL_LENGTH)
        self.tick_count = 0

    def render_step(self, court: np.void) -> list[Image.Image]:
        """Return a frame for every second tick of the last step, which gives 25 fps."""
        frames = []
        for positions in court["path"].tolist():
            if self.trail and math.dist(self.trail[0], positions[BALL]) > 1:  # The ball was served.
                self.trail.clear()
            self.trail.appendleft(positions[BALL])
            self.tick_count += 1
            if self.tick_count % 2:
                frames.append(self.render_frame(positions, court["hits"]))
        return frames

    def render_frame(self, positions: list[list[float]], hit_count: int) -> Image.Image:
        """Render both rackets and the ball at their (x, y) `positions`."""
        image = self.background.copy()
        # The racket's position is on its face; the strings are drawn a little behind that.
        sprites = [
            (self.rackets[r], (x - 0.25 * COS * SIGN[r], y - 0.25 * SIN))
            for r, (x, y) in enumerate(positions[:2])
        ]
        balls = list(zip(self.balls, self.trail or [positions[BALL]], strict=False))
        for sprite, (x, y) in [*sprites, *reversed(balls)]:
            left, top = to_pixel(x, y)
            image.paste(sprite, (left - sprite.width // 2, top - sprite.height // 2), sprite)
        text = f"{hit_count} hit{'' if hit_count == 1 else 's'}"
        ImageDraw.Draw(image).text(to_pixel(-WALL + 0.5, TOP - 0.4), text, LINE_COLOR, self.font)
        return image
