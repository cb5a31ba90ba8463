"""Greedy decoding of one sequence: when it ends, and which of its tokens are the answer.

The explained probability is the model's own, before any logits processor, of the answer's tokens
and of the stop token after them. Without the stop token it would include every longer answer with
the same beginning. It is conditioned on the reasoning and on a forced first token.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from askwhy.errors import InvalidInput
from askwhy.limits import check_size
from askwhy.v1.model_pb2 import Prediction, Target
from askwhy_server.inference.adapters.base import INVALID_TARGET
from askwhy_server.inference.adapters.generative.prompts import ReplyFormat
from askwhy_server.inference.adapters.pretrained import PretrainedFiles
from askwhy_server.inference.batch import Array
from askwhy_server.inference.messages import REASONING_TAGS, ReasoningTags

MAX_ANSWER_TOKENS = 511
MAX_REASONING_TOKENS = 4_096
# Whitespace and a forced first token may precede the opening tag of the reasoning.
_MAX_TOKENS_BEFORE_REASONING = 3
# In `Target.ids`, this separates the tokens that are given from those that are scored.
_SEPARATOR = -1
_PLAIN_REPLY = ReplyFormat()


class AnswerTokens(NamedTuple):
    given: list[int]
    scored: list[int]

    def serialize(self) -> Target:
        return Target(ids=[*self.given, _SEPARATOR, *self.scored] if self.given else self.scored)


@dataclass(frozen=True)
class DecodingRules:
    files: PretrainedFiles
    stop_token_ids: tuple[int, ...]
    """The tokens that end an answer, the most usual first."""
    max_tokens: int
    vocab_size: int
    reasoning_tags: ReasoningTags | None = None
    """The tags in the model's template or vocabulary. It may write others as plain text."""
    forced_first_id: int | None = None
    forces_last_token: bool = False
    """A logits processor replaces the last allowed token with a stop token."""
    reply_format: ReplyFormat = _PLAIN_REPLY

    def __post_init__(self) -> None:
        if not 1 <= self.max_tokens <= MAX_ANSWER_TOKENS:
            raise InvalidInput(f"max answer tokens must be from 1 to {MAX_ANSWER_TOKENS}")

    def decode_text(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self.files.tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def opens_reasoning(self, prompt_ids: Array) -> bool:
        """Whether the prompt ends with the opening tag, so that the model begins by reasoning."""
        tags = self.reasoning_tags
        tail = self.decode_text(prompt_ids[-12:].tolist(), False) if tags else ""
        return tags is not None and tail.rstrip().endswith(tags.opening)

    def parse_target(self, ids: Sequence[int]) -> AnswerTokens:
        """Validate a caller's `Target.ids`."""
        index = ids.index(_SEPARATOR) if _SEPARATOR in ids else -1
        tokens = AnswerTokens(list(ids[: max(index, 0)]), list(ids[index + 1 :]))
        is_known = all(0 <= token_id < self.vocab_size for part in tokens for token_id in part)
        if not (
            is_known and tokens.scored and len(ids) <= MAX_REASONING_TOKENS + MAX_ANSWER_TOKENS + 2
        ):
            raise InvalidInput(INVALID_TARGET)
        return tokens

    def list_tokenizations(self, answer: str, prompt_ids: Array) -> list[AnswerTokens]:
        """The ways in which the model might write `answer` after `prompt_ids`."""
        given = [] if self.forced_first_id is None else [self.forced_first_id]
        prefixes, text = ["", " "], answer.strip()
        if self.reasoning_tags and self.opens_reasoning(prompt_ids):
            given = self.files.markup_tokenizer.encode(
                self.reasoning_tags.closing, add_special_tokens=False
            ).ids
            prefixes.append("\n\n")
        bodies = [self.files.tokenize((prefix + text).rstrip()).ids for prefix in prefixes]
        bodies += self._tokenize_continuation(text)
        if self.files.config.is_encoder_decoder and not given:
            # A model tuned on `tokenizer(text_target=...)` first writes its leading tokens.
            encoding = self.files.markup_tokenizer.encode("a")
            leading = encoding.ids[: encoding.special_tokens_mask.index(0)]
            bodies += [leading + body for body in bodies]
        candidates = [(given, body) for body in bodies]
        if self.reply_format != _PLAIN_REPLY:
            markup, before, after = self.reply_format
            markup_ids = self.files.markup_tokenizer.encode(markup, add_special_tokens=False).ids
            padded = before + text + after
            padded_bodies = [self.files.tokenize(padded).ids, *self._tokenize_continuation(padded)]
            candidates += [(given or markup_ids, body) for body in padded_bodies]
        check_size("answer", max(len(body) for _, body in candidates), MAX_ANSWER_TOKENS, "tokens")
        return [
            AnswerTokens(list(condition), [*body, stop])
            for condition, body in dict.fromkeys((tuple(a), tuple(b)) for a, b in candidates)
            for stop in self.stop_token_ids
        ]

    def _tokenize_continuation(self, text: str) -> list[list[int]]:
        """The ids of `text` without the space that SentencePiece prepends, if there are such."""
        for start in ("a\n", "a"):
            start_ids, ids = (self.files.tokenize(start + suffix).ids for suffix in ("", text))
            if text and ids[: len(start_ids)] == start_ids:
                return [ids[len(start_ids) :]]
        return []

    def narrow_to_focus(self, tokens: AnswerTokens, focus: str) -> AnswerTokens:
        """Score only the tokens that overlap the first occurrence of `focus` in the answer."""
        text = self.decode_text(tokens.scored)
        if not focus.strip() or (start := text.find(focus)) < 0:
            raise InvalidInput(f"focus {focus[:80]!r} is not in the answer {text.strip()[:200]!r}")
        prefixes = [self.decode_text(tokens.scored[:n]) for n in range(len(tokens.scored) + 1)]
        first = max(n for n, prefix in enumerate(prefixes) if text[:start].startswith(prefix))
        end = next(
            n for n, prefix in enumerate(prefixes) if prefix.startswith(text[:start] + focus)
        )
        return AnswerTokens(tokens.given + tokens.scored[:first], tokens.scored[first:end])

    def build_prediction(self, tokens: AnswerTokens, log_prob: float) -> Prediction:
        has_stopped = tokens.scored[-1] in self.stop_token_ids
        return Prediction(
            answer=self.decode_text(tokens.scored[: -1 if has_stopped else None]).strip(),
            probability=math.exp(log_prob),
            log_probability=log_prob,
            truncated=not has_stopped,
            target=tokens.serialize(),
        )


@dataclass(frozen=True)
class Generation:
    """One row's progress. It is immutable, so that a failed batch can be retried."""

    rules: DecodingRules
    prompt_ids: Array
    """The tokens that logits processors see before the generated ones."""
    max_total_tokens: float = math.inf
    """How many tokens the model has positions for after the prompt."""
    logits_processors: Any = None
    ids: tuple[int, ...] = ()
    log_probs: tuple[float, ...] = ()
    answer_start: int = 0
    """The number of reasoning tokens, once the reasoning has ended."""
    is_reasoning: bool = False
    is_finished: bool = False

    @property
    def remaining_tokens(self) -> int:
        """How many more tokens may follow, a final stop token aside."""
        limit = (
            MAX_REASONING_TOKENS if self.is_reasoning else self.answer_start + self.rules.max_tokens
        )
        return int(min(limit, self.max_total_tokens)) - len(self.ids)

    def append_token(self, token_id: int, log_prob: float) -> Self:
        rules, is_stop = self.rules, token_id in self.rules.stop_token_ids
        is_forced_stop = rules.forces_last_token and self.remaining_tokens == 1 and self.ids
        if is_forced_stop or (self.remaining_tokens <= 0 and not is_stop):
            return replace(self, is_finished=True)
        ids, answer_start, is_reasoning = (*self.ids, token_id), self.answer_start, False
        may_reason = self.is_reasoning or len(self.ids) <= _MAX_TOKENS_BEFORE_REASONING
        if (may_reason or rules.reasoning_tags) and not answer_start:
            text = rules.decode_text(ids[rules.forced_first_id is not None :], False).lstrip()
            # An opening tag may take several tokens, and so may one of its characters.
            text = text.rstrip("\ufffd")
            opened = [
                t for t in REASONING_TAGS if text and t.opening.startswith(text[: len(t.opening)])
            ]
            if any(tags and tags.closing in text for tags in (rules.reasoning_tags, *opened)):
                answer_start = len(ids)
            else:
                is_reasoning = bool(opened) or rules.opens_reasoning(self.prompt_ids)
        is_forced_start = len(ids) == 1 and token_id == rules.forced_first_id
        return replace(
            self,
            ids=ids,
            log_probs=(*self.log_probs, log_prob),
            answer_start=answer_start,
            is_reasoning=is_reasoning,
            is_finished=is_stop and not is_forced_start,
        )

    def append_tokens(self, ids: Tensor, log_probs: Tensor) -> Self:
        """Append `ids` [token] until the generation is finished."""
        generation = self
        for token_id, log_prob in zip(ids.tolist(), log_probs.tolist(), strict=True):
            if not generation.is_finished:
                generation = generation.append_token(token_id, log_prob)
        return generation

    def build_prediction(self) -> Prediction:
        start = self.answer_start or int(self.rules.forced_first_id is not None)
        start = min(start, len(self.ids) - 1)
        tokens = AnswerTokens(list(self.ids[:start]), list(self.ids[start:]))
        prediction = self.rules.build_prediction(tokens, sum(self.log_probs[start:]))
        if self.is_reasoning or self.answer_start == len(self.ids):
            prediction.answer, prediction.truncated = "", True
        return prediction


def select_next_tokens(logits: Tensor) -> tuple[Tensor, Tensor]:
    """[..., vocabulary] -> the most probable token and its log probability."""
    log_probs, token_ids = logits.float().log_softmax(-1).max(-1)
    return token_ids, log_probs


def advance_generations(
    generations: Sequence[Generation], logits: Tensor, drafts: Sequence[Sequence[int]] | None = None
) -> list[Generation]:
    """Append a token to each row, and one more for each of its `drafts` tokens that was right.

    `logits` [row, 1 + draft length, vocabulary] follow the last token and each draft token.
    """
    best_ids, best_log_probs = (tensor.tolist() for tensor in select_next_tokens(logits))
    advanced = []
    for row, generation in enumerate(generations):
        for index, draft_id in enumerate([*(drafts[row] if drafts else ()), None]):
            if generation.is_finished:
                break
            token_id, log_prob = best_ids[row][index], best_log_probs[row][index]
            if generation.logits_processors:
                scores = logits[row, index].float()
                ids = (
                    torch.from_numpy(np.r_[generation.prompt_ids, generation.ids])
                    .long()
                    .to(scores.device)
                )
                token_id = int(
                    generation.logits_processors(ids[None], scores[None].clone()).argmax()
                )
                log_prob = float(scores.log_softmax(0)[token_id])
            generation = generation.append_token(token_id, log_prob)
            if token_id != draft_id:
                break
        advanced.append(generation)
    return advanced


def sum_label_log_probs(logits: Tensor, labels: Tensor, target_mask: Tensor) -> Tensor:
    """[row, token, vocabulary] -> [row, 1], over the `labels` where `target_mask` is true."""
    log_probs = logits.float().log_softmax(-1).gather(2, labels[..., None])[..., 0]
    return log_probs.masked_fill(~target_mask, 0).sum(1, keepdim=True)
