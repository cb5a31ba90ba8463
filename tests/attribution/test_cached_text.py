"""Redis stores no text of a context, and a cache hit still returns all of it."""

import pytest
from redis import Redis

from askwhy.client import Client
from askwhy_server.inference.config import ModelSettings
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.local import serve_in_background

SENTENCES = ["Secret café 🙂 opens.", "Secret bridge closes.", "Secret tower falls."]
DOCUMENTS = [
    {"id": "secret-id", "title": "Secret title", "text": " ".join(SENTENCES[:2])},
    {"text": f"  {SENTENCES[2]}"},
]
TABLE = "Secret title\n\nsecret name,count\nsecret a|b,30\nsecret c,40\nSecret total,70\n"


@pytest.fixture
def explain_twice(processes, tiny_model):
    """Return a function that explains on a miss and on a hit, and checks the stored value."""
    port = processes.start_redis().port
    model = ModelSettings(tiny_model("llama"), device="cpu")
    redis_url = f"redis://127.0.0.1:{port}?socket_timeout=30"
    settings = ServerSettings("all", model, "127.0.0.1:0", redis=redis_url)
    with (
        serve_in_background(settings) as server,
        Client(server.address) as client,
        Redis("127.0.0.1", port) as redis,
    ):

        def explain(**context):
            redis.flushdb()
            miss, hit = (
                client.explain("Who?", answer="red", attribute="both", **context) for _ in range(2)
            )
            assert not miss.cached
            assert hit.to_dict() == miss.to_dict() | {"cached": True}
            (key,) = redis.keys()
            assert b"Who?" in redis.get(key)
            assert b"secret" not in redis.get(key).lower()
            return hit

        yield explain


def test_context_text_is_restored_from_the_request(explain_twice, tmp_path):
    explanation = explain_twice(passage=" ".join(SENTENCES), system="Secret rules")
    assert [source.text for source in explanation.sources] == SENTENCES

    explanation = explain_twice(documents=DOCUMENTS)
    assert [source.text for source in explanation.sources] == SENTENCES
    assert [(document.id, document.title) for document in explanation.documents] == [
        ("secret-id", "Secret title"),
        ("1", ""),
    ]

    (table_path := tmp_path / "table.csv").write_text(TABLE)
    explanation = explain_twice(table=table_path)
    assert list(explanation.columns) == ["secret name", "count"]
    assert [source.text for source in explanation.sources] == [
        "secret a\\|b | 30",
        "secret c | 40",
        "Secret total | 70",
    ]
    assert [(row.reason, list(row.cells)) for row in explanation.excluded_rows] == [
        ("title", ["Secret title"]),
        ("aggregate", ["Secret total", "70"]),
    ]
