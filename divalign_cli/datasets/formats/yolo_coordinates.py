"""Classify the numbers on a YOLO label line: a box, a polygon, or a box with extra fields."""

from collections.abc import Sequence
from dataclasses import dataclass

from divalign_cli.datasets.unvalidated import ValidationProblem, compute_enclosing_box

# A normalized box may extend past the image, but one over twice the image size is in pixels.
MAX_NORMALIZED_COORDINATE = 2
_MAX_KEYPOINT_OFFSET = 0.6  # offset from the box centre, as a fraction of the box size

_KEYPOINTS_HINT = (
    'a box and keypoints. Add "kpt_shape" to the YAML, as in [17, 3], to read the boxes alone'
)
_TRACK_ID_HINT = "a box, a score and a track id. Remove the last two"


def convert_cxcywh_to_xyxy(values: Sequence[float]) -> tuple[float, float, float, float]:
    """Convert the first four `values` from (centre x, centre y, width, height) to xyxy."""
    x, y, width, height = values[:4]
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def check_normalized_coordinates(values: Sequence[float]) -> None:
    """Raise `ValueError` if the cxcywh box or flat polygon in `values` is in pixels."""
    x1, y1, x2, y2 = (
        convert_cxcywh_to_xyxy(values) if len(values) == 4 else compute_enclosing_box(values)
    )
    if max(x2 - x1, y2 - y1) > MAX_NORMALIZED_COORDINATE:
        raise ValueError(
            f"{' '.join(f'{value:g}' for value in values[:4])} look like pixels, but YOLO requires "
            "normalized coordinates. Divide them by the image width and height"
        )


def has_keypoints(values: Sequence[float]) -> bool:
    """Return whether `values` could be a cxcywh box followed by (x, y[, visibility]) keypoints."""
    (x, y, width, height), keypoint_values = values[:4], values[4:]
    x1, y1, x2, y2 = convert_cxcywh_to_xyxy(values)
    if not (-0.05 <= x1 < x2 <= 1.05 and -0.05 <= y1 < y2 <= 1.05):
        return False
    if len(keypoint_values) % 3 == 0 and set(keypoint_values[2::3]) <= {0, 1, 2}:
        return True

    def is_near_box(point_x: float, point_y: float) -> bool:
        return (
            abs(point_x - x) <= _MAX_KEYPOINT_OFFSET * width
            and abs(point_y - y) <= _MAX_KEYPOINT_OFFSET * height
        )

    return any(
        all(
            is_near_box(*point) or not any(point)
            for point in zip(keypoint_values[::stride], keypoint_values[1::stride], strict=True)
        )
        for stride in (2, 3)
        if len(keypoint_values) % stride == 0
    )


@dataclass
class PolygonValidator:
    """Detects a split whose apparent polygons are all boxes followed by keypoints or track fields.

    A single line is inconclusive, because some real polygons match those patterns too.
    """

    first_location: str = ""  # the file and line of the first polygon
    value_count: int = 0
    all_match_keypoints: bool = True
    all_match_tracks: bool = True
    # Whether some line, parsed as a polygon, has a vertex far from its other vertices.
    has_outlier_vertex: bool = False

    def add_polygon(self, location: str, values: Sequence[float]) -> None:
        """Record the polygon at `location`; raise `ValueError` if `values` cannot be a polygon."""
        is_normalized = max(map(abs, values[:4])) < MAX_NORMALIZED_COORDINATE
        trailing_integers = [value for value in values[-2:] if value >= 1 and value.is_integer()]
        if is_normalized and max(values[4:]) >= MAX_NORMALIZED_COORDINATE:
            if len(values) > 6 and has_keypoints(values):
                raise ValueError(f"the numbers look like {_KEYPOINTS_HINT}")
            if trailing_integers:
                raise ValueError(f"the numbers look like {_TRACK_ID_HINT}")
        self.first_location = self.first_location or location
        self.value_count = self.value_count or len(values)
        self.all_match_tracks = (
            self.all_match_tracks and len(values) == 6 and bool(trailing_integers)
        )
        if self.all_match_keypoints:
            self.all_match_keypoints = len(values) == self.value_count and has_keypoints(values)
            x1, y1, x2, y2 = convert_cxcywh_to_xyxy(values)
            self.has_outlier_vertex = self.has_outlier_vertex or not (
                x1 <= values[2] <= x2 and y1 <= values[3] <= y2
            )

    def get_problems(self) -> list[ValidationProblem]:
        if not self.first_location or not (
            self.all_match_tracks or (self.all_match_keypoints and self.has_outlier_vertex)
        ):
            return []
        hint = _TRACK_ID_HINT if self.all_match_tracks else _KEYPOINTS_HINT
        return [
            ValidationProblem(
                f"{self.first_location}: this line and all similar lines are not polygons, "
                f"but {hint}."
            )
        ]
