"""Loads a dataset's questions and matches each one against its table."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from askwhy.errors import InvalidInput
from askwhy_server.context.tables import read_table
from askwhy_server.datasets import Metric, read_dataset
from askwhy_server.datasets.metrics.denotations import DenotationItem, parse_items
from askwhy_server.reference_models.neural_programmer.encoding import to_token
from askwhy_server.reference_models.neural_programmer.likelihood import ProgramGraph, encode_graph
from askwhy_server.reference_models.neural_programmer.matching import Mentions, find_mentions
from askwhy_server.reference_models.neural_programmer.search import search_programs
from askwhy_server.reference_models.neural_programmer.table import IndexedTable


@dataclass(frozen=True)
class TrainingExample:
    table: IndexedTable
    mentions: Mentions
    gold_answers: tuple[str, ...]
    metric: Metric

    def find_programs(self) -> tuple[list[DenotationItem], ProgramGraph] | None:
        """Return the first gold answer that a program produces, and all of its programs."""
        for answer in map(parse_items, self.gold_answers):
            # Any selection without a match counts 0 rows, which gives no training signal.
            if edges := search_programs(self.table, self.mentions, answer, allow_zero_count=False):
                return answer, encode_graph(edges)
        return None


def load_examples(path: Path, log: Callable[[str], None]) -> list[TrainingExample]:
    """Return the usable examples of the dataset at `path`, reporting skipped rows to `log`."""
    dataset = read_dataset(path)
    tables: dict[Path, IndexedTable | InvalidInput] = {}
    examples, errors = [], [str(error) for error in dataset.problems]
    for example in dataset.examples:
        if example.table is None or not example.answers:
            errors.append(f"question {example.id}: it needs a `table` and `answers`")
            continue
        if example.table not in tables:
            try:
                tables[example.table] = IndexedTable(read_table(example.load_context().table))
            except InvalidInput as error:
                tables[example.table] = error
        if isinstance(table := tables[example.table], IndexedTable):
            mentions = find_mentions(example.question, table)
            examples.append(TrainingExample(table, mentions, example.answers, dataset.metric))
        else:
            errors.append(f"question {example.id}: {table}")
    if not examples:
        raise InvalidInput(f"{path}: no question is usable; {errors[0]}")
    if errors:
        log(f"{path}: {len(errors):,} rows skipped, such as {errors[0]}")
    return examples


def build_vocabulary(examples: Sequence[TrainingExample], min_count: int) -> list[str]:
    """Return the sorted question and column-name tokens that occur with `min_count` tables."""
    pairs = {
        (example.table, to_token(term)) for example in examples for term in example.mentions.terms
    }
    for table in {example.table for example in examples}:
        pairs |= {(table, to_token(term)) for column in table.columns for term in column.name_terms}
    table_counts = Counter(token for _, token in pairs)
    return sorted(token for token, count in table_counts.items() if count >= min_count)
