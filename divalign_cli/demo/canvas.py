"""Drawing primitives for the demo scenes, with shading for day, night and fog."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from random import Random
from typing import Literal

import cv2
import numpy as np
import PIL.Image
from PIL import ImageDraw, ImageFont

from divalign_cli.structures import Image

Colour = Sequence[float]
Point = tuple[float, float]
SceneCondition = Literal["day", "night", "fog"]

SCENE_WIDTH, SCENE_HEIGHT = 192, 96
_SUPERSAMPLING = 4  # samples per pixel along each axis, for antialiasing


def interpolate_colour(start_colour: Colour, end_colour: Colour, fraction: float) -> Colour:
    """Interpolate linearly from `start_colour` (`fraction` 0) to `end_colour` (`fraction` 1)."""
    return [
        start + (end - start) * fraction
        for start, end in zip(start_colour, end_colour, strict=True)
    ]


class Canvas:
    """A supersampled image, drawn back to front. Distance is 0 at the camera, 1 at the skyline."""

    def __init__(self, condition: SceneCondition, rng: Random) -> None:
        self.condition = condition
        self.rng = rng
        self.pixels = np.zeros(
            (SCENE_HEIGHT * _SUPERSAMPLING, SCENE_WIDTH * _SUPERSAMPLING, 3), np.uint8
        )
        self._glow_layer = np.zeros((SCENE_HEIGHT, SCENE_WIDTH, 3), np.uint8)
        self._fog_colour = interpolate_colour((198, 203, 208), (218, 218, 214), rng.random())
        self._fog_density = rng.uniform(1.5, 2.3) if condition == "fog" else 0.16
        if condition == "night":
            tint = interpolate_colour((0.8, 0.9, 1.25), (1.1, 0.95, 0.95), rng.random())
            brightness = rng.uniform(0.36, 0.5)
        else:
            tint = interpolate_colour((0.96, 1, 1.04), (1.05, 1, 0.93), rng.random())
            brightness = rng.uniform(0.86, 1.04)
        self._illumination = [brightness * channel for channel in tint]

    def shade_colour(self, colour: Colour, distance: float) -> Colour:
        """Return `colour` under the scene's illumination and fog, at `distance` from the camera."""
        lit_colour = [
            channel * gain for channel, gain in zip(colour, self._illumination, strict=True)
        ]
        if self.condition == "night":
            return interpolate_colour(lit_colour, (14, 18, 38), 0.55 * distance)
        # Koschmieder's law: contrast falls exponentially with distance.
        return interpolate_colour(
            self._fog_colour, lit_colour, math.exp(-self._fog_density * distance)
        )

    def draw_glow(self, vertices: Sequence[Point], colour: Colour) -> None:
        """At night, add a glow inside the convex polygon `vertices`, given in image pixels."""
        if self.condition == "night":
            cv2.fillConvexPoly(
                self._glow_layer, np.array(vertices).round().astype(np.int32), colour
            )

    def render_image(self) -> Image:
        """Downsample the canvas, add glow or fog, and overlay the watermark "synthetic"."""
        image: np.ndarray = self.pixels
        while image.shape[0] > SCENE_HEIGHT:  # OpenCV has a fast path for halving
            image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        if self.condition == "night":
            image = cv2.add(image, cv2.GaussianBlur(self._glow_layer, (0, 0), 1.8))
        elif self.condition == "fog":
            fog_grid = np.array([self.rng.uniform(0, 0.3) for _ in range(18)], np.float32)
            fog_opacity = cv2.resize(
                fog_grid.reshape(3, 6), (SCENE_WIDTH, SCENE_HEIGHT), interpolation=cv2.INTER_CUBIC
            )
            image = _blend_colour(image, self._fog_colour, fog_opacity)
        background_mask, text_mask = _render_watermark()
        watermark_region = image[2:, 2:][: background_mask.shape[0], : background_mask.shape[1]]
        watermark_region[:] = _blend_colour(
            _blend_colour(watermark_region, (20, 24, 34), background_mask),
            (255, 255, 255),
            text_mask,
        )
        return image


