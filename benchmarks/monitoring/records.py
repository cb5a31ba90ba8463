"""Explains simulated queries, and stores each result so that an interrupted run resumes."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from askwhy.v1.attribution_pb2 import Explanation
from askwhy_server import local
from askwhy_server.storage.atomic import write_atomically
from benchmarks.monitoring.traffic import Query


def explain_queries(queries: Sequence[Query], model: str, directory: Path) -> list[Explanation]:
    """Return the explanation of each of `queries`, computing those that `directory` lacks."""
    keys = (json.dumps([model, query.question, query.documents]).encode() for query in queries)
    paths = [directory / f"{hashlib.sha256(key).hexdigest()[:24]}.binpb" for key in keys]
    if missing := [pair for pair in zip(queries, paths, strict=True) if not pair[1].exists()]:
        with local(model) as client:
            for query, path in missing:
                explanation = client.explain(
                    query.question, documents=query.documents, attribute="context"
                )
                with write_atomically(path) as temporary_path:
                    temporary_path.write_bytes(explanation.SerializeToString())
    return [Explanation.FromString(path.read_bytes()) for path in paths]
