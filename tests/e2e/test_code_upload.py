"""The user's files, as the job sees them."""

import base64
import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

import moorage


@pytest.fixture
def project(tmp_path):
    (tmp_path / "my project").mkdir()
    return tmp_path / "my project"


def git(directory, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *identity, *arguments], cwd=directory, check=True, capture_output=True)


def commit(project):
    git(project, "init", "-b", "main")
    git(project, "add", ".")
    git(project, "commit", "-m", "work")


def apply(home, project, *flags, code=0, **fields):
    (project / "task.dstack.yml").write_text(json.dumps({"type": "task", "name": "job", **fields}))
    return home.cli("apply", "-f", project / "task.dstack.yml", *flags, code=code)


def test_an_unpushed_binary_and_uncommitted_changes_arrive(home, project):
    weights = os.urandom(3 * 2**20)
    (project / "weights.bin").write_bytes(weights)
    (project / "version").write_text("committed")
    commit(project)
    (project / "version").write_text("edited")

    commands = ["sha256sum weights.bin", "cat version"]
    applied = apply(home, project, "-y", commands=commands, repos=["."])
    assert applied.stdout.split() == [hashlib.sha256(weights).hexdigest(), "weights.bin", "edited"]
    applied = apply(home, project, "-y", "--repo-branch", "main", commands=commands, repos=["."])
    assert applied.stdout.split()[-1] == "committed"


def test_links_spaces_and_the_executable_bit_arrive(home, project):
    (project / "some dir").mkdir()
    (project / "some dir/run me.sh").write_text("#!/bin/sh\necho ran\n")
    (project / "some dir/run me.sh").chmod(0o700)
    (project / "loop").symlink_to(".")
    commands = ["'code/some dir/run me.sh'", "readlink code/loop"]
    applied = apply(home, project, "-y", commands=commands, files=[".:code"])
    assert applied.stdout.split() == ["ran", "."]


def test_untouched_files_are_no_change_and_an_edit_is_one(home, project):
    (project / "train.py").write_text("1")
    task = {"commands": ["sleep 600"], "repos": ["."]}
    apply(home, project, "-y", "-d", **task)
    os.utime(project / "train.py", (1, 1))
    assert "no changes" in apply(home, project, "-d", **task).stderr
    (project / "train.py").write_text("2")
    assert "differs in: repo" in apply(home, project, "-d", code=2, **task).stderr


def test_nothing_is_uploaded_before_the_user_agrees(home, project):
    def stored():
        return [
            p for p in home.path.glob("blobs/**/*") if p.is_file() and b"mark" in p.read_bytes()
        ]

    (project / "data").write_text("mark")
    apply(home, project, code=2, commands=["true"], files=["data"])
    assert not stored()
    apply(home, project, "-y", commands=["true"], files=["data"])
    assert stored()


def test_a_file_that_changes_after_the_plan_still_runs(home, project):
    (project / "data").write_text("planned")
    with home.client() as client:
        plan = client.runs.plan(moorage.Task(commands=["cat data"], files=[f"{project}/data:data"]))
        (project / "data").write_text("changed")
        assert b"".join(client.runs.submit(plan).logs(follow=True)) == b"changed"


def test_one_directory_can_be_both_a_file_entry_and_a_repo(home, project):
    (project / "tracked.log").write_text("")
    commit(project)
    (project / ".gitignore").write_text("*.log\n")
    applied = apply(home, project, "-y", commands=["echo */*.log"], files=[".:a"], repos=[".:b"])
    assert applied.stdout.split() == ["b/tracked.log"]


def test_too_much_code_is_refused_before_a_server_starts(home, project):
    with (project / "checkpoint.pt").open("wb") as file:
        file.truncate(5 * 2**30)
    refused = apply(home, project, "-y", commands=["true"], repos=["."], code=2)
    assert "5 GiB  checkpoint.pt" in refused.stderr
    assert not (home.path / "server.log").exists()


def test_a_git_token_from_the_environment_reaches_the_remote_and_nothing_else(home):
    logins = []

    class Remote(BaseHTTPRequestHandler):
        def do_GET(self):
            login = self.headers.get("Authorization", "").removeprefix("Basic ")
            logins.append(base64.b64decode(login).decode())
            self.send_response(404 if login else 401)
            self.send_header("WWW-Authenticate", "Basic")
            self.end_headers()

    home.write(".dstack.yml", "type: task\ncommands: [ls]\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), Remote) as remote:
        threading.Thread(target=remote.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{remote.server_port}/private.git"
        applied = home.cli("apply", "-y", "-P", url, env={"MOORAGE_GIT_TOKEN": "s3cret"}, code=1)
        remote.shutdown()
    assert any("s3cret" in login for login in logins)
    assert "s3cret" not in applied.stdout + applied.stderr
    assert "MOORAGE_GIT_TOKEN" not in psutil.Process(home.server["pid"]).environ()
