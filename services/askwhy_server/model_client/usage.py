"""Counts what a process has sent to an OpenAI-compatible endpoint."""

from dataclasses import dataclass

from askwhy.formatting import format_count


@dataclass
class Usage:
    request_count: int = 0
    """HTTP requests, including retries."""
    prompt_tokens: int = 0
    """As the endpoint reports them. 0 if it reports none."""
    completion_tokens: int = 0

    def __str__(self) -> str:
        tokens = f"{self.prompt_tokens:,} prompt and {self.completion_tokens:,} completion tokens"
        suffix = tokens if self.prompt_tokens else "it reported no token counts"
        return f"{format_count(self.request_count, 'request')} to the endpoint: {suffix}."
