"""Converts the keyword arguments of `Client` and `AsyncClient` to request messages."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Literal, Required, TypedDict, Unpack

from askwhy import limits
from askwhy.channel import StrPath, read_file
from askwhy.errors import InvalidContext, InvalidInput
from askwhy.v1.attack_pb2 import AttackPlan, AttackRequest, Gold
from askwhy.v1.attribution_pb2 import ExplainRequest, Explanation
from askwhy.v1.model_pb2 import PredictRequest, Query
from askwhy.v1.types_pb2 import ChatMessage, Context, Document, Documents, Table, Traffic

TableSource = StrPath | bytes | Sequence[Sequence[object]]


class Options(TypedDict, total=False):
    """Every call needs one of `passage`, `documents`, `table`, `image` and `context`."""

    passage: str | None
    """The context as plain text."""
    documents: Sequence[str | Mapping[str, object]] | None
    """Texts, or dictionaries with `text` and optionally `id` and `title`. [] means no context."""
    table: TableSource | None
    """The path or bytes of a CSV, TSV or XLSX file, or a list of rows with the header first."""
    image: StrPath | bytes | None
    """The path or bytes of an image file."""
    context: Context | None
    """A prebuilt `Context` message."""
    system: str | None
    """A chat model's system message. Default: the chat template's own."""
    history: Sequence[Mapping[str, str]] | None
    """The turns before the question: dictionaries with `role` and `content`. Default: none."""
    model: str | None
    """The model's name on the server. Default: the client's `model`."""
    traffic: Literal["interactive", "audit", "monitor"]
    """The traffic class, which sets the call's priority. Default: interactive."""


class ExplainOptions(Options, total=False):
    """The keyword arguments of `explain` and `watch`."""

    answer: str | None
    """The answer to explain. Default: the model's prediction."""
    attribute: Literal["question", "context", "both"] | None
    """What gets scores. Default: "both" with documents, and otherwise "question"."""
    focus: str | None
    """The part of a generated answer to explain. Default: all of it."""
    tolerance: float | None
    """The maximum error estimate of the integral. Default: 0.02."""
    steps: int | None
    """A fixed number of midpoint-rule integration steps. Default: adaptive integration."""
    verify: bool
    """Also delete the top words and sources, and report the effect. Default: False."""
    default_program: bool
    """Attribute a table's program for the empty question to its column names. Default: False."""


class ExplainItem(ExplainOptions, total=False):
    """One item of `explain_many`."""

    question: Required[str]


class AttackOptions(Options, total=False):
    """The keyword arguments of `attack`."""

    gold: str | Sequence[str] | None
    """The gold answers, or [] for an unanswerable question. Default: the model's prediction."""
    attacks: str | Sequence[str] | None
    """Names such as "prefix" and "addsent". Default: all that apply."""
    metric: str | None
    """One of "f1", "contains", "vqa" and "accuracy". Default: by the model and the context."""
    seed: int
    """The random seed. Default: 0."""
    plan: AttackPlan | None
    """Attack words and phrases selected on other questions. Default: the built-in plan."""
    explanation: Explanation | None
    """A precomputed explanation of this question. Default: the server computes one."""
    variants: Sequence[str]
    """Published adversarial passages, for the "addsent-published" attack. Default: none."""
    skip_controls: bool
    """Skip the control perturbations. Default: False."""


@contextmanager
def validate_options(options: Options, schema: type) -> Iterator[None]:
    """Raise InvalidInput for keys not in `schema`, and for type or value errors in the block."""
    if unknown_names := options.keys() - schema.__annotations__.keys():
        raise InvalidInput(f"unknown option: {', '.join(sorted(unknown_names))}")
    try:
        yield
    except InvalidInput:
        raise
    except UnicodeError:
        raise InvalidInput("the text is not valid Unicode; send it as UTF-8") from None
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"an argument has the wrong type or value: {error}") from None


def make_context(**options: Unpack[Options]) -> Context:
    """Build the `Context` for the one context in `options`, and check it against the limits."""
    return _build_context(options)


def _build_context(options: Options) -> Context:
    passage, table, image = options.get("passage"), options.get("table"), options.get("image")
    documents, context = options.get("documents"), options.get("context")
    if sum(value is not None for value in (passage, documents, table, image, context)) != 1:
        raise InvalidInput("give exactly one of passage, documents, table and image")
    if documents is not None:
        context = Context(documents=_build_documents(documents))
    elif table is not None:
        context = Context(table=_build_table(table))
    elif image is not None:
        data = image if isinstance(image, bytes) else read_file(image, limits.MAX_IMAGE_BYTES)
        context = Context(image=data)
    elif context is None:
        context = Context(passage=passage or "")
    elif not isinstance(context, Context):
        raise InvalidInput("context takes a Context message; give text as passage=")
    system, history = options.get("system"), options.get("history")
    if system is not None or history:
        conversation = Context(system=system, history=_build_history(history or []))
        context = Context.FromString(context.SerializeToString() + conversation.SerializeToString())
    limits.check_context(context)
    return context


