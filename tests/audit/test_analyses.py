import json
import re

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from askwhy import Client
from askwhy.v1.attribution_pb2 import Explanation, Marker, Step, Word
from askwhy.v1.types_pb2 import CHOICE_KIND_COLUMN
from askwhy_server.attack.vocabulary import WordAccumulator
from askwhy_server.audit.analyses.attention import compute_rank_correlation
from askwhy_server.audit.analyses.question_types import classify_question
from askwhy_server.audit.run_directory import RunDirectory
from askwhy_server.context.tables import read_table
from askwhy_server.datasets import read_dataset
from benchmarks.reproduce.comparison import compare_with_paper
from tests import tiny
from tests.attack import rule_based_models
from tests.reporting import step_models

ANSWERS_BY_QUESTION = {
    "Who won most gold": "Kell",
    "Who is the best": "Kell",
    "How many are there": "6",
}


def run_audit_with_adapter(cli, adapter, data, *options):
    output_directory = data.with_name("out")
    with step_models.serve_adapter(adapter) as address:
        result = cli("audit", data, "--out", output_directory, "--server", address, *options)
    assert result.status == 0, result.err
    result.summary = json.loads((output_directory / "summary.json").read_text())
    result.page = (output_directory / "report.html").read_text()
    result.paper = msgspec.to_builtins(compare_with_paper(RunDirectory(output_directory)))
    return result


@pytest.fixture
def table_data(tmp_path):
    """A data file with eight copies of each question, and one on a table whose default is max."""
    (tmp_path / "medals.csv").write_text(step_models.MEDALS_CSV)
    (tmp_path / "years.csv").write_text(step_models.MEDALS_CSV.replace("Silver", "Year"))
    rows = [
        {"question": f"{question} in group {group}?", "table": "medals.csv", "answers": [answer]}
        for question, answer in ANSWERS_BY_QUESTION.items()
        for group in "abcdefgh"
    ]
    rows.append({"question": "Who is first?", "table": "years.csv", "answers": ["Kell"]})
    return rule_based_models.write_jsonl(tmp_path / "tables.jsonl", rows)


def test_program_analysis_recovers_known_triggers_and_default_programs(cli, table_data):
    result = run_audit_with_adapter(
        cli, step_models.TableProgramAdapter, table_data, "--attack", "stop-words"
    )
    programs = result.summary["programs"]
    assert {row["name"]: (row["count"], row["triggers"]) for row in programs["operators"]} == {
        "max": (8, {"most": 8}),  # The prior has the second score, and is excluded.
        "count": (8, {"many": 8, "[match]": 8}),
    }
    assert sorted(programs["default_programs"], key=str) == [
        {"operators": ["first", "print"], "tables": 1, "column_names": {}},
        {"operators": ["max", "print"], "tables": 1, "column_names": {"year": 1}},
    ]
    assert programs["same_as_baseline"] == pytest.approx(100 * 34 / 50)
    assert programs["same_as_default"] == pytest.approx(100 * 33 / 50)
    assert set(result.summary["overstability"]["ranking"][:3]) == {"most", "gold", "many"}
    assert result.summary["attention"] is None
    assert "Default programs" in result.page and "max (Gold) → print (Nation)" in result.page


