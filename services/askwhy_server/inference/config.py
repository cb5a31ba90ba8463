"""How to load and run a model. It imports no torch, so that `askwhy --help` stays fast."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from askwhy.errors import InvalidInput
from askwhy.v1.types_pb2 import (
    CONTEXT_KIND_DOCUMENTS,
    CONTEXT_KIND_IMAGE,
    CONTEXT_KIND_PASSAGE,
    CONTEXT_KIND_TABLE,
)

DEFAULT_MODELS = {
    CONTEXT_KIND_PASSAGE: "distilbert/distilbert-base-cased-distilled-squad",
    CONTEXT_KIND_TABLE: "neural-programmer",
    CONTEXT_KIND_IMAGE: "Salesforce/blip-vqa-base",
}
DEFAULT_MODELS[CONTEXT_KIND_DOCUMENTS] = DEFAULT_MODELS[CONTEXT_KIND_PASSAGE]

_LOCAL_FIELDS = "backend", "device", "precision", "revision"
_ENDPOINT_FIELDS = "attribution_model", "max_requests", "request_timeout", "extra_body"

# Hosted models write sentences and count their reasoning, and a cut-off reply is no answer.
ENDPOINT_ANSWER_TOKENS = 1_024

type PromptSetting = str | Sequence[Mapping[str, str]]


class _DefaultLimit(int):
    """Distinguishes a default from the same number given explicitly."""


@dataclass(frozen=True)
class ModelSettings:
    model: str | None = None
    """A hub name, a directory, a bundled name or `package.module:factory`. Default: by context."""
    backend: str = "torch"
    device: str = "auto"
    precision: str = "auto"
    prompt: PromptSetting | None = None
    """For a generative model: text or chat messages with `{context}` and `{question}`."""
    max_answer_tokens: int = _DefaultLimit(32)
    """With `base_url`, the default is `ENDPOINT_ANSWER_TOKENS`."""
    revision: str | None = None
    """The branch, tag or commit of a hub model. Default: its main branch."""
    base_url: str | None = None
    """An OpenAI-compatible endpoint that serves `model`."""
    attribution_model: str | None = None
    """A local model that attributes the endpoint's answers. `_LOCAL_FIELDS` apply to it."""
    max_requests: int = 8
    request_timeout: float = 120
    extra_body: Mapping[str, object] | None = None
    """Further fields of each request to the endpoint. None as a value removes a default field."""

    def __post_init__(self) -> None:
        if self.base_url and isinstance(self.max_answer_tokens, _DefaultLimit):
            object.__setattr__(self, "max_answer_tokens", ENDPOINT_ANSWER_TOKENS)

    def validate_endpoint(self) -> None:
        """Raise `InvalidInput` if a field about the endpoint is invalid or would be ignored."""
        if self.base_url is None:
            self._check_defaults(_ENDPOINT_FIELDS, "needs --base-url")
            return
        if not self.model:
            raise InvalidInput("--base-url needs --model, the name under which it serves the model")
        if not self.attribution_model:
            self._check_defaults(_LOCAL_FIELDS, "is for a local model, such as --attribution-model")
        for name in ("max_answer_tokens", "max_requests", "request_timeout"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise InvalidInput(f"--{name.replace('_', '-')} must be positive, not {value}")
        if names := {"model", "messages", "stream"}.intersection(self.extra_body or ()):
            raise InvalidInput(f"--extra-body cannot set {', '.join(sorted(names))}")

    def _check_defaults(self, names: Sequence[str], reason: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(ModelSettings, name):
                raise InvalidInput(f"--{name.replace('_', '-')} {reason}")
