"""Both clients against a real server."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import moorage


def server_process(home):
    return psutil.Process(home.server["pid"])


def test_a_task_is_submitted_followed_and_deleted(home):
    with home.client() as client:
        task = moorage.Task(commands=["printf %s ${{ run.args }}$WHO"], env=["WHO"])
        run = client.runs.submit(task, args=["hi-"], environ={"WHO": "you"})
        assert b"".join(run.logs(follow=True)) == b"hi-you"
        run = run.wait()
        assert (run.status, run.reason, run.exit_code) == ("done", "all_jobs_done", 0)
        assert (run.waiting_for, run.jobs[0].status) == (None, "done")
        assert b"".join(run.logs(offset=3)) == b"you"
        assert [seen.status for seen in run.watch()] == ["done"]
        with pytest.raises(moorage.NotFoundError) as error:
            list(run.logs(job=1))
        assert error.value.reason == "JOB_NOT_FOUND"

        run.delete()
        with pytest.raises(moorage.NotFoundError):
            client.runs.get(run.name)


def test_an_active_run_holds_its_name_and_its_fleet(home):
    task = moorage.Task(name="sleeper", commands=["echo up", "sleep 600"])
    with home.client() as client:
        fleet = client.fleets.apply(moorage.Fleet(name="pool", nodes=1)).wait()
        assert [instance.status for instance in fleet.instances] == ["idle"]
        run = client.runs.submit(task)
        next(run.logs(follow=True))
        with pytest.raises(moorage.WaitTimeoutError):
            run.wait(timeout=0.1)

        plan = client.runs.plan(task)
        assert (plan.active.id, plan.changed_fields) == (run.id, ())
        for reason, call in {
            "RUN_ACTIVE": lambda: client.runs.submit(plan),
            "FLEET_IN_USE": lambda: client.fleets.delete("pool"),
            "INVALID_REQUEST": lambda: client.fleets.delete("pool", instances=[]),
        }.items():
            with pytest.raises(moorage.MoorageError) as error:
                call()
            assert error.value.reason == reason

        assert run.stop(abort=True).wait().reason == "aborted_by_user"
        assert client.fleets.delete("pool").wait().status == "terminated"


def test_threads_share_a_client_across_a_crash_that_leaves_no_zombie(home):
    with home.client() as client, ThreadPoolExecutor(4) as threads:
        client.runs.list()
        crashed = server_process(home)

        def echo(number):
            run = client.runs.submit(moorage.Task(commands=[f"printf {number}"]))
            if number == 0:
                crashed.kill()
            return b"".join(run.logs(follow=True))

        assert list(threads.map(echo, range(4))) == [b"0", b"1", b"2", b"3"]
        assert len(client.runs.list(include_finished=True)) == 4
        assert not crashed.is_running()


async def test_the_async_client_does_the_same_across_a_crash(home, tmp_path, monkeypatch):
    monkeypatch.setenv("MOORAGE_HOME", str(home.path))
    (tmp_path / "note").write_text("sent")

    async def echo(number):
        task = moorage.Task(
            commands=[f"cat note; printf {number}"], files=[f"{tmp_path}/note:note"]
        )
        run = await client.runs.submit(task)
        if number == 0:
            server_process(home).kill()
        output = b"".join([chunk async for chunk in run.logs(follow=True)])
        return output, (await run.wait()).status

    async with moorage.AsyncClient() as client:
        results = await asyncio.gather(*map(echo, range(3)))
        assert results == [(b"sent%d" % number, "done") for number in range(3)]
        assert (await client.offers.list(backends=["local"]))[0].backend == "local"
        events = await client.events.list(fleet="default")
        assert events[0].targets[0].name == "default"