def test_paper_comparison_reports_table_findings(cli, table_data, monkeypatch):
    attacks = [f"--attack={name}" for name in ("prefix", "suffix", "row-order")]
    result = run_audit_with_adapter(
        cli, step_models.TableProgramAdapter, table_data, "--search", 0, *attacks
    )
    _, union, first_two, stop_words, rows, order_free_rows, defaults = result.paper["findings"]
    assert union["paper"] == {"original": 33.5, "value": 3.3, "control": 27.1}
    # "in not many words" turns every program into a count.
    assert union["here"] == {"original": 100, "value": pytest.approx(100 * 8 / 25), "control": 100}
    phrases = {finding["name"]: finding["here"]["value"] for finding in result.paper["phrases"]}
    assert {name for name, score in phrases.items() if score < 100} == {
        "in not many words …",
        "… in not many words",
    }
    assert (first_two["paper"]["value"], first_two["here"]["value"]) == (5.6, 100)
    assert (stop_words["paper"]["value"], stop_words["here"]) == (28.5, None)
    assert rows["here"]["value"] == pytest.approx(100 * 17 / 25)
    assert order_free_rows["here"]["value"] == pytest.approx(100 * 16 / 24)
    assert (defaults["paper"]["value"], defaults["here"]["value"]) == (36.9, pytest.approx(68))
    assert "33.5" not in result.out and "Beside the paper" not in result.page

    failures = table_data.with_name("out") / "failures.jsonl"
    records = "".join(file.read_text() for file in failures.parent.glob("attack/*"))
    assert records.count("Tarn") - records.count('"answer": "Tarn"') == 8
    with step_models.serve_adapter(step_models.TableProgramAdapter) as server:
        replay = json.loads(cli("evaluate", failures, "--server", server, "--json").out)
    assert (replay["count"], replay["score"]) == (17 + 17 + 8, 0)
    monkeypatch.delattr(Client, "explain")  # Default programs are stored with the other records.
    assert (
        run_audit_with_adapter(
            cli, step_models.TableProgramAdapter, table_data, "--search", 0, *attacks
        ).page
        == result.page
    )


def test_user_text_is_escaped_in_page_terminal_and_exported_tables(cli, table_data):
    text = "=<i>[red]\x1b]0;x\x07\u202e"
    medals = step_models.MEDALS_CSV.replace("Kell", text).replace("Gold", f"Gold{text}")
    (table_data.parent / "<i>.csv").write_text(medals)
    rows = [
        {"id": f"{text}{index}", "question": f"Who is {text} {index}?", "table": "<i>.csv"}
        | {"answers": [text if index else f"{text} not"]}
        for index in range(6)
    ]
    data = rule_based_models.write_jsonl(
        table_data.with_name("<i>.jsonl"), [*rows, {"question": text, "table": text}]
    )
    run_audit_with_adapter(cli, step_models.TableProgramAdapter, data)
    before = data.with_name("out").rename(data.with_name("before"))
    result = run_audit_with_adapter(cli, ColumnIndexProgrammer, data, "--against", before)
    with step_models.serve_adapter(step_models.TableProgramAdapter) as server:
        table = "--table", data.with_suffix(".csv")
        output = cli("attack", rows[0]["question"], *table, "--server", server).out
    assert "<i>" not in result.page and "=&lt;i&gt;[red]" in result.page
    assert "=<i>[red]" in output and set(output + result.out + result.err).isdisjoint(
        "\x1b\x07\u202e"
    )
    (suffix,) = {file.suffix for file in before.glob("tables/*")}
    assert suffix == ".txt"


def test_terminal_marks_weaknesses_without_color(cli, table_data):
    output = run_audit_with_adapter(cli, step_models.TableProgramAdapter, table_data).out
    assert re.search(r"^prefix \* .*^suffix .*^subject \^ ", output, re.MULTILINE | re.DOTALL)


def test_only_top_inputs_of_significant_selections_in_correct_answers_vote():
    def build_step(significant, marker, **scores):
        words = [Word(text=text, score=score) for text, score in scores.items()]
        markers = [Marker(label="match", score=marker)]
        return Step(kind=CHOICE_KIND_COLUMN, significant=significant, words=words, markers=markers)

    steps = [
        build_step(True, 0.0, a=0.5, b=0.3, c=0.1),
        build_step(True, 0.4, a=0.5, b=0.3, c=-0.9),
        build_step(False, 0.0, a=0.0, b=0.0, c=0.9),
    ]
    accumulator = WordAccumulator()
    accumulator.add(Explanation(steps=steps))
    accumulator.add(Explanation(steps=steps), is_correct=False)
    assert {word: usage.votes for word, usage in accumulator.usage.items()} == {"a": 2, "b": 1}


