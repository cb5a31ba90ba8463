"""Builds a model's prompt from a conversation, and locates the question and the context in it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from askwhy.errors import InvalidInput
from askwhy_server.inference.adapters.pretrained import PretrainedFiles
from askwhy_server.inference.batch import Array
from askwhy_server.inference.config import PromptSetting
from askwhy_server.inference.messages import (
    TEXT_PROMPT,
    Conversation,
    Message,
    build_messages,
    parse_prompt,
)

IMAGE_PROMPT = "{question}\nAnswer briefly."
# A template that prints the current date would change the model's results every day.
_TEMPLATE_OPTIONS = {"enable_thinking": False, "strftime_now": datetime(2026, 1, 1).strftime}
_MARKER = re.compile("\ufdd0(\\d+)\ufdd1")


class ReplyFormat(NamedTuple):
    """What a chat template puts around an answer, between the generation prompt and the stop."""

    markup: str = ""
    leading_space: str = ""
    trailing_space: str = ""


@dataclass(frozen=True)
class PromptTokens:
    text: str
    ids: Array
    question_slice: slice
    """The part of `ids` that overlaps the question."""
    question_offsets: list[tuple[int, int]]
    """The start and end in the question of each of those tokens."""
    context_ends: Array
    """[token]: each token's end, counted from the start of the context's text."""

    def map_sources(self, spans: Sequence[tuple[int, int]]) -> Array:
        """[token]: 1 + the index of the span that holds the token's last character, or 0."""
        order = np.argsort([start for start, _ in spans], kind="stable")
        starts, ends = np.array(spans)[order].T
        indices = np.searchsorted(starts, self.context_ends - 1, "right")
        numbers = np.r_[0, order + 1][indices]
        return np.asarray(numbers * (self.context_ends <= np.r_[0, ends][indices]))


