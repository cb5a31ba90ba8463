"""A `ModelClient` for a model behind an OpenAI-compatible endpoint. It gives answers only."""

import asyncio
import hashlib
import json

from askwhy import limits
from askwhy.errors import InvalidInput, ModelChanged, ModelFailed, UnknownModel, Unsupported
from askwhy.v1 import model_pb2 as pb
from askwhy.v1.types_pb2 import CONTEXT_KIND_DOCUMENTS, CONTEXT_KIND_PASSAGE, CONTEXT_KIND_TABLE
from askwhy_server.context.base import Kind, TextContext
from askwhy_server.context.kinds import get_kind_plural, parse_context
from askwhy_server.inference import messages
from askwhy_server.inference.config import ModelSettings
from askwhy_server.model_client.chat_endpoint import ChatEndpoint
from askwhy_server.model_client.concurrency import gather_or_cancel
from askwhy_server.model_client.usage import Usage

_KINDS = CONTEXT_KIND_PASSAGE, CONTEXT_KIND_TABLE, CONTEXT_KIND_DOCUMENTS
_FINGERPRINT_VERSION = 1
_EMPTY_REPLY_ATTEMPTS = 3


class OpenAIModelClient:
    """Calls `settings.model` at `settings.base_url`. Await `connect` before any other method.

    Predictions have no probability. Endpoints differ in whether they accept `logprobs`, and in
    whether those include the stop token, so their sum is not the F of `model.proto`.
    """

    def __init__(self, settings: ModelSettings, usage: Usage) -> None:
        self._settings, self._name = settings, settings.model or ""
        prompt = messages.TEXT_PROMPT if settings.prompt is None else settings.prompt
        if not messages.has_context_placeholder(prompt):
            raise InvalidInput("prompt must hold {context} exactly once")
        self._template = messages.parse_prompt(prompt)
        self._endpoint = ChatEndpoint(settings, usage)
        self._served_name: str | None = None

    async def connect(self) -> None:
        """Send one request, which checks the URL, the key, the name and the body's fields."""
        reply = await self._endpoint.complete([{"role": "user", "content": "Reply with OK."}])
        self._served_name = reply.model

    async def aclose(self) -> None:
        await self._endpoint.aclose()

    async def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        self._check_request(request.model, request.kind)
        return pb.DescribeResponse(
            model=self._name,
            fingerprint=self._compute_fingerprint(),
            kinds=_KINDS,
            runtime="OpenAI-compatible endpoint",
            capabilities=pb.Capabilities(generative=True),
            remote=True,
        )

    async def predict(self, request: pb.PredictRequest) -> pb.PredictResponse:
        """Send one request for each distinct question. One without an answer fails the call."""
        context = parse_context(request.context)
        context.check_limits()
        self._check_request(request.model, context.kind)
        self._check_queries(request)
        assert isinstance(context, TextContext)
        fingerprint = request.fingerprint or self._compute_fingerprint()
        self._check_fingerprint(fingerprint)
        text = await asyncio.to_thread(context.format_text)
        conversation = messages.Conversation.from_context(request.context)
        chats = {
            query.question: messages.build_messages(
                self._template, text, query.question, conversation
            )
            for query in request.queries
        }
        calls = (self._generate_answer(chat, fingerprint) for chat in chats.values())
        answers = dict(zip(chats, await gather_or_cancel(calls), strict=True))
        predictions = [pb.Prediction(answer=answers[query.question]) for query in request.queries]
        return pb.PredictResponse(predictions=predictions, fingerprint=fingerprint)

    async def compute_gradients(self, request: pb.GradientsRequest) -> pb.GradientsResponse:
        raise Unsupported(f"model {self._name} does not support gradients")

    async def _generate_answer(self, chat: list[messages.Message], fingerprint: str) -> str:
        body = [{"role": message.role, "content": message.content} for message in chat]
        for _ in range(_EMPTY_REPLY_ATTEMPTS):
            reply = await self._endpoint.complete(body)
            self._served_name = reply.model or self._served_name
            self._check_fingerprint(fingerprint)
            if answer := reply.parse_answer():
                return answer
        raise ModelFailed(f"the reply was empty {_EMPTY_REPLY_ATTEMPTS} times")

    def _compute_fingerprint(self) -> str:
        """The weights are unknown. The name in the replies shows at least a moved alias."""
        settings = self._settings
        model = self._endpoint.url, self._name, self._served_name
        options = self._template, settings.max_answer_tokens, dict(settings.extra_body or {})
        serialized = json.dumps([_FINGERPRINT_VERSION, model, options], sort_keys=True)
        return hashlib.sha256(serialized.encode()).hexdigest()[:24]

    def _check_fingerprint(self, expected: str) -> None:
        if expected != self._compute_fingerprint():
            raise ModelChanged(
                "the model at the endpoint was replaced while this work was under way"
            )

    def _check_request(self, name: str, kind: Kind) -> None:
        if name not in {"", self._name}:
            raise UnknownModel(f"this server has no such model; it has {self._name}")
        if kind and kind not in _KINDS:
            raise InvalidInput(f"a model at --base-url reads text, not {get_kind_plural(kind)}")

    def _check_queries(self, request: pb.PredictRequest) -> None:
        if not request.queries:
            raise InvalidInput("queries is empty")
        limits.check_size("the request", len(request.queries), limits.MAX_QUERIES, "queries")
        for query in request.queries:
            limits.check_size(
                "question", len(query.question), limits.MAX_QUESTION_CHARACTERS, "characters"
            )
            for field, _ in query.ListFields():
                if field.name not in {"question", "positions"}:  # The second is only a hint.
                    raise Unsupported(f"model {self._name} does not support {field.name}")
