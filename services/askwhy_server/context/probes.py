"""A passage, a table, an image and questions for calibration, warm-up and checks."""

import io

from PIL import Image, ImageDraw

from askwhy.v1.types_pb2 import CONTEXT_KIND_IMAGE, CONTEXT_KIND_TABLE, Context, Table
from askwhy_server.context.base import Kind

PASSAGE = "Mara Voss built the Kell bridge in 1911. It spans the Orn river."
ANSWERS_BY_QUESTION = {
    "Who built the Kell bridge?": "Mara Voss",
    "In which year was the bridge over the river built?": "1911",
    "What does it span?": "the Orn river",
}
UNANSWERABLE_QUESTIONS = (
    "What does a ticket cost?",
    "Which team won the league in 2004?",
    "How many moons does Saturn have?",
)
_TABLE = "Bridge,Builder,Year\r\nKell,Mara Voss,1911\r\nOrn,Ivo Brandt,1924\r\n"
_IMAGE_QUESTIONS = (
    "What color is the ball?",
    "Is the ball on the left of the box in this picture?",
    "How many boxes?",
)


def create_example(kind: Kind) -> tuple[Context, tuple[str, ...]]:
    """A context of `kind`, and questions of different lengths about it."""
    if kind == CONTEXT_KIND_TABLE:
        return Context(table=Table(csv=_TABLE)), tuple(ANSWERS_BY_QUESTION)
    if kind != CONTEXT_KIND_IMAGE:
        return Context(passage=PASSAGE), tuple(ANSWERS_BY_QUESTION)
    image, file = Image.new("RGB", (320, 80), "white"), io.BytesIO()
    draw = ImageDraw.Draw(image)
    draw.ellipse((70, 10, 130, 70), "red")
    draw.rectangle((190, 10, 250, 70), "blue")
    image.save(file, "PNG")
    return Context(image=file.getvalue()), _IMAGE_QUESTIONS