class Prompt:
    """`renderer` is the tokenizer or processor whose chat template formats the messages."""

    def __init__(
        self, files: PretrainedFiles, renderer: Any, setting: PromptSetting, has_image: bool = False
    ) -> None:
        self._files, self._renderer, self._has_image = files, renderer, has_image
        self.has_chat_template = bool(renderer.chat_template)
        self._template_messages = parse_prompt(setting)
        self._suffix = "\nAnswer:" if setting == TEXT_PROMPT else ""
        self.template = self._render_text(
            build_messages(self._template_messages, "{context}", "{question}", Conversation())
        )

    def tokenize(
        self, context: str, question: str, conversation: Conversation | None = None
    ) -> PromptTokens:
        messages = build_messages(
            self._template_messages, context, question, conversation or Conversation()
        )
        text = self._render_text(messages)
        located = self._locate_parts(messages, text)
        tokens = self._encode_text(text, [span for origin, _, span in located if origin])
        positions = {origin: (start, span) for origin, start, span in located}
        start, span = positions["{question}"]
        overlapping = (
            i for i, (_, a, b) in enumerate(tokens) if b > span.start or a >= span.start > 0
        )
        first = last = next(overlapping, len(tokens))
        while span and last < len(tokens) and tokens[last][1] < span.stop and tokens[last][2]:
            last += 1
        offsets = [
            (max(a, span.start) - start, min(b, span.stop) - start)
            for _, a, b in tokens[first:last]
        ]
        ids, _, ends = np.array(tokens, np.int64).T
        context_start = positions.get("{context}", (0,))[0]
        return PromptTokens(text, ids.copy(), slice(first, last), offsets, ends - context_start)

    def find_reply_format(self) -> ReplyFormat:
        """A model writes its answers as its template formats them, since it was tuned on those."""
        messages = build_messages(
            self._template_messages, "{context}", "{question}", Conversation()
        )
        messages.append(Message("assistant", [("", "\ufdd00\ufdd1")]))
        try:
            text = self._render_text(messages, add_generation_prompt=False)
        except InvalidInput:  # The template rejects a final assistant message.
            return ReplyFormat()
        pattern = rf"{re.escape(self.template)}(.*?)(\s*)\ufdd00\ufdd1(\s*)"
        match = re.match(pattern, text, re.DOTALL) if self.has_chat_template else None
        return ReplyFormat(*match.groups()) if match else ReplyFormat()

    def _render_text(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        """User text is a value of the template's variables, and is never evaluated."""
        if not self.has_chat_template:
            *earlier, last = messages
            lines = [
                m.content if m.role == "system" else f"{m.role.title()}: {m.content}"
                for m in earlier
            ]
            return "\n\n".join([*lines, last.content]) + self._suffix
        chat: list[dict[str, Any]] = [{"role": m.role, "content": m.content} for m in messages]
        options: Mapping[str, Any] = _TEMPLATE_OPTIONS
        if self._renderer is not self._files.tokenizer:
            chat, options = (
                [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat],
                {},
            )
            chat[-1]["content"][:0] = [{"type": "image"}] * self._has_image
        try:
            return str(
                self._renderer.apply_chat_template(
                    chat, add_generation_prompt=add_generation_prompt, tokenize=False, **options
                )
            )
        except TemplateError as error:
            subject = (
                "a system message or history" if messages[0].role == "system" else "the history"
            )
            raise InvalidInput(
                f"the chat template of {self._files.source} rejects {subject}: {error}"
            ) from None

    def _locate_parts(self, messages: Sequence[Message], text: str) -> list[tuple[str, int, range]]:
        """Each part's origin, its offset in `text`, and its range there after any trimming.

        Rendering markers in place of the contents gives the template's text between them.
        """
        markers = [Message(m.role, [("", f"\ufdd0{i}\ufdd1")]) for i, m in enumerate(messages)]
        skeleton, cursor, located = _MARKER.split(self._render_text(markers)), 0, []
        for index in range(1, len(skeleton), 2):
            message, before, after = (
                messages[int(skeleton[index])],
                skeleton[index - 1],
                skeleton[index + 1],
            )
            cursor = max(text.find(before.strip(), cursor), cursor) + len(before.strip())
            content = message.content
            kept = (
                content
                if text.startswith(before[len(before.rstrip()) :] + content, cursor)
                else content.strip()
            )
            start = (
                text.find(kept, cursor + len(before) - len(before.rstrip()))
                if kept == content
                else text.find(kept, cursor)
            )
            if start < 0 or text[cursor:start].strip():  # The template rewrote this message.
                start, cursor = cursor, max(text.find(after.strip(), cursor), cursor)
                located.append(("user", start, range(start, cursor)))
                continue
            position, cursor = start - content.index(kept), start + len(kept)
            for origin, part in message.parts:
                first, last = (min(max(p, start), cursor) for p in (position, position + len(part)))
                located.append((origin, position, range(first, last)))
                position += len(part)
        for placeholder in {origin for m in messages for origin, _ in m.parts} & {
            "{context}",
            "{question}",
        }:
            if sum(origin == placeholder for origin, _, _ in located) != 1:
                raise InvalidInput(
                    f"the chat template of {self._files.source} drops, repeats or rewrites the "
                    f"message that holds {placeholder}"
                )
        return located

    def _encode_text(self, text: str, user_ranges: list[range]) -> list[tuple[int, int, int]]:
        """Each token's id, start and end. A control token within `user_ranges` is plain text."""
        encoding = self._files.markup_tokenizer.encode(
            text, add_special_tokens=not self.has_chat_template
        )
        tokens, control_ids = [], self._files.control_token_ids
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if (
                token_id in control_ids
                and end
                and any((start + end) // 2 in r for r in user_ranges)
            ):
                literal = self._files.tokenize(text[start:end])
                pieces = zip(literal.ids, literal.offsets, strict=True)
                tokens += [(piece_id, start + a, start + b) for piece_id, (a, b) in pieces]
            else:
                tokens.append((token_id, start, end))
        return tokens