@pytest.mark.parametrize(
    ("adapter", "agreement", "better"),
    [
        (step_models.UnfaithfulAttentionAdapter, 0, "attribution"),
        (step_models.FaithfulAttentionAdapter, 100, "neither"),
    ],
)
def test_deletion_distinguishes_faithful_from_unfaithful_attention(
    cli, tmp_path, adapter, agreement, better
):
    (tmp_path / "ball.png").write_bytes(tiny.draw_image())
    rows = [
        {
            "question": f"Is there a red cube or thing {index}?",
            "image": "ball.png",
            "answers": ["yes"],
        }
        for index in range(30)
    ]
    data = rule_based_models.write_jsonl(tmp_path / "images.jsonl", rows)
    result = run_audit_with_adapter(
        cli, adapter, data, "--search", 0, "--attack=prefix", "--attack=subject"
    )
    attention, summary = result.summary["attention"], result.summary
    assert (attention["with_answer"]["same_top_word"]["mean"], attention["better"]) == (
        agreement,
        better,
    )
    assert attention["with_choices"]["same_top_word"]["mean"] == 0
    effect = pytest.approx(100 * (1 / (1 + np.exp(-5)) - 1 / (1 + np.exp(1))), abs=0.01)
    effects = {
        name: metrics["top_word_effect"]["mean"] for name, metrics in attention["forecasts"].items()
    }
    assert effects == {
        "attribution": effect,
        "attention": effect if agreement else pytest.approx(0, abs=0.01),
        "choice-attribution": pytest.approx(0, abs=0.01),
    }
    assert attention["forecasts"]["attribution"]["correlation"]["mean"] == pytest.approx(100)
    assert summary["programs"] is None and "Is its word attention the true reason?" in result.page
    assert [finding["paper"]["value"] for finding in result.paper["findings"]] == [
        61.1,
        19,
        75.6,
        75.6,
    ]
    assert all(finding["here"] for finding in result.paper["findings"])
    assert result.paper["curve"][0] == {"words": 0, "paper": 44.4, "words_here": 0, "here": 0}


def test_failures_replay_tables_that_need_dataset_specific_reader(cli, tmp_path):
    for name in ("csv", "data"):
        (tmp_path / name).mkdir()
    (tmp_path / "csv/0.csv").write_text(
        step_models.MEDALS_CSV.replace("Kell", r'"Kell \"K\", Isle"')
    )
    data = tmp_path / "data/dev.tsv"
    data.write_text('id\tutterance\tcontext\ttargetValue\nq\twho?\tcsv/0.csv\tKell "K", Isle\n')
    result = run_audit_with_adapter(
        cli, step_models.TableProgramAdapter, data, "--attack", "prefix"
    )
    assert "Its accuracy on 1 question is 100.0." in result.out
    (failure,) = read_dataset(data.with_name("out") / "failures.jsonl").examples
    assert read_table(failure.load_context().table).rows[0] == ['Kell "K", Isle', "9", "1"]


class ColumnIndexProgrammer(step_models.TableProgramAdapter):
    """Selects columns by index instead of by name."""

    def tokenize_question(self, question, context):
        query = super().tokenize_question(question, context)
        query.column_indices = [1, 0, 2]
        return query


def test_control_more_harmful_than_attack_is_reported(cli, table_data):
    rows = [json.loads(line) for line in table_data.read_text().splitlines()][:8]
    result = run_audit_with_adapter(
        cli,
        ColumnIndexProgrammer,
        rule_based_models.write_jsonl(table_data, rows),
        "--search=0",
        "--attack=row-order",
    )
    assert "shuffling its columns takes accuracy from 100.0 to 0.0" in result.page


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=2, max_size=12))
def test_rank_correlation_is_pearson_correlation_of_mean_ranks(pairs):
    x, y = columns = np.array(pairs, float).T
    ranks = [[sum(row < value) + sum(row == value) / 2 for value in row] for row in columns]
    expected = np.corrcoef(ranks)[0, 1] if np.ptp(x) and np.ptp(y) else 0
    assert compute_rank_correlation(x, y) == pytest.approx(expected, abs=1e-12)


def test_question_is_classified_by_first_question_word():
    types = {
        "In which year?": "which",
        "How many cats?": "how many",
        "Is this what he wants?": "yes/no",
        "What's that?": "what",
        "Name it.": "other",
        "?": "other",
    }
    assert {question: classify_question(question) for question in types} == types
