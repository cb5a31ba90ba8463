"""A blocking entry point to `ModelChecker`, for the server of an `askwhy.Client`."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing

from askwhy import Client
from askwhy.v1.types_pb2 import TRAFFIC_INTERACTIVE, Context
from askwhy_server.attribution.model_checker import CheckResult, ModelChecker
from askwhy_server.model_client.grpc_client import GrpcModelClient
from askwhy_server.model_client.session import ModelSession


def run_model_checks(
    client: Client, context: Context, questions: Sequence[str]
) -> list[CheckResult]:
    """Check `client.model` on `context`. `questions` must differ in length."""

    async def run() -> list[CheckResult]:
        async with aclosing(GrpcModelClient(client.address, client.credentials)) as upstream:
            session = await ModelSession.open(upstream, client.model, context, TRAFFIC_INTERACTIVE)
            return await ModelChecker(session, questions).run_checks()

    return asyncio.run(run())
