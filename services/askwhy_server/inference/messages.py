"""The chat messages of a question, for local and remote models alike. It imports no torch."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from askwhy.errors import InvalidInput
from askwhy.v1.types_pb2 import Context
from askwhy_server.inference.config import PromptSetting

TEXT_PROMPT = "{context}\n\nAnswer in a few words, from the text above.\nQuestion: {question}"
_PLACEHOLDER = re.compile(r"(\{context\}|\{question\})")

type PromptTemplate = Sequence[tuple[str, str]]
"""Roles and contents, with placeholders."""


class ReasoningTags(NamedTuple):
    opening: str
    closing: str


REASONING_TAGS = (
    ReasoningTags("<think>", "</think>"),
    ReasoningTags("<thinking>", "</thinking>"),
    ReasoningTags("<thought>", "</thought>"),
    ReasoningTags("<reasoning>", "</reasoning>"),
    ReasoningTags("◁think▷", "◁/think▷"),
    ReasoningTags("<|START_THINKING|>", "<|END_THINKING|>"),
    ReasoningTags("<|begin_of_thought|>", "<|end_of_thought|>"),
    ReasoningTags("<|inner_prefix|>", "<|inner_suffix|>"),
    ReasoningTags("[THINK]", "[/THINK]"),
    ReasoningTags("<seed:think>", "</seed:think>"),
    ReasoningTags("<|channel>", "<channel|>"),
    ReasoningTags("<|channel|>analysis", "<|channel|>final<|message|>"),
)


class Conversation(NamedTuple):
    system: str | None = None
    history: Sequence[tuple[str, str]] = ()
    """Roles and contents."""

    @classmethod
    def from_context(cls, context: Context) -> Self:
        system = context.system if context.HasField("system") else None
        return cls(system, [(turn.role, turn.content) for turn in context.history])


class Message(NamedTuple):
    role: str
    parts: list[tuple[str, str]]
    """Each text after its origin: "{context}", "{question}", "user", or "" for the operator's."""

    @property
    def content(self) -> str:
        return "".join(text for _, text in self.parts)


def build_messages(
    template: PromptTemplate, context: str, question: str, conversation: Conversation
) -> list[Message]:
    """Fill the placeholders of `template`, and insert the system message and the history."""
    values, messages = {"{context}": context, "{question}": question}, []
    for role, content in template:
        parts = [(p, values[p]) if p in values else ("", p) for p in _PLACEHOLDER.split(content)]
        messages.append(Message(role, parts))
    question_index = next(i for i, (_, text) in enumerate(template) if "{question}" in text)
    history_index = max(question_index, int(messages[0].role == "system"))
    messages[history_index:history_index] = [
        Message(role, [("user", text)]) for role, text in conversation.history
    ]
    if conversation.system is not None:
        system_parts = (
            [("", "\n\n"), *messages.pop(0).parts] if messages[0].role == "system" else []
        )
        messages.insert(0, Message("system", [("user", conversation.system), *system_parts]))
    return messages


def parse_prompt(setting: PromptSetting) -> PromptTemplate:
    """The roles and contents of `--prompt`, which is one user message or a list of messages."""
    messages = [{"role": "user", "content": setting}] if isinstance(setting, str) else setting
    for index, message in enumerate(messages):
        if not (isinstance(message, Mapping) and isinstance(message.get("content"), str)):
            raise InvalidInput(f"prompt[{index}] must be a dictionary with 'role' and 'content'")
        if message.get("role") not in ("system", "user", "assistant"):
            raise InvalidInput(f"prompt[{index}] has the unknown role {message.get('role')!r}")
    if sum(message["content"].count("{question}") for message in messages) != 1:
        raise InvalidInput("prompt must hold {question} exactly once")
    if sum(message["content"].count("{context}") for message in messages) > 1:
        raise InvalidInput("prompt must hold {context} exactly once")
    return [(message["role"], message["content"]) for message in messages]


def has_context_placeholder(setting: PromptSetting) -> bool:
    return any("{context}" in content for _, content in parse_prompt(setting))
