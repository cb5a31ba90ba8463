"""Constrained types of settings. msgspec validates them in `--set` values and in checkpoints."""

from typing import Annotated

from msgspec import Meta

PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
LayerSize = Annotated[int, Meta(ge=1, le=8_192)]
"""The size of a layer. The maximum turns a typo into an error instead of exhausting memory."""
LayerCount = Annotated[int, Meta(ge=1, le=32)]
"""A small count, such as a number of layers or attention heads."""
Fraction = Annotated[float, Meta(ge=0, lt=1)]
PositiveFraction = Annotated[float, Meta(gt=0, le=1)]
