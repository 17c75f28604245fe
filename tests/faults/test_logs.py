"""A log is bytes, read by offset in bounded pieces."""

import psutil

import moorage
from tests.support.waiting import until

MIB = 1024**2


def test_a_character_that_straddles_two_reads_arrives_intact(home):
    commands = [
        r"printf 'caf\303'",
        f"until [ -e {home.work}/go ]; do sleep 0.02; done",
        r"printf '\251 \377\n'",
    ]
    with home.client() as client:
        run = client.runs.submit(moorage.Task(commands=commands))
    following = home.spawn("logs", run.name, "-f")
    assert following.stdout.read(4) == b"caf\xc3"
    (home.work / "go").touch()
    assert (following.stdout.read(), following.wait()) == (b"\xa9 \xff\n", 0)


def test_a_flood_that_nobody_reads_neither_blocks_the_api_nor_fills_the_servers_memory(home):
    def log_size():
        return sum(path.stat().st_size for path in home.path.glob("blobs/logs/*"))

    with home.client() as client:
        client.runs.submit(moorage.Task(commands=["true"])).wait()
        server = psutil.Process(home.server["pid"])
        before = server.memory_info().rss
        flood = client.runs.submit(moorage.Task(commands=["cat /dev/zero"]))
        stalled_reader = flood.logs(follow=True)
        assert next(stalled_reader)
        assert client.runs.submit(moorage.Task(commands=["true"])).wait().status == "done"
        until(lambda: log_size() > 400 * MIB)
        assert server.memory_info().rss - before < 100 * MIB
        flood.stop(abort=True)
        assert flood.wait().reason == "aborted_by_user"
        flood.delete()
        until(lambda: log_size() == 0)
