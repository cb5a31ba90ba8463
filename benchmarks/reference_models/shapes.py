"""Generates a visual QA dataset about colored shapes, which a question-only model cannot solve.

python -m benchmarks.reference_models.shapes OUT [--pictures 800] [--seed 0]
"""

import json
import random
from pathlib import Path

import click
from PIL import Image, ImageDraw

COLORS = ("red", "green", "blue", "yellow", "purple", "black")
SHAPES = ("circle", "square", "triangle", "cross")


def write_shapes(
    directory: Path, image_count: int, seed: int, size: int = 224, object_count: int = 3
) -> Path:
    """Write `image_count` images of `size` pixels to `directory`; return the questions file.

    Each image has `object_count` objects with distinct colors, shapes and quadrants.
    """
    rng, rows = random.Random(seed), []
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(image_count):
        image, filename = Image.new("RGB", (size, size), "white"), f"{index}.png"
        samples = (rng.sample(choices, object_count) for choices in (COLORS, SHAPES, range(4)))
        for color, shape, quadrant in zip(*samples, strict=True):
            x, y = ((offset + rng.uniform(0.4, 0.6)) * size / 2 for offset in divmod(quadrant, 2))
            radius = rng.uniform(0.13, 0.18) * size
            _draw_shape(ImageDraw.Draw(image), shape, color, x, y, radius)
            rows += [
                {"question": question, "image": filename, "answers": answer}
                for question, answer in (
                    (f"What color is the {shape}?", color),
                    (f"What shape is the {color} thing?", shape),
                )
            ]
        image.save(directory / filename)
    questions_path = directory / "questions.jsonl"
    questions_path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return questions_path


def _draw_shape(
    canvas: ImageDraw.ImageDraw, shape: str, color: str, x: float, y: float, radius: float
) -> None:
    if shape == "circle":
        canvas.circle((x, y), radius, color)
    elif shape == "cross":
        canvas.line((x - radius, y, x + radius, y), color, round(radius / 2))
        canvas.line((x, y - radius, x, y + radius), color, round(radius / 2))
    else:
        canvas.regular_polygon((x, y, radius), 3 if shape == "triangle" else 4, fill=color)


@click.command(help=__doc__)
@click.argument("out", type=Path)
@click.option("--pictures", "image_count", default=800)
@click.option("--seed", default=0)
def main(out: Path, image_count: int, seed: int) -> None:
    print(write_shapes(out, image_count, seed))


if __name__ == "__main__":
    main()
