"""The agent's own life, and what it leaves on its disk."""

import asyncio
import contextlib
import os
import shutil
import signal
import stat
import subprocess
import uuid

import psutil
import pytest

from moorage.v1 import agent_pb2 as pb
from moorage_kit.link import AgentLink, AgentRefused, LinkDown
from tests.agent.hosts import Host, alive, eventually, job, processes_with


async def identity(link):
    async with contextlib.aclosing(link.presence(10)) as answers:
        return (await anext(answers)).agent_id


def sleeper():
    word = f"9{uuid.uuid4().int % 10**8}"
    return job(f"setsid sleep {word} & echo ready; sleep {word}"), word


async def test_many_callers_start_one_detached_agent(idle_host):
    children = psutil.Process().children()
    await asyncio.gather(*(AgentLink(idle_host.endpoint).ensure_agent() for _ in range(4)))
    assert psutil.Process().children() == children
    agent = idle_host.agent()
    second = subprocess.run(idle_host.command("serve"), capture_output=True, check=False)
    assert (second.returncode, second.stdout, second.stderr) == (0, b"", b"")
    assert idle_host.agent() == agent
    assert stat.S_IMODE((idle_host.directory / "agent.sock").stat().st_mode) == 0o600
    assert await idle_host.output("echo hi") == "hi\n"


async def test_the_id_outlives_the_agent_but_not_its_disk(host):
    first = await identity(host.link)
    await host.kill_agent()
    await host.link.ensure_agent()
    assert await identity(AgentLink(host.endpoint, first)) == first
    await host.kill_agent()
    shutil.rmtree(host.directory)
    host.directory.mkdir()
    await host.link.ensure_agent()
    with pytest.raises(AgentRefused):
        await identity(AgentLink(host.endpoint, first))


async def test_a_frozen_agent_is_noticed(host):
    answers = host.link.presence(0.5)
    await anext(answers)
    await anext(answers)
    host.agent().send_signal(signal.SIGSTOP)
    with pytest.raises(LinkDown, match=r"did not answer for 1\.5 s"):
        [answer async for answer in answers]


async def test_deleting_the_directory_ends_the_agent_and_its_jobs(host):
    start, word = sleeper()
    await host.begin(start)
    shutil.rmtree(host.directory)
    await eventually(lambda: not host.own_processes() and not processes_with(word))
    with pytest.raises(LinkDown, match="is gone"):
        await host.link.ensure_agent()
    assert subprocess.run(host.command("serve"), capture_output=True, check=False).returncode == 1
    assert not host.directory.exists()


async def test_an_idle_agent_exits_and_a_busy_one_stays(host):
    start, _ = sleeper()
    await host.begin(start)
    await host.kill_agent()
    subprocess.run(host.command("serve", "--detach", "--idle-exit-s", "0.01"), check=True)
    await identity(host.link)
    with pytest.raises(psutil.TimeoutExpired):
        host.agent().wait(1.2)
    await host.link.stop(start.job_id, abort=True)
    await eventually(lambda: not host.own_processes())
    await host.link.ensure_agent()
    assert (await host.watch(start)).report.ending == pb.JOB_ENDING_STOPPED


async def test_an_agent_that_lost_its_nursery_makes_way_for_a_new_one(host):
    agent = host.agent()
    (nursery,) = await eventually(agent.children)
    await eventually(nursery.children)
    nursery.kill()
    await eventually(lambda: not alive(agent.pid))
    await host.link.ensure_agent()
    assert await host.output("echo hi") == "hi\n"


@pytest.mark.parametrize("orphaned", [False, True])
async def test_destroy_leaves_only_what_is_not_the_agents(host, orphaned):
    (host.directory / "machine.json").write_text("{}")
    start, word = sleeper()
    await host.begin(start)
    if orphaned:
        supervisor = host.supervisor(start)
        await host.kill_agent()
        supervisor.kill()
    for _ in range(2):
        assert host.destroy().returncode == 0
        assert processes_with(word) + host.own_processes() == []
        with pytest.raises(LinkDown, match="destroyed"):
            await host.link.ensure_agent()
        assert os.listdir(host.directory) == ["machine.json"]


async def test_destroy_spares_another_agents_jobs(host, tmp_path):
    (tmp_path / "other").mkdir()
    other = Host(tmp_path / "other")
    start, _ = sleeper()
    await host.begin(start)
    await other.link.ensure_agent()
    await other.begin(start)
    assert other.destroy().returncode == 0
    await host.link.stop(start.job_id, abort=True)
    assert (await host.watch(start)).report.ending == pb.JOB_ENDING_STOPPED


async def test_working_files_go_at_the_end_and_the_log_on_forget(host):
    start = job(
        "mkdir -p locked $(printf 'd/%.0s' $(seq 1500)); touch locked/f; chmod 0 locked; pwd"
    )
    seen = await host.run(start)
    await eventually(lambda: not os.path.exists(seen.text.strip()))
    assert (await host.watch(start)).log == seen.log
    await host.link.forget(start.job_id)
    await eventually(lambda: not os.listdir(host.directory / "jobs"))
    forgotten = await host.watch(start)
    assert (forgotten.outcome, forgotten.text) == ((pb.JOB_ENDING_EXITED, 0), "")


async def test_a_running_job_cannot_be_forgotten(host):
    start, _ = sleeper()
    await host.begin(start)
    with pytest.raises(AgentRefused, match="has not ended"):
        await host.link.forget(start.job_id)


async def test_old_tombstones_and_archives_are_pruned(host):
    old, new = [], []
    for paths in (old, new):
        await host.link.stop(job_id := str(uuid.uuid4()), abort=False)
        paths.append(host.directory / "tombstones" / job_id)
        paths.append(host.directory / "archives" / await host.store(job_id.encode()))
    for path in old:
        os.utime(path, (0, 0))
    await host.kill_agent()
    await host.link.ensure_agent()
    await eventually(lambda: not any(path.exists() for path in old))
    assert all(path.exists() for path in new)
