"""One adapter on one backend: preprocesses requests into rows, and executes batches of rows."""

import hashlib
import json
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from askwhy import limits
from askwhy.errors import ContextNeeded, InvalidInput, Unsupported
from askwhy.v1.model_pb2 import (
    Capabilities,
    GradientsRequest,
    Prediction,
    PredictRequest,
    PredictResponse,
    Query,
)
from askwhy.v1.types_pb2 import Context
from askwhy_server.context import probes
from askwhy_server.context.base import Kind
from askwhy_server.context.kinds import get_kind_plural, parse_context
from askwhy_server.inference.adapters.base import Adapter, PreprocessedContext, TokenizedQuery
from askwhy_server.inference.backends.base import Backend
from askwhy_server.inference.backends.onednn import allow_rounded_backward
from askwhy_server.inference.batch import (
    AnyBatch,
    ContextGroups,
    Operation,
    Row,
    SharedContext,
    collate_rows,
    split_rows,
)
from askwhy_server.inference.context_cache import ContextCache, count_tensor_bytes
from askwhy_server.inference.network import PathInputs, compute_gradients
from askwhy_server.inference.prepared_requests import (
    PreparedGradients,
    PreparedPath,
    PreparedPrediction,
    PreparedQuery,
    PreparedRequest,
)
from askwhy_server.logs import log

CONTEXT_CACHE_BYTES = 128 * 2**20
GRADIENT_ROW_CACHE_BYTES = 16 * 2**20
MAX_ROWS = 16_384


