"""Short ways to drive RunService in a test."""

import pytest

from moorage.v1 import runs_pb2 as api
from moorage.v1.spec_pb2 import RunSpec, TaskSpec
from moorage_kit.errors import PeerError
from tests.support.waiting import eventually


def task(*commands, **fields):
    return RunSpec(task=TaskSpec(commands=commands), **fields)


async def submit(server, *commands, request_id="", **fields):
    request = api.SubmitRunRequest(spec=task(*commands, **fields), request_id=request_id)
    return (await server.runs.SubmitRun(request)).run


async def get(server, run):
    return (await server.runs.GetRun(api.GetRunRequest(run=run.id))).run


async def once(server, run, accept):
    return await eventually(lambda: get(server, run), accept)


async def running(server, run):
    return await once(server, run, lambda now: now.status == api.RUN_STATUS_RUNNING)


async def finished(server, run):
    return await once(server, run, lambda now: now.HasField("finish_time"))


async def log(server, run, **options):
    pieces = server.runs.StreamLogs(api.StreamLogsRequest(run=run.id, **options))
    return b"".join([piece.data async for piece in pieces])


async def refusal(call):
    with pytest.raises(PeerError) as caught:
        await call
    return caught.value
