"""How commands find, start and bring back the embedded server."""

import json
import os
import socket
import stat
import subprocess

import psutil
import pytest


@pytest.fixture
def following(home, tmp_path):
    """An attached `apply` whose job has printed two pieces, and goes on once `go` exists."""
    wait_for = f"until [ -e {tmp_path}/%s ]; do sleep 0.05; done"
    commands = ["echo first", wait_for % "seen", "echo second", wait_for % "go", "seq 50000"]
    (tmp_path / "t.yml").write_text(
        json.dumps({"type": "task", "name": "job", "commands": commands})
    )
    with home.spawn("apply", "-y", "-f", tmp_path / "t.yml", bufsize=0) as command:
        assert command.stdout.readline().strip() == b"first"
        (tmp_path / "seen").touch()
        assert command.stdout.readline().strip() == b"second"
        yield command
        command.kill()


def test_commands_that_race_start_one_detached_server(home):
    home.path.rmdir()
    commands = [home.spawn("ps", "--json") for _ in range(6)]
    # A server that inherited these pipes would keep them open for ever.
    outputs = [command.communicate() for command in commands]
    assert [json.loads(stdout) for stdout, _ in outputs] == [{"runs": []}] * 6
    assert sum(b"Starting the server" in stderr for _, stderr in outputs) == 1

    pid = home.server["pid"]
    assert os.getsid(pid) == pid
    assert psutil.Process(pid).cwd() == str(home.path)
    assert stat.S_IMODE(home.path.stat().st_mode) == 0o700


def test_a_log_stays_whole_when_the_server_is_killed_under_it(home, tmp_path, following):
    home.kill_server()
    (tmp_path / "go").touch()
    stdout, stderr = following.communicate()
    assert stdout.split() == [b"%d" % number for number in range(1, 50001)]
    assert following.returncode == 0
    assert b"had died" in stderr


def test_a_follower_does_not_undo_server_stop(home, tmp_path, following):
    home.cli("server", "stop")
    assert b"moorage logs -f job" in following.communicate()[1].splitlines()[-1]
    assert following.returncode == 1
    assert not (home.path / "server.json").exists()

    (tmp_path / "go").touch()
    assert home.cli("logs", "-f", "job").stdout.split() == [
        "first",
        "second",
        *map(str, range(1, 50001)),
    ]


def test_an_older_server_is_replaced_and_its_followers_go_on(home, tmp_path, following):
    old = home.server
    (home.path / "older").write_text(json.dumps(old | {"version": "0.0.9"}))
    (home.path / "older").replace(home.path / "server.json")
    assert "Restarting the server" in home.cli("ps").stderr
    assert home.server["pid"] != old["pid"]

    (tmp_path / "go").touch()
    assert len(following.communicate()[0].split()) == 50000
    assert following.returncode == 0


@pytest.mark.parametrize(
    ("command", "version"), [(["ps"], "99.0"), (["ps"], "0.0.1"), (["server", "stop"], "99.0")]
)
def test_a_stale_records_pid_and_port_are_left_alone(home, command, version):
    with (
        socket.create_server(("127.0.0.1", 0)) as port,
        subprocess.Popen(["sleep", "600"]) as other,
    ):
        try:
            address = f"127.0.0.1:{port.getsockname()[1]}"
            stale = {"address": address, "token": "t", "pid": other.pid, "version": version}
            (home.path / "server.lock").touch()
            (home.path / "server.json").write_text(json.dumps(stale))

            home.cli(*command)
            assert other.poll() is None
            port.setblocking(False)
            with pytest.raises(BlockingIOError):
                port.accept()
        finally:
            other.kill()


def test_bad_settings_are_shown_in_the_servers_own_words(home):
    home.settings("timeouts: {boot: soon}\n")
    refused = home.cli("ps", code=2)
    assert "server.yml:1: timeouts.boot" in refused.stderr


def test_a_named_server_is_used_and_none_is_started(home, tmp_path):
    with home.spawn("server") as server:
        try:
            assert any(b"serving" in line for line in server.stderr)
            assert home.server["pid"] == server.pid
            named = {
                "MOORAGE_HOME": str(tmp_path / "other"),
                "MOORAGE_SERVER": home.server["address"],
                "MOORAGE_TOKEN": home.server["token"] + "\n",
            }
            home.cli("ps", env=named)
            assert (
                "MOORAGE_TOKEN"
                in home.cli("ps", env=named | {"MOORAGE_TOKEN": "no"}, code=1).stderr
            )
            assert "'lab'" in home.cli("ps", "--project", "lab", env=named, code=1).stderr
            assert not (tmp_path / "other").exists()
        finally:
            server.terminate()
