"""Resolves the arguments `metric` and `judge`, and runs a judge model in this process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from askwhy import Client
from askwhy.errors import InvalidInput, UnknownModel
from askwhy_server.datasets.metrics import Metric, get_metric
from askwhy_server.datasets.metrics import judge as judges

_PROMPT = "{context} {question}"
_MAX_VERDICT_TOKENS = 4


class MetricRequest:
    """Validates `name` and `judge` without loading a model. `metric` is None if both are None."""

    def __init__(self, name: str | None, judge: str | judges.JudgeFunction | None) -> None:
        self._model: str | None = None
        self._client: Client | None = None
        self.metric: Metric | None = None if name is None else get_metric(str(name))
        if judge is None:
            return
        if name is not None:
            raise InvalidInput("give either a metric or a judge")
        if callable(judge):
            named = judge if hasattr(judge, "__qualname__") else type(judge)
            judge_name, function = f"{named.__module__}:{named.__qualname__}", judge
        elif judges.is_function_name(judge_name := str(judge)):
            function = judges.import_judge_function(judge_name)
        else:
            self._model, function = judge_name, judges.build_model_judge(self._generate_reply)
        self.metric = judges.build_judge_metric(judge_name, function)

    @contextmanager
    def open_judge(self) -> Iterator[None]:
        """Keep the judge model, if there is one, loaded while the block runs."""
        if self._model is None:
            yield
            return
        from askwhy_server.server.local import local  # Deferred: it imports torch.

        judge = local(self._model, prompt=_PROMPT, max_answer_tokens=_MAX_VERDICT_TOKENS)
        with ExitStack() as stack:
            try:  # Only a generative model accepts a prompt.
                self._client = stack.enter_context(judge)
                self._client.describe()
            except (InvalidInput, UnknownModel) as error:
                raise InvalidInput(f"cannot load {self._model} as a judge: {error}") from None
            yield

    def _generate_reply(self, prompt: str) -> str:
        assert self._client is not None
        return self._client.predict("Reply with yes or no.", passage=prompt).answer
