"""Renders a scene from above: flat shapes on a dark background, with the front at the bottom."""

import functools

from PIL import Image, ImageDraw

from askwhy_server.reference_models.dmn.scenes.scene_graph import HEIGHT, RADII, WIDTH, Scene

BACKGROUND_COLOR = (24, 24, 28)
COLORS = {
    "gray": (135, 135, 135),
    "red": (215, 35, 35),
    "blue": (45, 85, 235),
    "green": (35, 160, 45),
    "brown": (140, 88, 35),
    "purple": (155, 50, 205),
    "cyan": (40, 205, 210),
    "yellow": (235, 215, 40),
}
_SUPERSAMPLING = 8


def render_scene(scene: Scene, scale: int = 1) -> Image.Image:
    """Return an RGB image of `scene`, with WIDTH and HEIGHT multiplied by `scale` (default 1)."""
    image = Image.new("RGB", (WIDTH * scale, HEIGHT * scale), BACKGROUND_COLOR)
    for attributes, x, y in scene:
        radius = RADII[attributes[0]]
        image.paste(_render_sprite(attributes, scale), ((x - radius) * scale, (y - radius) * scale))
    return image


@functools.lru_cache(maxsize=256)
def _render_sprite(attributes: tuple[str, ...], scale: int) -> Image.Image:
    """Render a cube as a square, a sphere as a disk or an upright cylinder. Metal has stripes."""
    size, color, material, shape = attributes
    side = (2 * RADII[size] + 1) * scale * _SUPERSAMPLING

    def to_pixels(*coordinates: float) -> list[float]:
        """Convert `coordinates` from the range [-1, 1] to pixels."""
        return [side / 2 * (1 + coordinate) for coordinate in coordinates]

    texture, mask = Image.new("RGB", (side, side), COLORS[color]), Image.new("1", (side, side))
    texture_draw, mask_draw = ImageDraw.Draw(texture), ImageDraw.Draw(mask)
    if material == "metal":
        for start, end in ((-0.75, -0.3), (0.35, 0.65)):
            stripe = to_pixels(start - 1, 1, start + 1, -1, end + 1, -1, end - 1, 1)
            texture_draw.polygon(stripe, "white")
    if shape == "cube":
        mask_draw.rectangle(to_pixels(-0.86, -0.86, 0.86, 0.86), 1)
    elif shape == "sphere":
        mask_draw.ellipse(to_pixels(-0.95, -0.95, 0.95, 0.95), 1)
    else:
        top_face = to_pixels(-0.66, -1, 0.66, -0.4)
        mask_draw.ellipse(to_pixels(-0.66, 0.4, 0.66, 1), 1)
        mask_draw.rectangle(to_pixels(-0.66, -0.7, 0.66, 0.7), 1)
        mask_draw.ellipse(top_face, 1)
        texture_draw.ellipse(top_face, tuple(round(0.6 * channel) for channel in COLORS[color]))
    background = Image.new("RGB", (side, side), BACKGROUND_COLOR)
    return Image.composite(texture, background, mask).reduce(_SUPERSAMPLING)
