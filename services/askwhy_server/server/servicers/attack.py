"""The gRPC servicer of the attack service."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from askwhy.v1.attack_pb2 import AttackRequest, AttackResponse
from askwhy.v1.attack_pb2_grpc import AttackServiceServicer
from askwhy_server.attack.runner import AttackRunner


class AttackService(AttackServiceServicer):
    def __init__(self, runner: AttackRunner) -> None:
        self._runner = runner

    async def Attack(self, request: AttackRequest, _: object) -> AsyncIterator[AttackResponse]:
        async with aclosing(self._runner.run_attacks(request)) as reports:
            async for report in reports:
                yield AttackResponse(part=report)
