"""Rule-based English grammar: tag a question, parse it, and convert it to a statement."""

from askwhy_server.text.english.tagger import tag_words
from askwhy_server.text.english.tokens import Token

__all__ = ["Token", "tag_words"]
