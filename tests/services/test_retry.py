"""`retry`: which failures are tried again, how soon, and what stays readable."""

import os
import signal
from dataclasses import replace

import pytest

from moorage.v1 import common_pb2, spec_pb2
from moorage.v1 import runs_pb2 as api
from moorage_kit.clock import instant
from tests.support.fleets import Fleets, Meddling
from tests.support.runs import finished, log, once, refusal, running, submit
from tests.support.waiting import eventually

ERROR, NO_CAPACITY = spec_pb2.RETRY_EVENT_ERROR, spec_pb2.RETRY_EVENT_NO_CAPACITY


def retry(*events, seconds=3600, **more):
    return spec_pb2.RetryPolicy(on_events=events, duration={"seconds": seconds}, **more)


async def pausing(server, run, attempt):
    return await once(server, run, lambda r: r.waiting_for.kind == "retry" and r.attempt >= attempt)


async def test_the_logs_of_all_attempts_are_one_stream_and_each_stays_readable(server):
    run = await submit(
        server, "echo try $MOORAGE_ATTEMPT", "test $MOORAGE_ATTEMPT = 2", retry=retry(ERROR)
    )
    whole = b"try 0\ntry 1\ntry 2\n"
    assert await log(server, run, follow=True) == whole
    run = await finished(server, run)
    assert (run.status, run.attempt, run.exit_code) == (api.RUN_STATUS_DONE, 2, 0)
    for offset in range(len(whole) + 2):
        assert await log(server, run, offset=offset, max_bytes=8) == whole[offset : offset + 8]
    assert await log(server, run, attempt=1) == b"try 1\n"
    assert (await refusal(log(server, run, attempt=3))).reason == "ATTEMPT_NOT_FOUND"
    await server.runs.DeleteRun(api.DeleteRunRequest(run=run.id))
    await eventually(lambda: not any(server.plan.home.glob("blobs/logs/*")))


async def test_crashes_back_off_and_the_last_attempts_cause_is_the_runs(cluster, server):
    run = await submit(server, "exit $((10 + MOORAGE_ATTEMPT))", retry=retry(ERROR, max_attempts=4))
    pauses = {}
    async for each in server.runs.WatchRun(api.WatchRunRequest(run=run.id)):
        run, wait = each.run, each.run.waiting_for
        if wait.kind == "retry" and run.attempt not in pauses:
            assert run.status == api.RUN_STATUS_PENDING
            assert f"code {10 + run.attempt}" in wait.message
            pauses[run.attempt] = round(instant(wait.deadline) - instant(wait.since))
            cluster.clock.jump(pauses[run.attempt])
    assert pauses == {0: 1, 1: 2, 2: 4}
    assert (run.cause.reason, run.exit_code) == (common_pb2.REASON_CONTAINER_EXITED_WITH_ERROR, 13)
    assert "the last of 4 attempts" in run.cause.message


@pytest.mark.parametrize(
    ("command", "fields"),
    [
        ("false", {"retry": retry(NO_CAPACITY)}),
        ("sleep 600", {"retry": retry(ERROR), "max_duration": {"duration": {"nanos": 10**8}}}),
    ],
)
async def test_a_failure_that_retry_does_not_cover_ends_the_run(server, command, fields):
    run = await finished(server, await submit(server, command, **fields))
    assert (run.status, run.attempt) == (api.RUN_STATUS_FAILED, 0)


async def test_a_stop_between_attempts_ends_the_run(server):
    run = await pausing(server, await submit(server, "false", retry=retry(ERROR)), 1)
    stopped = (await server.runs.StopRun(api.StopRunRequest(run=run.id))).run
    run = await finished(server, run)
    assert (run.cause.reason, run.attempt) == (common_pb2.REASON_STOPPED_BY_USER, stopped.attempt)
    assert not run.HasField("waiting_for")


async def test_a_run_with_no_room_is_pending_until_a_release_or_the_end_of_its_duration(
    cluster, server
):
    await Fleets(server).up("nodes: 1")
    first = await running(server, await submit(server, "sleep 600"))
    brief, long = [
        await submit(server, "true", retry=retry(NO_CAPACITY, seconds=s)) for s in (600, 7200)
    ]
    for run in (brief, long):
        pending = await once(server, run, lambda r: r.status == api.RUN_STATUS_PENDING)
        assert "in the queue" in pending.waiting_for.message

    cluster.clock.jump(601)
    brief = await finished(server, brief)
    assert brief.cause.reason == common_pb2.REASON_FAILED_TO_START_DUE_TO_NO_CAPACITY
    assert "duration of 10m is over" in brief.cause.message
    await server.runs.StopRun(api.StopRunRequest(run=first.id))
    long = await finished(server, long)
    assert (long.status, long.attempt) == (api.RUN_STATUS_DONE, 0)


async def test_after_a_lost_instance_the_next_attempt_starts_only_once_the_first_is_dead(cluster):
    local = cluster.adapters["main"]["local"] = Meddling(cluster.local())
    local.may_delete.clear()
    server = await cluster.start(timeouts=replace(cluster.timeouts, unreachable_s=0.5))
    # Only a live process can hold the lock, and the second attempt fails if one does.
    commands = [
        f"exec 9> {cluster.home}/one-copy && flock -n 9",
        "if [ $MOORAGE_ATTEMPT = 0 ]; then echo up; sleep 600; fi",
    ]
    run = await submit(server, *commands, retry=retry(ERROR, max_attempts=2))
    await eventually(lambda: log(server, run))
    (agent,) = cluster.home.glob("local/*/agent.pid")
    os.kill(int(agent.read_text()), signal.SIGSTOP)
    stuck = await once(
        server, run, lambda r: r.status == api.RUN_STATUS_PENDING and local.deletions
    )
    assert stuck.waiting_for.kind != "retry"
    local.may_delete.set()
    run = await finished(server, run)
    assert (run.status, run.attempt) == (api.RUN_STATUS_DONE, 1), run.cause.message
