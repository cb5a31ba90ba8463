"""Decodes a context for an explanation's page, and configures the templates of other pages."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from askwhy import network_steps
from askwhy.colors import split_question
from askwhy.formatting import format_answer, format_probability, get_warnings
from askwhy.rendering.context import DecodedContext
from askwhy.rendering.markup import encode_jpeg_url
from askwhy.rendering.page import render_page
from askwhy.rendering.scores import render_tokens_html
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.types_pb2 import Context
from askwhy_server.context.image import encode_jpeg, read_image, resize_image
from askwhy_server.reporting import formatting, heatmap

_MAX_IMAGE_SIZE, _ATTENTION_MAP_SIZE = 960, 384

templates = Environment(
    loader=PackageLoader("askwhy_server.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.globals.update(formatting=formatting, network_steps=network_steps)
templates.globals.update(split_question=split_question, get_warnings=get_warnings)
templates.filters.update(format_answer=format_answer, render_pieces=render_tokens_html)
templates.filters.update(
    format_probability=format_probability, format_interval=formatting.format_interval
)


def render_explanation_page(explanation: Explanation, context: Context) -> str:
    """Return the page for `explanation`, including `context` even if it is not attributed."""
    return render_page(explanation, decode_context(explanation, context))


def decode_context(explanation: Explanation, context: Context) -> DecodedContext:
    if context.HasField("table"):
        from askwhy_server.context.tables import read_table  # Deferred: it is slow to import.

        table = read_table(context.table)
        return DecodedContext(columns=table.columns, rows=table.rows)
    if not context.HasField("image"):
        return DecodedContext(passage=context.passage, documents=context.documents.items)
    image = read_image(context.image)
    thumbnail = resize_image(image, _ATTENTION_MAP_SIZE)
    map_urls = {
        number: encode_data_url(heatmap.overlay_attention(thumbnail, step.map), _ATTENTION_MAP_SIZE)
        for number, step in enumerate(explanation.steps, 1)
        if step.HasField("map")
    }
    return DecodedContext(image_url=encode_data_url(image, _MAX_IMAGE_SIZE), map_urls=map_urls)


def encode_data_url(image: Image.Image, max_size: int) -> str:
    """Encode `image` as a JPEG data URL of at most `max_size` pixels a side, without metadata."""
    return encode_jpeg_url(encode_jpeg(image, max_size))
