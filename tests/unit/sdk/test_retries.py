"""Both clients against a gRPC server that breaks on cue, which the real one cannot be made to."""

import hashlib
import inspect
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

import moorage
from moorage.v1 import runs_pb2 as api
from moorage.v1 import runs_pb2_grpc

RUN = api.Run(id="id-1", name="train", status=api.RUN_STATUS_RUNNING)
LOG = b"0123456789"


def refuse(context, code, reason, message):
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=reason, domain="moorage"))
    context.abort_with_status(rpc_status.to_status(status))


def break_off(context):
    refuse(context, grpc.StatusCode.UNAVAILABLE, "SERVICE_UNAVAILABLE", "Jobs is away.")


class BreakingRuns(runs_pb2_grpc.RunServiceServicer):
    def __init__(self):
        self.submissions = []
        self.log_requests = []
        self.uploads = []
        self.watch_breaks = False
        self.on_first_piece = lambda context: None
        self.watching = threading.Event()

    def GetRun(self, request, context):
        if request.run not in (RUN.name, RUN.id):
            refuse(context, grpc.StatusCode.NOT_FOUND, "RUN_NOT_FOUND", "There is no such run.")
        return api.GetRunResponse(run=RUN)

    def SubmitRun(self, request, context):
        self.submissions.append(request)
        if len(self.submissions) < 3:
            break_off(context)
        return api.SubmitRunResponse(run=RUN)

    def ListRuns(self, request, context):
        number = int(request.page_token or 0)
        token = str(number + 1) if number < 4 else ""
        return api.ListRunsResponse(runs=[api.Run(name=f"run-{number}")], next_page_token=token)

    def StreamLogs(self, request, context):
        self.log_requests.append(request)
        end = min(request.offset + 3, len(LOG))
        yield api.StreamLogsResponse(data=LOG[request.offset : end], next_offset=end)
        if end < len(LOG):
            break_off(context)

    def WatchRun(self, request, context):
        ended = threading.Event()
        context.add_callback(ended.set)
        yield api.WatchRunResponse(run=RUN)
        if self.watch_breaks:
            break_off(context)
        self.watching.set()
        ended.wait()

    def FindMissingArchives(self, request, context):
        stored = {hashlib.sha256(upload).hexdigest() for upload in self.uploads}
        return api.FindMissingArchivesResponse(digests=set(request.digests) - stored)

    def UploadArchive(self, pieces, context):
        data = next(pieces).data
        self.on_first_piece(context)
        self.uploads.append(data + b"".join(piece.data for piece in pieces))
        return api.UploadArchiveResponse(digest=hashlib.sha256(self.uploads[-1]).hexdigest())


@pytest.fixture
def service():
    service = BreakingRuns()
    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(threads, options=[("grpc.http2.bdp_probe", 0)])
        runs_pb2_grpc.add_RunServiceServicer_to_server(service, server)
        service.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        yield service
        server.stop(0).wait()


@pytest.fixture(params=["Client", "AsyncClient"])
async def connect(request):
    clients = []

    def connect(address, **settings):
        clients.append(getattr(moorage, request.param)(address, **settings))
        return clients[-1]

    yield connect
    for client in clients:
        await done(client.close())


async def done(result):
    if inspect.isasyncgen(result):
        return [item async for item in result]
    if inspect.isgenerator(result):
        return list(result)
    return await result if inspect.isawaitable(result) else result


async def test_a_retried_submission_keeps_its_request_id(service, connect):
    client = connect(service.address)
    await done(client.runs.submit(moorage.Task(commands=["true"])))
    await done(client.runs.submit(moorage.Task(commands=["true"])))
    *retried, another = (request.request_id for request in service.submissions)
    assert len(retried) == 3
    assert len(set(retried)) == 1
    assert another != retried[0]


async def test_a_broken_log_resumes_by_id_from_its_offset(service, connect):
    run = await done(connect(service.address).runs.get("train"))
    assert b"".join(await done(run.logs(follow=True, offset=1))) == LOG[1:]
    assert [(r.run, r.offset) for r in service.log_requests] == [(RUN.id, n) for n in (1, 4, 7)]


async def test_retries_end_even_when_each_attempt_repeats_its_first_answer(service, connect):
    service.watch_breaks = True
    run = await done(connect(service.address, retry_seconds=0.3).runs.get("train"))
    with pytest.raises(moorage.UnavailableError, match="Jobs is away") as error:
        await done(run.wait())
    assert error.value.reason == "SERVICE_UNAVAILABLE"


async def test_a_refusal_carries_its_reason_and_sentence(service, connect):
    with pytest.raises(moorage.NotFoundError) as error:
        await done(connect(service.address).runs.get("nope"))
    assert (error.value.reason, str(error.value)) == ("RUN_NOT_FOUND", "There is no such run.")


async def test_a_server_that_never_answers_is_named(connect):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(moorage.UnavailableError, match=f"{address}.*refused.*MOORAGE_SERVER"):
            await done(connect(address, retry_seconds=0.1).runs.list())


@pytest.mark.parametrize("timeout", [0, 0.2])
async def test_a_wait_times_out_and_says_how_the_run_stands(service, connect, timeout):
    run = await done(connect(service.address).runs.get("train"))
    with pytest.raises(TimeoutError, match="train is still running"):
        await done(run.wait(timeout=timeout))


async def test_lists_page_by_themselves(service, connect):
    client = connect(service.address)
    assert [run.name for run in await done(client.runs.list())] == [f"run-{n}" for n in range(5)]
    assert len(await done(client.runs.list(limit=2))) == 2


async def test_proxy_variables_are_ignored(service, connect, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert (
            await done(connect(service.address, retry_seconds=0).runs.get("train"))
        ).id == RUN.id


async def test_a_broken_upload_starts_again_and_is_not_repeated_later(service, connect, tmp_path):
    (tmp_path / "data").write_bytes(os.urandom(5 * 2**20))
    breaks = [break_off] * 6  # Some of them land in the middle of a write.
    service.on_first_piece = lambda context: breaks and breaks.pop()(context)
    client = connect(service.address)
    task = moorage.Task(commands=["true"], files=[f"{tmp_path}:code"])
    await done(client.runs.submit(task))
    await done(client.runs.submit(task))

    (upload,) = service.uploads
    assert not breaks
    assert (
        service.submissions[-1].spec.files[0].archive_digest == hashlib.sha256(upload).hexdigest()
    )


async def test_a_file_that_shrinks_during_its_upload_is_named(service, connect, tmp_path):
    with (tmp_path / "data").open("wb") as file:
        file.truncate(64 * 2**20)
    service.on_first_piece = lambda context: os.truncate(tmp_path / "data", 0)
    task = moorage.Task(commands=["true"], files=[f"{tmp_path}:code"])
    with pytest.raises(moorage.InvalidInputError, match="data: it shrank"):
        await done(connect(service.address).runs.submit(task))
    assert not service.submissions


def test_closing_a_client_ends_another_threads_wait(service):
    with ThreadPoolExecutor(1) as threads:
        with moorage.Client(service.address) as client:
            waiting = threads.submit(client.runs.get("train").wait)
            service.watching.wait()
        assert waiting.exception().reason == "CLIENT_CLOSED"