class ModelRunner:
    """Any thread may preprocess. Only the worker's thread may execute, once the model is served."""

    def __init__(self, name: str, adapter: Adapter[Any], backend: Backend) -> None:
        self.name, self.adapter, self.backend = name, adapter, backend
        self.device_warning: str | None = None
        self._contexts = ContextCache[PreprocessedContext](CONTEXT_CACHE_BYTES)
        self._encodings = ContextCache[object](backend.batch_limits.encoding_cache_bytes)
        self._gradient_rows = ContextCache[Row](GRADIENT_ROW_CACHE_BYTES)
        # An export has only the graphs, and the input shapes, that the probes use.
        self._batches_contexts = adapter.batches_contexts and not backend.is_exported
        self.capabilities = Capabilities(
            gradients=True,
            answer_scoring=True,
            generative=adapter.is_generative,
            source_gradients=adapter.has_source_gradients and not backend.is_exported,
            reference=adapter.has_reference and not backend.is_exported,
        )
        adapter.calibrate_model(self)
        identity = adapter.get_identity(), adapter.baseline, backend.weights_digest, backend.runtime
        serialized = json.dumps(identity, sort_keys=True).encode()
        self.fingerprint = hashlib.sha256(serialized).hexdigest()[:24]

    def check_kind(self, kind: Kind) -> None:
        if kind and kind not in self.adapter.kinds:
            supported = " and ".join(map(get_kind_plural, self.adapter.kinds))
            raise InvalidInput(f"{self.name} reads {supported}, not {get_kind_plural(kind)}")

    def preprocess_prediction(self, request: PredictRequest) -> PreparedRequest[PredictResponse]:
        digest, context = self._preprocess_context(request.context)
        if not request.queries:
            raise InvalidInput("queries is empty")
        limits.check_size("the request", len(request.queries), limits.MAX_QUERIES, "queries")
        questions = {query.question for query in request.queries}
        tokenized = {question: self._tokenize(question, context) for question in questions}
        keys = [query.SerializeToString() for query in request.queries]
        rows: list[Row] = []
        prepared = {}
        for key, query in dict(zip(keys, request.queries, strict=True)).items():
            answer = query.answer if query.HasField("answer") else None
            limits.check_size(
                "answer", len(query.answer), limits.MAX_ANSWER_CHARACTERS, "characters"
            )
            new_rows, target = self._build_query_rows(query, answer, tokenized[query.question])
            row_slice = slice(len(rows), len(rows) + len(new_rows))
            prepared[key] = PreparedQuery(tokenized[query.question], answer, row_slice, target)
            rows += [replace(row, alpha=0.0) for row in new_rows] if query.baseline else new_rows
            limits.check_size("the request", len(rows), MAX_ROWS, "windows over all its queries")
        prediction = PreparedPrediction(rows, [prepared[key] for key in keys], digest)
        if self._can_share_passes(request, rows):
            return PreparedPath(prediction, request.queries[0].positions)
        return prediction

    def preprocess_gradients(self, request: GradientsRequest) -> PreparedGradients:
        digest, context = self._preprocess_context(request.context)
        alphas, target = request.positions, list(request.target.ids)
        limits.check_size("the request", len(alphas), limits.MAX_STEPS + 2, "positions")
        if not alphas or not all(0 <= alpha <= 1 for alpha in alphas):
            raise InvalidInput("positions must hold at least one number, each from 0 to 1")
        if request.sources:
            self._check_capability(self.capabilities.source_gradients, "sources")
            source_limit = limits.MAX_SOURCES + limits.MAX_DOCUMENTS  # Titles are sources too.
            limits.check_size("the request", len(request.sources), source_limit, "sources")
            query = self._tokenize(request.question, context)
            source_row = query.build_source_row(target, request.sources)
            return PreparedGradients(
                replace(source_row, is_approximate=request.approximate), alphas, digest
            )
        # Every refinement round of an integral needs the same row.
        key = digest, request.question, *target
        if (row := self._gradient_rows.get(key)) is None:
            row = self._tokenize(request.question, context).build_gradient_row(target)
            self._gradient_rows.put(key, row, context.nbytes + count_tensor_bytes(row.inputs))
        return PreparedGradients(replace(row, is_approximate=request.approximate), alphas, digest)

    def get_batch_key(self, row: Row) -> Hashable:
        """Rows with equal keys may share a batch."""
        context_key = None if self._batches_contexts else _get_context_key(row)
        return row.operation, context_key, row.batch_group, row.is_approximate

    def execute(self, rows: Sequence[Row]) -> Sequence[Any]:
        """Run `rows`, which have equal batch keys, as one batch.

        Returns one output a row. For an unfinished generation, that is the row of its next step.
        """
        order = sorted(range(len(rows)), key=lambda index: _get_context_key(rows[index]))
        outputs = self._execute_sorted([rows[index] for index in order])
        return [
            output for _, output in sorted(zip(order, outputs, strict=True), key=lambda p: p[0])
        ]

    def execute_sync(self, rows: Sequence[Row]) -> list[Any]:
        """Execute `rows`, whose batch keys may differ, on the calling thread, before serving."""
        outputs: list[Any] = list(rows)
        while pending := [index for index, output in enumerate(outputs) if isinstance(output, Row)]:
            batch_key = self.get_batch_key(outputs[pending[0]])
            indices = [i for i in pending if self.get_batch_key(outputs[i]) == batch_key]
            for index, output in zip(
                indices, self.execute([outputs[i] for i in indices]), strict=True
            ):
                outputs[index] = output
        return outputs

    def run_sync[Response](self, request: PreparedRequest[Response]) -> Response:
        return request.postprocess(self.execute_sync(request.rows))

    def predict_sync(self, context: Context, queries: Sequence[Query]) -> list[Prediction]:
        request = self.preprocess_prediction(PredictRequest(context=context, queries=queries))
        return list(self.run_sync(request).predictions)

    def warm_up(self) -> None:
        """Run one prediction and one gradient, which also shows whether the model runs at all."""
        context, (question, *_) = probes.create_example(self.adapter.kinds[0])
        try:
            (prediction,) = self.predict_sync(context, [Query(question=question)])
            request = GradientsRequest(
                context=context, question=question, target=prediction.target, positions=[0.5]
            )
            self.run_sync(self.preprocess_gradients(request))
        except Exception as error:
            if self.adapter.accepts_probes:
                raise
            log.warning("no warm-up", model=self.name, type=type(error).__name__)

    def _can_share_passes(self, request: PredictRequest, rows: Sequence[Row]) -> bool:
        """Whether `request` is one row and its baseline, with positions that can share a batch."""
        first, *others = request.queries
        alphas, limit = list(first.positions), self.backend.batch_limits.max_batch_tokens
        return (
            alphas[:1] + alphas[-1:] == [0, 1]
            and all(0 <= alpha <= 1 for alpha in alphas)
            and self.adapter.path_graph is not None
            # Without a shared context, many rows gain more from joining other requests' batches.
            and (
                len(alphas) == 2
                or (rows[0].context is not None and len(alphas) * rows[0].token_count <= limit)
            )
            and not self.backend.is_exported
            and others == [Query(question=first.question, baseline=True)]
            and [(row.operation, row.alpha) for row in rows]
            == [(Operation.PREDICT, 1), (Operation.PREDICT, 0)]
        )

    def _build_query_rows(
        self, query: Query, answer: str | None, tokenized: TokenizedQuery
    ) -> tuple[list[Row], list[int] | None]:
        """The rows, and the target if they score one."""
        if query.reference:
            self._check_capability(self.capabilities.reference, "reference")
            return [tokenized.build_reference_row()], None
        if not query.HasField("target"):
            return tokenized.build_prediction_rows(answer), None
        self._check_capability(self.capabilities.generative, "target")
        target = list(query.target.ids)
        if query.HasField("focus"):
            target = tokenized.focus_target(target, query.focus)
        return [replace(tokenized.build_gradient_row(target), operation=Operation.SCORE)], target

    def _check_capability(self, is_supported: bool, field_name: str) -> None:
        if not is_supported:
            raise Unsupported(f"{self.name} does not support {field_name}")

    def _execute_sorted(self, rows: Sequence[Row]) -> Sequence[Any]:
        match rows[0].operation:
            case Operation.DECODE:
                return self.adapter.decode_step(self.backend, [row.state for row in rows])
            case Operation.REFERENCE:
                return [
                    self.adapter.predict_reference(self.backend, r.state[r.alpha == 0])
                    for r in rows
                ]
            case Operation.PREDICT:
                return self.adapter.predict(self.backend, self._collate(rows))
            case Operation.PATH:
                request: PreparedPath = rows[0].state
                assert self.adapter.path_graph
                inputs = PathInputs(self._collate(request.gradients.rows), request.select_target)
                outputs = self.backend.run(self.adapter.path_graph, inputs)
                return [(split_rows(outputs[:-2]), split_rows(outputs[-2:]))]
            case Operation.SCORE:
                return self.adapter.score_targets(self.backend, self._collate(rows))
            case Operation.GRADIENT:
                with allow_rounded_backward(rows[0].is_approximate):
                    return split_rows(self.backend.run(compute_gradients, self._collate(rows)))

    def _collate(self, rows: Sequence[Row]) -> AnyBatch:
        groups, start = ContextGroups(), 0
        for _, members in groupby(rows, _get_context_key):
            end = start + len(list(members))
            groups.append((self._encode_context(rows[start].context), slice(start, end)))
            start = end
        return collate_rows(rows, groups if len(groups) > 1 else groups[0][0])

    def _preprocess_context(self, message: Context) -> tuple[str, PreprocessedContext]:
        if message.digest:
            if (preprocessed := self._contexts.get(message.digest)) is None:
                raise ContextNeeded("this server does not hold that context; send it inline")
            return message.digest, preprocessed
        context = parse_context(message)
        context.check_limits()
        self.check_kind(context.kind)
        digest = f"{context.name}:{context.digest}"
        if (preprocessed := self._contexts.get(digest)) is None:
            preprocessed = self.adapter.preprocess_context(context)
            self._contexts.put(digest, preprocessed, preprocessed.nbytes)
        return digest, preprocessed

    def _tokenize(self, question: str, context: PreprocessedContext) -> TokenizedQuery:
        limits.check_size("question", len(question), limits.MAX_QUESTION_CHARACTERS, "characters")
        return self.adapter.tokenize_question(question, context)

    def _encode_context(self, context: SharedContext | None) -> object:
        if context is None:
            return None
        if (encoding := self._encodings.get(context.key)) is None:
            cached = self._encodings.list_values()
            encoding = self.adapter.extend_context(self.backend, context.source, cached)
            if encoding is None:
                encoding = self.adapter.encode_context(self.backend, context.source)
            self._encodings.put(context.key, encoding, count_tensor_bytes(encoding))
        return encoding


def _get_context_key(row: Row) -> str:
    return row.context.key if row.context else ""
