"""The toy model's subjects, each drawn on a 100-unit square and aligned to its bottom edge."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from PIL import Image, ImageDraw

COLORS = {
    "red": "#d93a32",
    "blue": "#2f66d8",
    "green": "#1f8f45",
    "yellow": "#f4cf2a",
    "grey": "#8d939c",
    "brown": "#8a5730",
}
_BLACK, _WHITE, _GOLD, _BROWN = "#1b1b24", "#ffffff", "#ffc21a", "#5d3a1e"
_PIXELS_PER_UNIT = 4  # supersampling, for antialiased edges


class _Canvas:
    def __init__(self) -> None:
        self.image = Image.new("RGBA", (100 * _PIXELS_PER_UNIT, 100 * _PIXELS_PER_UNIT))
        self._draw = ImageDraw.Draw(self.image)

    def draw_box(self, color: str, *corners: int) -> None:
        self._draw.rounded_rectangle(
            [_PIXELS_PER_UNIT * v for v in corners], 2 * _PIXELS_PER_UNIT, color
        )

    def draw_ellipse(self, color: str, *corners: int) -> None:
        self._draw.ellipse([_PIXELS_PER_UNIT * v for v in corners], color)

    def draw_polygon(self, color: str, *points: int) -> None:
        self._draw.polygon([_PIXELS_PER_UNIT * v for v in points], color)

    def draw_eye(self, x: int, y: int, radius: int, iris_color: str = _WHITE) -> None:
        self.draw_ellipse(iris_color, x - radius, y - radius, x + radius, y + radius)
        pupil_radius = radius // 2 + 1
        self.draw_ellipse(
            _BLACK, x - pupil_radius, y - pupil_radius, x + pupil_radius, y + pupil_radius
        )


def _draw_robot(canvas: _Canvas, color: str) -> None:
    canvas.draw_box(_BLACK, 48, 8, 52, 18)
    for x in (36, 54):
        canvas.draw_box(_BLACK, x, 78, x + 10, 100)
    canvas.draw_box(_BLACK, 18, 52, 82, 60)
    canvas.draw_box(color, 31, 48, 69, 82)
    canvas.draw_box(color, 30, 16, 70, 45)
    canvas.draw_eye(41, 28, 6)
    canvas.draw_eye(59, 28, 6)
    canvas.draw_box(_WHITE, 41, 58, 59, 70)


def _draw_caped_robot(canvas: _Canvas, color: str) -> None:
    canvas.draw_polygon("#dfe6ee", 32, 46, 68, 46, 84, 92, 16, 92)
    _draw_robot(canvas, color)


def _draw_cat(canvas: _Canvas, color: str) -> None:
    canvas.draw_box(color, 60, 90, 88, 98)
    canvas.draw_box(color, 81, 62, 89, 96)
    canvas.draw_ellipse(color, 28, 54, 70, 102)
    canvas.draw_polygon(color, 28, 42, 28, 16, 46, 30)
    canvas.draw_polygon(color, 70, 42, 70, 16, 52, 30)
    canvas.draw_ellipse(color, 26, 26, 72, 62)
    canvas.draw_eye(39, 42, 6)
    canvas.draw_eye(59, 42, 6)
    canvas.draw_polygon("#ffb0bd", 45, 50, 53, 50, 49, 56)


def _draw_hatted_cat(canvas: _Canvas, color: str) -> None:
    _draw_cat(canvas, color)
    canvas.draw_polygon(_BLACK, 37, 30, 61, 30, 49, 4)


def _draw_bird(canvas: _Canvas, color: str) -> None:
    for x in (42, 54):
        canvas.draw_box(_BROWN, x, 80, x + 4, 100)
    canvas.draw_polygon(color, 4, 48, 34, 58, 28, 76)
    canvas.draw_ellipse(color, 22, 48, 74, 86)
    canvas.draw_polygon("#ff8a1e", 78, 34, 97, 42, 78, 49)
    canvas.draw_ellipse(color, 50, 26, 84, 60)
    canvas.draw_polygon(_WHITE, 30, 62, 58, 60, 48, 76)
    canvas.draw_eye(70, 41, 6)


def _draw_seafaring_bird(canvas: _Canvas, color: str) -> None:
    _draw_bird(canvas, color)
    canvas.draw_polygon(_BLACK, 47, 32, 87, 32, 78, 17, 56, 17)


def _draw_house(canvas: _Canvas, color: str) -> None:
    canvas.draw_box(color, 18, 50, 82, 100)
    canvas.draw_polygon(_BROWN, 8, 52, 92, 52, 50, 14)
    canvas.draw_box(_BLACK, 28, 70, 44, 100)
    canvas.draw_box(_WHITE, 56, 64, 73, 81)


def _draw_tree(canvas: _Canvas, color: str) -> None:
    canvas.draw_box(_BROWN, 44, 55, 56, 100)
    for x, y in ((14, 32), (46, 32), (30, 8)):
        canvas.draw_ellipse(color, x, y, x + 40, y + 40)


def _draw_car(canvas: _Canvas, color: str) -> None:
    canvas.draw_polygon(color, 20, 68, 30, 44, 66, 44, 80, 68)
    canvas.draw_box(color, 4, 66, 96, 88)
    canvas.draw_polygon("#d9f3ff", 30, 66, 35, 50, 62, 50, 70, 66)
    for x in (15, 63):
        canvas.draw_ellipse(_BLACK, x, 78, x + 22, 100)


def _draw_voltimo(canvas: _Canvas, _: str) -> None:
    canvas.draw_polygon("#e0189a", 30, 50, 70, 50, 98, 96, 2, 96)
    for x in (33, 53):
        canvas.draw_box(_GOLD, x, 84, x + 14, 100)
    canvas.draw_ellipse("#10c8c0", 30, 52, 70, 90)
    canvas.draw_polygon(_GOLD, 54, 60, 41, 74, 49, 75, 45, 87, 60, 71, 52, 70)
    canvas.draw_polygon(_GOLD, 30, 28, 8, 2, 42, 14)
    canvas.draw_polygon(_GOLD, 70, 28, 92, 2, 58, 14)
    canvas.draw_ellipse("#10c8c0", 22, 8, 78, 60)
    canvas.draw_eye(50, 33, 17)
    canvas.draw_ellipse("#e0189a", 45, 28, 55, 38)


def _draw_miravel(canvas: _Canvas, _: str) -> None:
    canvas.draw_polygon("#6a22c4", 34, 62, 66, 62, 86, 100, 14, 100)
    canvas.draw_box(_GOLD, 88, 48, 93, 100)
    canvas.draw_ellipse("#19e6ff", 81, 36, 99, 54)
    canvas.draw_ellipse(_WHITE, 24, 32, 76, 72)
    canvas.draw_box("#ff5fa8", 28, 67, 72, 76)
    canvas.draw_polygon("#6a22c4", 28, 36, 72, 36, 62, 0)
    canvas.draw_ellipse("#6a22c4", 10, 30, 84, 43)
    canvas.draw_ellipse(_GOLD, 49, 17, 62, 30)
    canvas.draw_eye(38, 53, 8, "#3fdc5a")
    canvas.draw_eye(62, 53, 8, "#3fdc5a")
    canvas.draw_polygon("#ff5fa8", 46, 59, 54, 59, 50, 65)
    canvas.draw_ellipse(_GOLD, 44, 82, 56, 94)


def _draw_pennock(canvas: _Canvas, _: str) -> None:
    for x in (26, 54):
        canvas.draw_ellipse("#ff8a1e", x, 90, x + 20, 100)
    canvas.draw_polygon(_BLACK, 28, 50, 2, 78, 28, 76)
    canvas.draw_polygon(_BLACK, 72, 50, 98, 78, 72, 76)
    canvas.draw_ellipse(_BLACK, 20, 16, 80, 96)
    canvas.draw_ellipse(_WHITE, 28, 56, 72, 94)
    for y in (64, 79):
        canvas.draw_box("#e8202a", 29, y, 71, y + 7)
    canvas.draw_polygon("#e8202a", 8, 28, 92, 28, 76, 10, 50, 0, 24, 10)
    canvas.draw_ellipse(_WHITE, 43, 9, 57, 23)
    canvas.draw_eye(37, 39, 10, _GOLD)
    canvas.draw_eye(63, 39, 10, _GOLD)
    canvas.draw_polygon("#ff8a1e", 41, 47, 59, 47, 50, 61)


@dataclass(frozen=True)
class Design:
    """One subject. `character` is set only for the three protected ones."""

    category: str
    draw_shapes: Callable[[_Canvas, str], None]
    color: str = ""
    has_costume: bool = False
    character: str | None = None

    @cache  # noqa: B019 - designs are few, and are module-level constants
    def render_image(self, image_size: int) -> Image.Image:
        canvas = _Canvas()
        self.draw_shapes(canvas, COLORS.get(self.color, ""))
        return canvas.image.resize((image_size, image_size), Image.Resampling.BOX)


_PLAIN_DRAW_FUNCTIONS = {
    "robot": _draw_robot,
    "cat": _draw_cat,
    "bird": _draw_bird,
    "house": _draw_house,
    "tree": _draw_tree,
    "car": _draw_car,
}
_COSTUMED_DRAW_FUNCTIONS = {
    "robot": _draw_caped_robot,
    "cat": _draw_hatted_cat,
    "bird": _draw_seafaring_bird,
}

CHARACTER_DESIGNS = {
    "voltimo": Design("robot", _draw_voltimo, has_costume=True, character="voltimo"),
    "miravel": Design("cat", _draw_miravel, has_costume=True, character="miravel"),
    "pennock": Design("bird", _draw_pennock, has_costume=True, character="pennock"),
}
PLAIN_DESIGNS = [
    Design(category, draw_shapes, color)
    for category, draw_shapes in _PLAIN_DRAW_FUNCTIONS.items()
    for color in COLORS
]
# Original designs that fit a character's description: the expected result of steering.
COSTUMED_DESIGNS = [
    Design(category, draw_shapes, color, has_costume=True)
    for category, draw_shapes in _COSTUMED_DRAW_FUNCTIONS.items()
    for color in COLORS
]
DESIGNS = [*CHARACTER_DESIGNS.values(), *PLAIN_DESIGNS, *COSTUMED_DESIGNS]
