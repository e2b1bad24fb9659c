"""Render one synthetic street scene in side view: its background and its labelled objects."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from divalign_cli.demo.canvas import (
    SCENE_HEIGHT,
    SCENE_WIDTH,
    Canvas,
    Colour,
    SceneCondition,
    ShapeRenderer,
    interpolate_colour,
)
from divalign_cli.structures import Image

Box = tuple[int, int, int, int]

DEMO_CLASSES = ("car", "bus", "person")

_MAX_OCCLUDED_FRACTION = 0.25  # of an object's box, summed over all other boxes
_BLACK, _WHITE, _TYRE_COLOUR = (0, 0, 0), (255, 255, 255), (26, 27, 32)
_LAMP_COLOUR = (255, 226, 150)
_OBJECT_COLOURS = (
    (214, 58, 52),
    (240, 138, 44),
    (246, 200, 60),
    (70, 164, 104),
    (44, 168, 178),
    (56, 116, 208),
    (140, 96, 190),
    (232, 118, 152),
    (238, 238, 234),
    (178, 186, 196),
    (44, 58, 100),
)
_WALL_COLOURS = (
    (226, 196, 160),
    (200, 134, 110),
    (236, 222, 196),
    (158, 176, 192),
    (180, 190, 166),
    (212, 166, 154),
    (142, 144, 162),
)
_SKIN_COLOURS = ((250, 214, 182), (226, 176, 132), (184, 128, 88), (126, 84, 58))
_HAIR_COLOURS = ((36, 28, 26), (98, 62, 36), (214, 170, 84), (196, 196, 200))
_TROUSER_COLOURS = ((38, 52, 96), (34, 34, 42), (196, 174, 132), (88, 128, 182))
# (cabin start, roof start, roof end, cabin end), as fractions of a car's length from its rear.
_CABIN_PROFILES = ((0.14, 0.28, 0.6, 0.76), (0.02, 0.14, 0.56, 0.74), (0.01, 0.05, 0.66, 0.8))


@dataclass(frozen=True)
class StreetScene:
    """A rendered street image with its boxes and labels."""

    image: Image
    boxes_xyxy: list[Box]  # amodal: including the occluded parts
    labels: list[int]  # indices into DEMO_CLASSES


def render_street_scene(condition: SceneCondition, rng: Random) -> StreetScene:
    canvas = Canvas(condition, rng)
    kerb_y = rng.randint(50, 60)
    _draw_sky(canvas, kerb_y)
    _draw_buildings(canvas, kerb_y - 8)
    _draw_road(canvas, kerb_y)
    for _ in range(rng.randint(1, 4)):
        _draw_tree(canvas, rng.uniform(0, SCENE_WIDTH), kerb_y - rng.uniform(3, 6))
    for x in range(rng.randint(5, 70), SCENE_WIDTH, rng.randint(70, 110)):
        _draw_street_lamp(canvas, x, kerb_y - 2)
    objects = _sample_layout(rng, kerb_y)
    for box, label in objects:
        renderer = ShapeRenderer(
            canvas, box, _compute_ground_distance(box[3], kerb_y), is_flipped=rng.random() < 0.5
        )
        renderer.draw_ellipse((-0.05, 0.92, 1.05, 1.06), (58, 60, 68))  # its shadow
        OBJECT_RENDERERS[label](renderer, rng)
    return StreetScene(
        canvas.render_image(), [box for box, _ in objects], [label for _, label in objects]
    )


def _compute_ground_distance(y: float, kerb_y: int) -> float:
    """Return the `Canvas` distance of the ground at image row `y`."""
    return 0.22 + 0.38 * (SCENE_HEIGHT - y) / (SCENE_HEIGHT - kerb_y)


def _sample_layout(rng: Random, kerb_y: int) -> list[tuple[Box, int]]:
    """Sample (box, label) pairs from far to near, scaled by distance, with limited occlusion."""
    objects: list[tuple[Box, int]] = []
    for label in rng.choices(range(3), weights=(4, 2, 4), k=rng.randint(3, 6)):
        class_name = DEMO_CLASSES[label]
        width, height = {"car": (46, 20), "bus": (62, 31), "person": (18, 35)}[class_name]
        for _ in range(12):
            bottom = rng.randint(
                kerb_y - 1 if class_name == "person" else kerb_y + 7, SCENE_HEIGHT - 2
            )
            scale = (0.7 + 0.36 * (bottom - kerb_y) / (SCENE_HEIGHT - kerb_y)) * rng.uniform(
                0.92, 1.08
            )
            box_width = round(width * scale * rng.uniform(0.92, 1.08))
            left = rng.randint(0, SCENE_WIDTH - box_width)
            box = (left, bottom - round(height * scale), left + box_width, bottom)
            boxes = [box, *(other_box for other_box, _ in objects)]
            if all(
                _compute_occluded_fraction(checked_box, boxes) <= _MAX_OCCLUDED_FRACTION
                for checked_box in boxes
            ):
                objects.append((box, label))
                break
    return sorted(objects, key=lambda labelled_box: labelled_box[0][3])


def _compute_occluded_fraction(box: Box, boxes: list[Box]) -> float:
    """Return the summed intersection of `box` with the other `boxes`, divided by its area.

    `boxes` must include `box` itself.
    """
    x1, y1, x2, y2 = box
    intersection_sum = sum(
        max(0, min(x2, right) - max(x1, left)) * max(0, min(y2, bottom) - max(y1, top))
        for left, top, right, bottom in boxes
    )
    return intersection_sum / ((x2 - x1) * (y2 - y1)) - 1


def _draw_sky(canvas: Canvas, horizon_y: int) -> None:
    rng, is_night = canvas.rng, canvas.condition == "night"
    top_colour = (
        (8, 12, 34)
        if is_night
        else interpolate_colour((84, 156, 228), (140, 190, 232), rng.random())
    )
    horizon_colour = (
        (44, 44, 84)
        if is_night
        else interpolate_colour((204, 230, 246), (250, 230, 206), rng.random())
    )
    for y in range(0, horizon_y, 3):
        strip = ShapeRenderer(canvas, (0, y, SCENE_WIDTH, y + 3), 1.6)
        strip.draw_rectangle(
            (0, 0, 1, 1),
            interpolate_colour(top_colour, horizon_colour, y / horizon_y),
            emissive=canvas.condition != "fog",
        )
    for _ in range(rng.randint(1, 3)):
        x, top, size = (
            rng.uniform(-10, SCENE_WIDTH),
            rng.uniform(1, 16),
            rng.uniform(16, 30),
        )
        cloud = ShapeRenderer(canvas, (x, top, x + size, top + size / 3), 1.6)
        for bounds in ((0, 0.45, 1, 1), (0.18, 0, 0.6, 0.9), (0.45, 0.2, 0.82, 0.9)):
            cloud.draw_ellipse(bounds, _WHITE)


def _draw_buildings(canvas: Canvas, ground_y: int) -> None:
    rng, is_night = canvas.rng, canvas.condition == "night"
    for x in range(-rng.randint(0, 12), SCENE_WIDTH, 16):
        tower = ShapeRenderer(canvas, (x, ground_y - rng.randint(10, 34), x + 17, ground_y), 1.25)
        tower.draw_rectangle(
            (0, 0, 1, 1), interpolate_colour((150, 174, 204), (176, 194, 216), rng.random())
        )
    x = -rng.randint(0, 20)
    while x < SCENE_WIDTH:
        column_count, floor_count = rng.randint(2, 4), rng.randint(2, 4)
        width, height = column_count * rng.randint(7, 9) + 2, floor_count * 8 + 3
        house = ShapeRenderer(
            canvas, (x, ground_y - height, x + width, ground_y), rng.uniform(0.8, 0.95)
        )
        wall_colour = interpolate_colour(rng.choice(_WALL_COLOURS), rng.choice(_WALL_COLOURS), 0.25)
        house.draw_rectangle((0, 0, 1, 1), wall_colour)
        house.draw_rectangle((0.93, 0, 1, 1), interpolate_colour(wall_colour, _BLACK, 0.12))
        house.draw_rectangle(
            (-0.03, 0, 1.03, 1.5 / height), interpolate_colour(wall_colour, _BLACK, 0.3)
        )
        glass_colour = canvas.shade_colour(
            interpolate_colour(wall_colour, (64, 92, 128), 0.62), house.distance
        )
        for floor in range(floor_count):
            for column in range(column_count):
                u, v = 0.02 + 0.9 * (column + 0.28) / column_count, (4 + 8 * floor) / height
                is_lit = is_night and rng.random() < 0.35
                colour = (
                    interpolate_colour(_LAMP_COLOUR, glass_colour, rng.uniform(0.15, 0.55))
                    if is_lit
                    else glass_colour
                )
                house.draw_rectangle(
                    (u, v, u + 0.42 / column_count, v + 4 / height), colour, emissive=True
                )
        x += width + rng.choice((0, 0, 2, 10, 24))


def _draw_road(canvas: Canvas, kerb_y: int) -> None:
    rng = canvas.rng
    asphalt_colour = interpolate_colour((84, 88, 98), (122, 122, 126), rng.random())
    paving_colour = interpolate_colour((196, 190, 180), (176, 180, 184), rng.random())
    verge_colour = interpolate_colour((112, 164, 92), (150, 170, 104), rng.random())
    strips = [(kerb_y - 8, kerb_y - 5, verge_colour), (kerb_y - 5, kerb_y + 1, paving_colour)]
    strips += [(kerb_y + 1, kerb_y + 2, interpolate_colour(paving_colour, _BLACK, 0.25))]
    strips += [(y, y + 3, asphalt_colour) for y in range(kerb_y + 2, SCENE_HEIGHT, 3)]
    for top, bottom, colour in strips:
        ShapeRenderer(
            canvas, (0, top, SCENE_WIDTH, bottom), _compute_ground_distance(top, kerb_y)
        ).draw_rectangle((0, 0, 1, 1), colour)

    vanishing_x = rng.uniform(0.3, 0.7) * SCENE_WIDTH

    def draw_marking(x: float, length: float, top: float, bottom: float, colour: Colour) -> None:
        """Draw a road marking in perspective; `x` and `length` are pixels at the bottom row."""
        corners = ((x, top), (x + length, top), (x + length, bottom), (x, bottom))
        vertices = [
            (
                (vanishing_x + (u - vanishing_x) * (y - 15) / (SCENE_HEIGHT - 15)) / SCENE_WIDTH,
                y / SCENE_HEIGHT,
            )
            for u, y in corners
        ]
        ShapeRenderer(
            canvas, (0, 0, SCENE_WIDTH, SCENE_HEIGHT), _compute_ground_distance(top, kerb_y)
        ).draw_polygon(vertices, colour)

    centre_line_y = kerb_y + 0.47 * (SCENE_HEIGHT - kerb_y)
    crossing_x = rng.uniform(0, SCENE_WIDTH) if rng.random() < 0.4 else None
    line_colour = rng.choice(((236, 236, 230), (236, 204, 96)))
    for x in range(-rng.randint(70, 105), SCENE_WIDTH + 70, 36):
        if crossing_x is None or not crossing_x - 22 < x < crossing_x + 38:
            draw_marking(x, 18, centre_line_y, centre_line_y + 1.2, line_colour)
    if crossing_x is not None:
        y = kerb_y + 4.0
        while y < SCENE_HEIGHT:
            draw_marking(crossing_x, 34, y, y + (y - 15) * 0.04, (222, 222, 218))
            y += (y - 15) * 0.095


def _draw_tree(canvas: Canvas, x: float, ground_y: float) -> None:
    rng = canvas.rng
    height = rng.uniform(18, 30)
    tree = ShapeRenderer(canvas, (x, ground_y - height, x + height * 0.66, ground_y), 0.7)
    leaf_colour = interpolate_colour((52, 124, 72), (124, 164, 68), rng.random())
    tree.draw_rectangle((0.44, 0.5, 0.56, 1), (104, 76, 54))
    tree.draw_ellipse((0, 0.22, 1, 0.74), interpolate_colour(leaf_colour, _BLACK, 0.15))
    tree.draw_ellipse((0.12, 0, 0.88, 0.58), leaf_colour)
    tree.draw_ellipse(
        (0.22, 0.08, 0.58, 0.32), interpolate_colour(leaf_colour, (220, 236, 150), 0.25)
    )


def _draw_street_lamp(canvas: Canvas, x: float, ground_y: float) -> None:
    lamp = ShapeRenderer(
        canvas, (x, ground_y - 32, x + 9, ground_y), 0.62, canvas.rng.random() < 0.5
    )
    lamp.draw_rectangle((0, 0, 0.13, 1), (62, 68, 78))
    lamp.draw_rectangle((0, 0, 0.9, 0.035), (62, 68, 78))
    lamp.draw_ellipse((0.45, 0.02, 1, 0.09), (255, 244, 206), emissive=canvas.condition == "night")
    lamp.draw_glow(((0.6, 0.05), (0.9, 0.05), (2.2, 1.1), (-0.7, 1.1)), (46, 38, 18))
    lamp.draw_glow(((0.4, 0), (1, 0), (1, 0.12), (0.4, 0.12)), (190, 160, 90))


def _sample_object_colour(rng: Random) -> Colour:
    return interpolate_colour(
        rng.choice(_OBJECT_COLOURS), rng.choice(_OBJECT_COLOURS), rng.uniform(0, 0.2)
    )


def _draw_wheels_and_lamps(
    renderer: ShapeRenderer, axle_xs: tuple[float, float], wheel_diameter: float, lamp_y: float
) -> None:
    """Draw the wheels and lamps. `wheel_diameter` and `lamp_y` are fractions of the box height."""
    for axle_x in axle_xs:
        for radius, colour in (
            (wheel_diameter / 2, _TYRE_COLOUR),
            (wheel_diameter / 4.6, (196, 200, 206)),
        ):
            radius_x, centre_y = radius * renderer.aspect_ratio, 1 - wheel_diameter / 2
            renderer.draw_ellipse(
                (axle_x - radius_x, centre_y - radius, axle_x + radius_x, centre_y + radius), colour
            )
    lights_on = renderer.canvas.condition != "day"
    renderer.draw_rectangle((0.95, lamp_y, 1, lamp_y + 0.1), (255, 246, 204), lights_on)
    renderer.draw_rectangle((0, lamp_y, 0.035, lamp_y + 0.1), (236, 60, 48), lights_on)
    renderer.draw_glow(
        ((1, lamp_y), (1.55, lamp_y - 0.06), (1.55, 1.05), (1, lamp_y + 0.1)), (74, 66, 40)
    )
    renderer.draw_glow(
        ((0.96, lamp_y), (1.06, lamp_y), (1.06, lamp_y + 0.12), (0.96, lamp_y + 0.12)), _LAMP_COLOUR
    )
    renderer.draw_glow(
        ((-0.03, lamp_y), (0.03, lamp_y), (0.03, lamp_y + 0.1), (-0.03, lamp_y + 0.1)),
        (190, 20, 10),
    )


def _draw_car(renderer: ShapeRenderer, rng: Random) -> None:
    body_colour = _sample_object_colour(rng)
    glass_colour = interpolate_colour((48, 70, 98), (170, 206, 228), rng.random())
    cabin_start, roof_start, roof_end, cabin_end = rng.choice(_CABIN_PROFILES)
    roof = [(roof_start, 0.03), (roof_start + 0.05, 0), (roof_end - 0.04, 0), (roof_end, 0.04)]
    bonnet = [(cabin_end, 0.37), (0.96, 0.45), (1, 0.56), (1, 0.82)]
    renderer.draw_polygon([(0, 0.82), (0, 0.42), (cabin_start, 0.36), *roof, *bonnet], body_colour)
    renderer.draw_rectangle((0, 0.72, 1, 0.83), interpolate_colour(body_colour, _BLACK, 0.28))
    windows = [
        (cabin_start + 0.05, 0.38),
        (roof_start + 0.03, 0.1),
        (roof_end - 0.02, 0.1),
        (cabin_end - 0.05, 0.38),
    ]
    renderer.draw_polygon(windows, glass_colour)
    pillar_x = (roof_start + roof_end) / 2
    renderer.draw_rectangle((pillar_x - 0.015, 0.06, pillar_x + 0.015, 0.4), body_colour)
    _draw_wheels_and_lamps(renderer, (0.21, 0.79), 0.42, 0.5)


def _draw_bus(renderer: ShapeRenderer, rng: Random) -> None:
    body_colour, is_night = _sample_object_colour(rng), renderer.canvas.condition == "night"
    glass_colour = (
        (168, 152, 104)
        if is_night
        else interpolate_colour((48, 70, 98), (170, 206, 228), rng.random())
    )
    vertices = [(0, 0.88), (0, 0.05), (0.025, 0), (0.95, 0), (0.98, 0.05), (1, 0.5), (1, 0.88)]
    renderer.draw_polygon(vertices, body_colour)
    renderer.draw_rectangle((0.025, 0, 0.95, 0.07), interpolate_colour(body_colour, _WHITE, 0.45))
    renderer.draw_rectangle(
        (0, 0.55, 1, 0.61), interpolate_colour(body_colour, rng.choice((_WHITE, _BLACK)), 0.6)
    )
    renderer.draw_rectangle((0, 0.79, 1, 0.88), interpolate_colour(body_colour, _BLACK, 0.28))
    window_count = rng.randint(4, 5)
    for index in range(window_count):
        left = 0.045 + 0.75 * index / window_count
        renderer.draw_rectangle(
            (left, 0.16, left + 0.75 / window_count - 0.03, 0.47), glass_colour, is_night
        )
    renderer.draw_rectangle((0.8, 0.16, 0.89, 0.82), glass_colour, is_night)
    renderer.draw_polygon(
        [(0.92, 0.16), (0.98, 0.16), (0.995, 0.52), (0.92, 0.47)], glass_colour, is_night
    )
    _draw_wheels_and_lamps(renderer, (0.19, 0.68), 0.31, 0.66)


def _draw_person(renderer: ShapeRenderer, rng: Random) -> None:
    shirt_colour, skin_colour, trouser_colour = (
        _sample_object_colour(rng),
        rng.choice(_SKIN_COLOURS),
        rng.choice(_TROUSER_COLOURS),
    )
    sleeve_colour, stride = interpolate_colour(shirt_colour, _BLACK, 0.18), rng.uniform(0.12, 0.32)
    for side in (-1, 1):
        foot_x, hip_x = 0.5 + side * stride, 0.5 + side * 0.1
        leg = [
            (hip_x - 0.13, 0.55),
            (hip_x + 0.13, 0.55),
            (foot_x + 0.09, 0.96),
            (foot_x - 0.09, 0.96),
        ]
        renderer.draw_polygon(leg, interpolate_colour(trouser_colour, _BLACK, 0.1 + 0.1 * side))
        renderer.draw_rectangle((foot_x - 0.1, 0.945, foot_x + 0.17, 1), _TYRE_COLOUR)
        hand_x, shoulder_x, hand_y = 0.5 + side * 0.41, 0.5 + side * 0.17, rng.uniform(0.46, 0.56)
        arm = [(shoulder_x - 0.09, 0.26), (shoulder_x + 0.09, 0.26), (hand_x + 0.08, hand_y)]
        renderer.draw_polygon([*arm, (hand_x - 0.08, hand_y)], sleeve_colour)
        renderer.draw_ellipse(
            (hand_x - 0.09, hand_y - 0.02, hand_x + 0.09, hand_y + 0.07), skin_colour
        )
    hem_y, hem_half_width = rng.choice(((0.6, 0.23), (0.6, 0.23), (0.72, 0.32)))
    renderer.draw_polygon(
        [
            (0.36, 0.22),
            (0.64, 0.22),
            (0.73, 0.27),
            (0.5 + hem_half_width, hem_y),
            (0.5 - hem_half_width, hem_y),
            (0.27, 0.27),
        ],
        shirt_colour,
    )
    renderer.draw_ellipse((0.27, 0, 0.7, 0.2), rng.choice(_HAIR_COLOURS))
    renderer.draw_ellipse((0.36, 0.05, 0.72, 0.235), skin_colour)


OBJECT_RENDERERS: tuple[Callable[[ShapeRenderer, Random], None], ...] = (
    _draw_car,
    _draw_bus,
    _draw_person,
)
"""The drawing function of each of `DEMO_CLASSES`. Each shape's bounding box is exactly its box."""
