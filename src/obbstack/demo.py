"""Drawn harbour scenes with exact labels, for the demo and the tests."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from obbstack.arrays import Floats
from obbstack.geometry.rectangles import to_corners

SIDE = 192
SHAPES = {  # outlines in a unit box; then the range of lengths, and of length over width
    "ship": (
        [(-0.5, -0.5), (0.25, -0.5), (0.5, 0), (0.25, 0.5), (-0.5, 0.5)],
        (26, 54),
        (2.6, 3.6),
    ),
    "plane": (
        [
            (0.5, 0),
            (0.15, 0.1),
            (-0.05, 0.5),
            (-0.17, 0.5),
            (-0.1, 0.09),
            (-0.38, 0.07),
            (-0.5, 0.24),
        ]
        + [
            (-0.5, -0.24),
            (-0.38, -0.07),
            (-0.1, -0.09),
            (-0.17, -0.5),
            (-0.05, -0.5),
            (0.15, -0.1),
        ],
        (26, 42),
        (1.25, 1.45),
    ),
}


def _ground(rng: np.random.Generator, side: int) -> Image.Image:
    """Water and fields, with round clutter that is no object."""
    height = np.asarray(
        Image.fromarray(rng.random((side // 48 + 2,) * 2, np.float32)).resize(
            (side, side), Image.Resampling.BICUBIC
        )
    )
    colours = (
        np.where(height[..., None] > 0.6, [92, 112, 70], [30, 62, 92]) + 40 * height[..., None]
    )
    image = Image.fromarray(colours.clip(0, 255).astype(np.uint8))
    for x, y, radius in rng.uniform([0, 0, 2], [side, side, 7], (side * side // 6000, 3)):
        ImageDraw.Draw(image).circle(
            (x, y), radius, tuple(rng.integers(90, 210) + rng.integers(-20, 20, 3))
        )
    return image


def draw_scene(
    rng: np.random.Generator, side: int = SIDE
) -> tuple[Image.Image, list[tuple[str, Floats]]]:
    """Return an image, and each object's class and corners."""
    fine = 3  # drawn larger and shrunk, so that edges lie where the labels say
    image = _ground(rng, side).resize((fine * side, fine * side))
    draw, placed, objects = ImageDraw.Draw(image), np.empty((0, 3)), []
    for _ in range(rng.integers(side * side // 8000, side * side // 3000 + 1)):
        name = str(rng.choice(list(SHAPES)))
        outline, lengths, aspects = SHAPES[name]
        length, angle = rng.uniform(*lengths), rng.uniform(0, 2 * math.pi)
        centre = rng.uniform(length / 2, side - length / 2, 2)
        width = length / rng.uniform(*aspects)
        if (np.hypot(*(placed[:, :2] - centre).T) < (placed[:, 2] + length) / 2).any():
            continue
        placed = np.vstack([placed, [*centre, length]])
        axes = np.array(
            [[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]]
        ) * [[length], [width]]
        shade = rng.integers(150, 235) + rng.integers(-20, 20, 3)
        draw.polygon(
            (fine * (centre + np.array(outline) @ axes) - 0.5).ravel().tolist(), tuple(shade)
        )
        if name == "ship":
            cabin = np.array([(-0.4, -0.3), (-0.2, -0.3), (-0.2, 0.3), (-0.4, 0.3)])
            draw.polygon((fine * (centre + cabin @ axes)).ravel().tolist(), tuple(shade // 2))
        objects.append((name, to_corners(np.array([[*centre, length, width, angle]]))[0]))
    pixels = np.asarray(image.reduce(fine).filter(ImageFilter.GaussianBlur(0.5))) + rng.normal(
        0, 7, (side, side, 3)
    )
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), objects


def draw_dataset(
    folder: Path, train: int = 200, val: int = 40, test: int = 40, side: int = SIDE
) -> None:
    """Write ``images/``, ``labelTxt/`` and ``splits/`` in DOTA's layout."""
    for name in ("images", "labelTxt", "splits"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number, (split, count) in enumerate({"train": train, "val": val, "test": test}.items()):
        names = [f"{split}{k:03d}" for k in range(count)]
        (folder / "splits" / f"{split}.txt").write_text("".join(f"{name}\n" for name in names))
        for k, name in enumerate(names):
            image, objects = draw_scene(np.random.default_rng([number, k]), side)
            image.save(folder / "images" / f"{name}.png", compress_level=1)
            lines = (
                " ".join(f"{value:.2f}" for value in corners.ravel()) + f" {label} 0\n"
                for label, corners in objects
            )
            (folder / "labelTxt" / f"{name}.txt").write_text("".join(lines))
