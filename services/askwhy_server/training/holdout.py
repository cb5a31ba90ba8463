"""Splits off a development set for a run without `--dev`."""

from collections.abc import Sequence

from askwhy.errors import InvalidInput

_DEV_FRACTION = 0.1


def split_by_context[Q](
    questions: Sequence[Q], digests: Sequence[str], context_name: str, max_dev_contexts: int
) -> tuple[list[Q], list[Q]]:
    """Return the training and development questions, with no context in both.

    `digests` has the content digest of each question's context. The lowest 10% of the distinct
    digests, at most `max_dev_contexts`, are held out: a sample that is independent of the seed.
    `context_name`, such as "passage", appears in the error message.
    """
    distinct_digests = sorted(set(digests))
    if len(distinct_digests) < 2:
        raise InvalidInput(
            f"all questions are about one {context_name}, so none can be held out; give --dev"
        )
    dev_count = max(1, min(max_dev_contexts, round(_DEV_FRACTION * len(distinct_digests))))
    threshold, pairs = distinct_digests[dev_count], list(zip(questions, digests, strict=True))
    train = [question for question, digest in pairs if digest >= threshold]
    return train, [question for question, digest in pairs if digest < threshold]