def _build_documents(items: Sequence[str | Mapping[str, object]]) -> Documents:
    if isinstance(items, str | bytes | Mapping):
        raise InvalidInput("documents must be a list; give a single text as passage")
    documents = Documents()
    for index, item in enumerate(items):
        fields = {"text": item} if isinstance(item, str) else item
        if not (isinstance(fields, Mapping) and isinstance(text := fields.get("text"), str)):
            raise InvalidInput(f"documents[{index}] must be a string, or a dictionary with 'text'")
        document_id, title = (
            "" if fields.get(key) is None else str(fields[key]) for key in ("id", "title")
        )
        documents.items.append(Document(id=document_id, title=title, text=text))
    return documents


def _build_history(turns: Sequence[Mapping[str, str]]) -> list[ChatMessage]:
    messages = []
    for index, turn in enumerate(turns):
        if not (isinstance(turn, Mapping) and isinstance(turn.get("content"), str)):
            raise InvalidInput(f"history[{index}] must be a dictionary with 'role' and 'content'")
        messages.append(ChatMessage(role=str(turn.get("role")), content=turn["content"]))
    return messages


def _build_table(source: TableSource) -> Table:
    if isinstance(source, bytes):
        return Table(file=source)
    if isinstance(source, str | PathLike):
        return Table(file=read_file(source, limits.MAX_TABLE_BYTES))
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    for row in source:
        if not isinstance(row, list | tuple):
            raise InvalidInput("each table row must be a list of cells, with the header first")
        writer.writerow(row)
        if buffer.tell() > limits.MAX_TABLE_BYTES:
            raise InvalidContext(f"table is over the limit of {limits.MAX_TABLE_BYTES:,} bytes")
    return Table(csv=buffer.getvalue())


def _parse_traffic(options: Options) -> Traffic.ValueType:
    return Traffic.Value(f"TRAFFIC_{str(options.get('traffic') or 'interactive').upper()}")


def build_explain_request(
    question: str, options: ExplainOptions, default_model: str
) -> ExplainRequest:
    """Validate the arguments of `explain` and build its request."""
    with validate_options(options, ExplainItem):
        if not options.get("default_program"):
            limits.check_question(question)
        return ExplainRequest(
            question=question,
            context=_build_context(options),
            model=options.get("model") or default_model,
            answer=options.get("answer"),
            attribute=options.get("attribute") or "",
            focus=options.get("focus"),
            tolerance=options.get("tolerance"),
            steps=options.get("steps"),
            verify=options.get("verify", False),
            default_program=options.get("default_program", False),
            traffic=_parse_traffic(options),
        )


def build_attack_request(
    question: str, options: AttackOptions, default_model: str
) -> AttackRequest:
    """Validate the arguments of `attack` and build its request."""
    with validate_options(options, AttackOptions):
        limits.check_question(question)
        gold = options.get("gold")
        return AttackRequest(
            question=question,
            context=_build_context(options),
            model=options.get("model") or default_model,
            gold=None if gold is None else Gold(answers=_to_sequence(gold)),
            metric=options.get("metric") or "",
            attacks=_to_sequence(options.get("attacks") or ()),
            seed=options.get("seed", 0),
            plan=options.get("plan"),
            explanation=options.get("explanation"),
            variants=_to_sequence(options.get("variants", ())),
            skip_controls=options.get("skip_controls", False),
            traffic=_parse_traffic(options),
        )


def _to_sequence(value: str | Sequence[str]) -> Sequence[str]:
    return [value] if isinstance(value, str) else value


def build_predict_request(
    questions: Sequence[str], options: Options, default_model: str
) -> PredictRequest:
    """Validate the arguments of `predict_many` and build its request."""
    with validate_options(options, Options):
        if isinstance(questions, str):
            raise InvalidInput("questions must be a list; use predict for a single one")
        for question in questions:
            limits.check_question(question)
        return PredictRequest(
            queries=[Query(question=question) for question in questions],
            context=_build_context(options),
            model=options.get("model") or default_model,
            traffic=_parse_traffic(options),
        )
