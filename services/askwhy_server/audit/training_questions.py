"""Records which questions a model was trained on, so that the gate can refuse them."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from askwhy.errors import InvalidInput
from askwhy_server.context.kinds import compute_digest
from askwhy_server.datasets import Example
from askwhy_server.datasets.metrics.free_text.contains import normalize_free_text
from askwhy_server.storage.checkpoint import decode_versioned, is_checkpoint
from askwhy_server.storage.digests import compute_file_digest

KEYS_FILENAME = "askwhy-training-questions.json"
FORMAT_VERSION = 1


class _KeyFile(msgspec.Struct):
    format: int
    keys: list[str]


class _RunRecord(msgspec.Struct):
    """The part of the `training.json` of `askwhy train` that identifies its data file."""

    run: dict[str, object]


def compute_question_keys(example: Example) -> set[str]:
    """Return hashes of the question with its context, and with each of its gold answers.

    So a question is recognized in another file, also if other documents were retrieved for it.
    """
    context = example.load_context()
    values = [compute_digest(context), *map(normalize_free_text, example.answers or ())]
    texts = (json.dumps([normalize_free_text(example.question), value]) for value in values)
    return {hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts}


def serialize_question_keys(examples: Iterable[Example]) -> bytes:
    """Return the content of `KEYS_FILENAME` for a model that is trained on `examples`."""
    keys = {key for example in examples for key in compute_question_keys(example)}
    return msgspec.json.encode(_KeyFile(FORMAT_VERSION, sorted(keys)))


def describe_training_overlap(
    model_directory: Path, data_path: Path, examples: Sequence[Example]
) -> str | None:
    """Return a message if `model_directory` shows that its model was trained on `examples`."""
    keys_path, record_path = model_directory / KEYS_FILENAME, model_directory / "training.json"
    try:
        # Unlike Path.is_file() on Python 3.12, this does not raise for an overlong model name.
        if os.path.isfile(path := keys_path):  # noqa: PTH113
            stored = decode_versioned(path.read_bytes(), _KeyFile, FORMAT_VERSION, str(path))
            keys = set(stored.keys)
            if ids := [item.id for item in examples if keys & compute_question_keys(item)]:
                return (
                    f"{model_directory} was trained on {len(ids):,} of these {len(examples):,} "
                    f"questions, such as {ids[0]}"
                )
        if is_checkpoint(model_directory) and (path := record_path).is_file():
            record = msgspec.json.decode(path.read_bytes(), type=_RunRecord)
            if record.run.get("data digest") == compute_file_digest(data_path):
                return f"{model_directory} was trained on {data_path}"
    except (OSError, msgspec.DecodeError) as error:
        raise InvalidInput(f"cannot read {path}: {error}") from None
    return None
