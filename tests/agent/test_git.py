"""Cloning, against Git servers on loopback."""

import base64
import getpass
import http.server
import os
import shutil
import socket
import socketserver
import subprocess
import threading

import pytest

from moorage.v1 import agent_pb2 as pb
from moorage.v1.spec_pb2 import GitRemote, Repo
from tests.agent.hosts import eventually, job, processes_with

SETUP_FAILED = pb.JOB_ENDING_SETUP_FAILED
TOKEN = "t0ken-$(of)-'ours'"


def git(directory, *args):
    options = ["user.name=Test", "user.email=test@localhost", "protocol.file.allow=always"]
    command = ["git", *(word for option in options for word in ("-c", option)), *args]
    env = {"PATH": os.environ["PATH"]}
    return subprocess.check_output(command, cwd=directory, env=env, text=True).strip()


def commit(directory, text):
    if not directory.exists():
        directory.mkdir()
        git(directory, "init", "-qb", "main")
    (directory / "file").write_text(text + "\n")
    git(directory, "add", "file")
    git(directory, "commit", "-qm", text)
    return git(directory, "rev-parse", "HEAD")


def remote(url, **settings):
    return Repo(remote=GitRemote(url=url, **settings))


class GitHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
        password = login.decode().partition(":")[2]
        self.server.passwords.add(password)
        self.server.exposed += processes_with(TOKEN)
        if password != TOKEN:
            self.wfile.write(b'HTTP/1.0 401 No\r\nWWW-Authenticate: Basic realm="git"\r\n\r\n')
            return
        path, _, query = self.path.partition("?")
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = subprocess.check_output(["git", "http-backend"], input=body, env=env)
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + answer)

    do_POST = do_GET


@pytest.fixture
def serve():
    servers = []

    def start(handler, **attributes):
        server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler)
        server.daemon_threads = True
        vars(server).update(attributes, passwords=set(), exposed=[])
        server.address = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def silent_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/silent"


async def test_branch_and_hash_choose_the_commit(host, tmp_path):
    origin = tmp_path / "origin"
    first = commit(origin, "first")
    git(origin, "checkout", "-qb", "side")
    aside = commit(origin, "aside")
    git(origin, "checkout", "-q", "main")
    commit(origin, "second")

    async def cloned(**settings):
        script = "cat file; git status --short; git branch -r | grep -c side || true"
        return (await host.output(script, repo=remote(f"file://{origin}", **settings))).split()

    assert await cloned() == ["second", "0"]
    assert await cloned(all_branches=True) == ["second", "1"]
    assert await cloned(branch="side") == ["aside", "1"]
    assert await cloned(hash=first[:10]) == ["first", "0"]
    assert await cloned(hash=aside) == ["aside", "0"]
    missing = remote(f"file://{origin}", branch="nope")
    assert "Remote branch nope not found" in await host.failure(SETUP_FAILED, repo=missing)


async def test_a_token_opens_a_repository_and_is_left_nowhere(host, image, serve, tmp_path):
    commit(tmp_path / "part", "part")
    commit(tmp_path / "origin", "whole")
    git(tmp_path / "origin", "submodule", "-q", "add", "../part")
    commit(tmp_path / "origin", "whole")
    server = serve(GitHandler, root=tmp_path)
    repo = remote(f"http://{server.address}/origin", token=TOKEN)
    repo.path = "code"
    script = (
        "cat code/file code/part/file; grep -rl t0ken code; env | grep t0ken; test -d code/.git"
    )
    assert await host.output(script, repo=repo, image=image) == "whole\npart\n"
    assert server.exposed == []


async def test_a_wrong_or_missing_token_fails_without_a_prompt(host, serve, tmp_path):
    url = f"http://{serve(GitHandler, root=tmp_path).address}/origin"
    message = await host.failure(SETUP_FAILED, repo=remote(url, token="wrong-t0ken"))
    assert "Authentication failed" in message
    assert "t0ken" not in message
    assert "could not read Username" in await host.failure(SETUP_FAILED, repo=remote(url))


async def test_a_submodules_server_does_not_get_the_token(host, serve, tmp_path):
    ours, theirs = serve(GitHandler, root=tmp_path), serve(GitHandler, root=tmp_path)
    commit(tmp_path / "part", "part")
    commit(origin := tmp_path / "origin", "whole")
    git(origin, "submodule", "-q", "add", "../part")
    for url, words in (
        (f"http://{theirs.address}/part", "could not read Username"),
        (f"file://{tmp_path}/part", "transport 'file' not allowed"),
    ):
        git(origin, "config", "-f", ".gitmodules", "submodule.part.url", url)
        git(origin, "commit", "-qam", "move")
        repo = remote(f"http://{ours.address}/origin", token=TOKEN)
        assert words in await host.failure(SETUP_FAILED, repo=repo)
    assert theirs.passwords == {""}


async def test_a_url_stays_a_url(host, tmp_path):
    for url in (f"ext::touch {tmp_path}/ran", f"--upload-pack=touch {tmp_path}/ran"):
        assert "cannot clone" in await host.failure(SETUP_FAILED, repo=remote(url))
    assert not (tmp_path / "ran").exists()


async def test_a_clone_that_stalls_fails_the_job(host, silent_url):
    message = await host.failure(SETUP_FAILED, repo=remote(silent_url), stall_s=0.5)
    assert "no progress for 0.5 s" in message
    assert processes_with(silent_url) == []


async def test_a_stop_interrupts_a_clone(host, silent_url):
    start = job("echo ran", repo=remote(silent_url), stall_s=600)
    await host.link.start(start)
    await eventually(lambda: processes_with(silent_url))
    supervisor = host.supervisor(start)
    await eventually(lambda: supervisor.status() == "sleeping")
    await host.link.stop(start.job_id, abort=False)
    assert (await host.watch(start)).report.ending == pb.JOB_ENDING_STOPPED
    assert processes_with(silent_url) == []


class SshHandler(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.exposed += processes_with("PRIVATE KEY")
        subprocess.run(self.server.command, stdin=self.request, stdout=self.request, check=False)


async def test_a_private_key_opens_a_repository_over_ssh(host, serve, tmp_path):
    if not (sshd := shutil.which("sshd", path="/usr/sbin:/usr/bin")):
        pytest.skip("needs openssh-server")
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    commit(tmp_path / "origin", "over ssh")
    for name in ("server", "right", "wrong"):
        subprocess.run(
            ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / name], check=True
        )
    options = [f"AuthorizedKeysFile={tmp_path}/right.pub", "StrictModes=no", "UsePAM=yes"]
    command = [sshd, "-if", os.devnull, "-h", tmp_path / "server", *(f"-o{o}" for o in options)]
    server = serve(SshHandler, command=command)
    url = f"ssh://{getpass.getuser()}@{server.address}{tmp_path}/origin"

    key = (tmp_path / "right").read_text().strip().replace("\n", "\r\n")
    script = "cat file; ! grep -rl 'PRIVATE[ ]KEY' .. --exclude=commands"
    assert await host.output(script, repo=remote(url, private_key=key)) == "over ssh\n"
    wrong = remote(url, private_key=(tmp_path / "wrong").read_text())
    assert "Permission denied" in await host.failure(SETUP_FAILED, repo=wrong)
    assert server.exposed == []
