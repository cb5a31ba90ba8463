"""The body of a chat completion, and the rules for whether it holds an answer."""

from msgspec import Struct

from askwhy.errors import ModelFailed
from askwhy_server.inference.messages import REASONING_TAGS

FILTERED_MESSAGE = "the endpoint filtered the reply, or the model refused to answer"
# The API's own is "stop". Compatible servers use the others for a reply that ended by itself.
_COMPLETE_REASONS = {"stop", "eos", "eos_token", "end_turn", "stop_sequence", None}


class _Message(Struct):
    content: str | None = None
    refusal: str | None = None


class _Choice(Struct):
    message: _Message | None = None
    finish_reason: str | None = None


class TokenCounts(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class ChatReply(Struct):
    """The fields that are used. The `openai` package's own types are not validated."""

    choices: list[_Choice]
    model: str | None = None
    usage: TokenCounts | None = None

    def parse_answer(self) -> str:
        """Return the reply's text after any reasoning, which is "" for an empty reply.

        Raises `ModelFailed` if the reply was filtered or cut off.
        """
        choice = self.choices[0] if self.choices else _Choice()
        message = choice.message or _Message()
        if choice.finish_reason == "content_filter" or message.refusal:
            raise ModelFailed(FILTERED_MESSAGE)
        if choice.finish_reason == "length":
            raise ModelFailed("the reply was cut off at the token limit; raise --max-answer-tokens")
        if choice.finish_reason not in _COMPLETE_REASONS:
            raise ModelFailed("the reply is incomplete: its finish_reason is not 'stop'")
        return _remove_reasoning((message.content or "").strip())


def _remove_reasoning(text: str) -> str:
    """The opening tag may be absent, because some chat templates end the prompt with it."""
    for tags in REASONING_TAGS:
        if tags.closing in text:
            return text.partition(tags.closing)[2].strip()
    return "" if text.startswith(tuple(tags.opening for tags in REASONING_TAGS)) else text
