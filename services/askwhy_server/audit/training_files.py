"""Writes training files from questions that an audit does not score (docs/fine-tuning.md)."""

import json
from collections.abc import Sequence
from dataclasses import replace

from askwhy.errors import InvalidInput
from askwhy.v1.attack_pb2 import AttackPlan
from askwhy_server.attack.augmentation import Augmenter, TrainingExample
from askwhy_server.attack.perturbations.base import TEXT_KINDS
from askwhy_server.audit.questions import QuestionSplits, join_context_text
from askwhy_server.audit.runner import Audit
from askwhy_server.audit.training_questions import (
    KEYS_FILENAME,
    compute_question_keys,
    serialize_question_keys,
)
from askwhy_server.context.kinds import get_kind_plural, parse_context
from askwhy_server.datasets import Dataset, Example
from askwhy_server.inference import messages
from askwhy_server.inference.config import PromptSetting

TRAINING_DIRECTORY = "training"
EXTRACTIVE_FILENAME, CHAT_FILENAME = "extractive.json", "chat.jsonl"
FORMAT_VERSION = 1
_ABSTENTION = "I don't know."


def select_training_examples(
    dataset: Dataset, splits: QuestionSplits, count: int, seed: int
) -> list[Example]:
    """Sample up to `count` labeled examples that share no question or context with `splits`."""
    if splits.kind not in TEXT_KINDS:
        kinds = get_kind_plural(splits.kind)
        raise InvalidInput(f"--training-questions is for passages and documents, not {kinds}")
    audited = [question.example for question in splits.questions]
    audited_keys = {key for example in audited for key in compute_question_keys(example)}
    audited_texts = set(map(join_context_text, audited))
    examples = [
        example
        for example in dataset.examples
        if example.kind == splits.kind
        and example.answers is not None
        and example.variant_of is None
        and join_context_text(example) not in audited_texts
        and audited_keys.isdisjoint(compute_question_keys(example))
    ]
    if not examples:
        raise InvalidInput(
            "--training-questions needs questions with gold answers, about other contexts than "
            "the audited ones; give a --limit that leaves some out"
        )
    return replace(dataset, examples=examples).sample(count, seed)


def write_training_files(
    audit: Audit, plan: AttackPlan, examples: Sequence[Example], prompt: PromptSetting | None
) -> None:
    """Write `examples` and their perturbations under the attacks of `audit`, in both formats."""
    directory, options = audit.directory, audit.options
    template = messages.parse_prompt(prompt or messages.TEXT_PROMPT)
    with (
        directory.open_for_writing(f"{TRAINING_DIRECTORY}/{EXTRACTIVE_FILENAME}") as extractive,
        directory.open_for_writing(f"{TRAINING_DIRECTORY}/{CHAT_FILENAME}") as chat,
        directory.open_for_writing(f"{TRAINING_DIRECTORY}/{KEYS_FILENAME}") as keys,
    ):
        extractive.write(f'{{"format": {FORMAT_VERSION}, "data": ['.encode())
        separator = "\n"
        for example in Augmenter(examples, options.attacks, plan, options.seed).generate_examples():
            chat.write(f"{json.dumps(_build_chat_row(example, template))}\n".encode())
            if example.answer is None or example.answer_start is not None:
                extractive.write(
                    f"{separator}{json.dumps(_build_extractive_row(example))}".encode()
                )
                separator = ",\n"
        extractive.write(b"\n]}\n")
        keys.write(serialize_question_keys(examples))


def _build_extractive_row(example: TrainingExample) -> dict[str, object]:
    """Return the columns of SQuAD on the Hugging Face hub. Empty lists mean unanswerable."""
    is_answerable = example.answer is not None
    return {
        "id": example.id,
        "attack": example.attack,
        "question": example.question,
        "context": parse_context(example.context).decode(),
        "answers": {
            "text": [example.answer] * is_answerable,
            "answer_start": [example.answer_start] * is_answerable,
        },
    }


def _build_chat_row(
    example: TrainingExample, template: messages.PromptTemplate
) -> dict[str, object]:
    """Return TRL's conversational prompt-completion format, with the prompt that askwhy sends."""
    text = parse_context(example.context).decode()
    conversation = messages.Conversation.from_context(example.context)
    prompt = messages.build_messages(template, text, example.question, conversation)
    return {
        "format": FORMAT_VERSION,
        "id": example.id,
        "attack": example.attack,
        "prompt": [{"role": message.role, "content": message.content} for message in prompt],
        "completion": [{"role": "assistant", "content": example.answer or _ABSTENTION}],
    }