@dataclass(frozen=True)
class ShapeRenderer:
    """Draws one object on `canvas`, in coordinates normalised to [0, 1] within `box_xyxy`."""

    canvas: Canvas
    box_xyxy: Sequence[float]
    distance: float
    is_flipped: bool = False

    def draw_polygon(
        self, vertices: Sequence[Point], colour: Colour, emissive: bool = False
    ) -> None:
        corners = np.array([self._to_canvas_point(u, v) for u, v in vertices], np.int32)
        cv2.fillPoly(self.canvas.pixels, [corners], self._resolve_colour(colour, emissive))

    def draw_rectangle(
        self, bounds_xyxy: Sequence[float], colour: Colour, emissive: bool = False
    ) -> None:
        start, end = (
            self._to_canvas_point(*bounds_xyxy[:2]),
            self._to_canvas_point(*bounds_xyxy[2:]),
        )
        cv2.rectangle(
            self.canvas.pixels, start, end, self._resolve_colour(colour, emissive), cv2.FILLED
        )

    def draw_ellipse(
        self, bounds_xyxy: Sequence[float], colour: Colour, emissive: bool = False
    ) -> None:
        """Draw the ellipse inscribed in `bounds_xyxy`."""
        (x1, y1), (x2, y2) = (
            self._to_canvas_point(*bounds_xyxy[:2]),
            self._to_canvas_point(*bounds_xyxy[2:]),
        )
        centre, axes = ((x1 + x2) // 2, (y1 + y2) // 2), (abs(x2 - x1) // 2, abs(y2 - y1) // 2)
        fill_colour = self._resolve_colour(colour, emissive)
        cv2.ellipse(self.canvas.pixels, centre, axes, 0, 0, 360, fill_colour, cv2.FILLED)

    def draw_glow(self, vertices: Sequence[Point], colour: Colour) -> None:
        points = (self._to_canvas_point(u, v) for u, v in vertices)
        self.canvas.draw_glow([(x / _SUPERSAMPLING, y / _SUPERSAMPLING) for x, y in points], colour)

    @property
    def aspect_ratio(self) -> float:
        """Height divided by width, which converts a normalised height to a normalised width."""
        x1, y1, x2, y2 = self.box_xyxy
        return (y2 - y1) / (x2 - x1)

    def _resolve_colour(self, colour: Colour, emissive: bool) -> Colour:
        return colour if emissive else self.canvas.shade_colour(colour, self.distance)

    def _to_canvas_point(self, u: float, v: float) -> tuple[int, int]:
        # OpenCV's end points are inclusive, so 1 maps to the last sample inside the box.
        x1, y1, x2, y2 = self.box_xyxy
        x = x1 * _SUPERSAMPLING + (1 - u if self.is_flipped else u) * (
            (x2 - x1) * _SUPERSAMPLING - 1
        )
        return round(x), round(y1 * _SUPERSAMPLING + v * ((y2 - y1) * _SUPERSAMPLING - 1))


def _blend_colour(image: np.ndarray, colour: Colour, opacity: np.ndarray) -> np.ndarray:
    return (image + (np.array(colour, np.float32) - image) * opacity[..., None]).astype(np.uint8)


@cache
def _render_watermark() -> tuple[np.ndarray, np.ndarray]:
    """Return the opacity masks of the watermark's background and of its text, "synthetic"."""
    font = ImageFont.load_default(8 * _SUPERSAMPLING)
    size = (
        (round(font.getlength("synthetic") / _SUPERSAMPLING) + 6) * _SUPERSAMPLING,
        10 * _SUPERSAMPLING,
    )
    background_mask, text_mask = PIL.Image.new("L", size), PIL.Image.new("L", size)
    ImageDraw.Draw(background_mask).rounded_rectangle((0, 0, *size), 2 * _SUPERSAMPLING, fill=170)
    ImageDraw.Draw(text_mask).text((size[0] / 2, size[1] / 2 - 2), "synthetic", 255, font, "mm")
    background_opacity, text_opacity = (
        np.asarray(mask.reduce(_SUPERSAMPLING), np.float32) / 255
        for mask in (background_mask, text_mask)
    )
    return background_opacity, text_opacity
