"""Request size limits. Servers enforce them, and clients check them to avoid a useless upload."""

from askwhy.errors import InvalidContext, InvalidInput
from askwhy.v1.types_pb2 import Context, Documents, Table

MAX_QUESTION_CHARACTERS = 2_000
MAX_ANSWER_CHARACTERS = 2_000
MAX_PASSAGE_CHARACTERS = 1_000_000
MAX_DOCUMENTS = 2_000
MAX_HISTORY_MESSAGES = 1_000
MAX_SOURCES = 50_000
MAX_TABLE_BYTES = 4 * 2**20
MAX_TABLE_LINES = 250_000
MAX_IMAGE_BYTES = 24 * 2**20
MAX_MESSAGE_BYTES = 32 * 2**20
MAX_QUERIES = 1_024
MAX_STEPS = 4_096
MIN_TOLERANCE = 0.0001
REQUEST_ID_HEADER, REQUEST_ID_PATTERN = "x-request-id", r"[A-Za-z0-9_.:-]{1,64}"
MISSING_CONTEXT = "context is missing; give a passage, documents, a table or an image"


def check_size(
    field: str, size: int, limit: int, unit: str, error_type: type[InvalidInput] = InvalidInput
) -> None:
    """Raise `error_type` if `size`, the size of `field` in `unit`, exceeds `limit`."""
    if size > limit:
        raise error_type(f"{field} has {size:,} {unit}; the limit is {limit:,}")


def check_question(question: str) -> None:
    """Raise InvalidInput if `question` is blank or exceeds `MAX_QUESTION_CHARACTERS`."""
    check_size("question", len(question), MAX_QUESTION_CHARACTERS, "characters")
    if not question.strip():
        raise InvalidInput("question is empty")


def check_passage(passage: str) -> None:
    """Raise InvalidContext if `passage` is blank or exceeds `MAX_PASSAGE_CHARACTERS`."""
    check_size("passage", len(passage), MAX_PASSAGE_CHARACTERS, "characters", InvalidContext)
    if not passage.strip():
        raise InvalidContext("passage is empty")


def check_documents(documents: Documents) -> None:
    """Raise InvalidContext if a document is blank, or `documents` exceeds a limit."""
    items = documents.items
    check_size("documents", len(items), MAX_DOCUMENTS, "items", InvalidContext)
    length = sum(len(item.id) + len(item.title) + len(item.text) for item in items)
    check_size("documents", length, MAX_PASSAGE_CHARACTERS, "characters", InvalidContext)
    for index, item in enumerate(items):
        if not item.text.strip():
            raise InvalidContext(f"documents[{index}] is empty")


def check_conversation(context: Context) -> None:
    """Raise InvalidInput for an unknown role, or if `system` and `history` exceed a limit."""
    check_size("history", len(context.history), MAX_HISTORY_MESSAGES, "messages")
    length = len(context.system) + sum(len(message.content) for message in context.history)
    check_size("system with history", length, MAX_PASSAGE_CHARACTERS, "characters")
    for index, message in enumerate(context.history):
        if message.role not in {"user", "assistant"}:
            raise InvalidInput(
                f"history[{index}] has the unknown role {message.role[:30]!r}; use user or "
                "assistant, and give a system message as system"
            )


def check_table(table: Table) -> None:
    """Raise InvalidContext if `table` is empty or exceeds the byte or line limit."""
    data = table.file or table.csv.encode()
    check_size("table", len(data), MAX_TABLE_BYTES, "bytes", InvalidContext)
    # A cheap bound, well above the server's row limit, that needs no upload or parsing.
    check_size("table", data.count(b"\n"), MAX_TABLE_LINES, "lines", InvalidContext)
    if not data:
        raise InvalidContext("table is empty")


def check_image(image: bytes) -> None:
    """Raise InvalidContext if `image` is empty or exceeds `MAX_IMAGE_BYTES`."""
    check_size("image", len(image), MAX_IMAGE_BYTES, "bytes", InvalidContext)
    if not image:
        raise InvalidContext("image is empty")


def check_context(context: Context) -> None:
    """Validate `context` before an upload. Servers validate it in their context classes."""
    check_conversation(context)
    match context.WhichOneof("kind"):
        case "documents":
            check_documents(context.documents)
        case "passage":
            check_passage(context.passage)
        case "table":
            check_table(context.table)
        case "image":
            check_image(context.image)
        case _:
            raise InvalidInput(MISSING_CONTEXT)
