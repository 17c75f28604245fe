"""Clones a repository on the host. Credentials stay out of arguments, URLs and the clone."""

import os
import re
import shlex
import subprocess
from collections import deque
from pathlib import Path
from urllib.parse import urlsplit

from moorage.v1.spec_pb2 import GitRemote
from moorage_agent import environment
from moorage_agent.layout import remove
from moorage_agent.runtime import SetupFailed
from moorage_agent.watch import Stalled, Watch

_PROTOCOLS = ["http", "https", "ssh", "git"]
_TOKEN_HELPER = """!f() { printf 'username=oauth2\\npassword=%s\\n' "$CLONE_TOKEN"; }; f"""
_PROGRESS = re.compile(r"(remote: )?[A-Z][a-z]+ \w+: +\d+|(remote: )?Total \d|Cloning into ")
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/@\s]*:[^/@\s]*@")


def clone(remote: GitRemote, destination: Path, private: Path, watch: Watch) -> None:
    """`private` is a directory to make, for what must not outlast the clone."""
    if remote.hash and not re.fullmatch("[0-9a-fA-F]{4,64}", remote.hash):
        raise SetupFailed(f"the repository's hash {remote.hash!r} is not a commit's")
    private.mkdir(0o700)
    try:
        git = _Git(remote, destination, private, watch)
        options = ["--no-single-branch" if remote.all_branches else "--single-branch"]
        if remote.branch:
            options.append(f"--branch={remote.branch}")
        if remote.hash:
            options.append("--no-checkout")
        git.run("clone", "--progress", *options, "--", remote.url, ".")
        if remote.hash:
            if not git.run("cat-file", "-e", remote.hash, check=False):
                git.run("fetch", "--progress", "origin", remote.hash)
            git.run("reset", "--hard", remote.hash, "--")
        if (destination / ".gitmodules").exists():
            git.run("submodule", "update", "--init", "--recursive", "--progress")
    finally:
        remove(private)


class _Git:
    def __init__(self, remote: GitRemote, directory: Path, private: Path, watch: Watch) -> None:
        self._token = remote.token
        self._directory = directory
        self._watch = watch
        self._url = self._redact(remote.url)
        is_local = remote.url.startswith(("/", "file://"))
        self._env = environment.inherited(os.environ) | {
            "HOME": str(private),
            "GIT_TERMINAL_PROMPT": "0",
            # A repository from elsewhere must not name the host's own as its submodules.
            "GIT_ALLOW_PROTOCOL": ":".join(_PROTOCOLS + ["file"] * is_local),
            "GIT_SSH_COMMAND": _ssh_command(remote.private_key, private),
            "LC_ALL": "C",
        }
        self._options = ["-c", "credential.helper="]
        if remote.token and remote.url.lower().startswith(("http://", "https://")):
            url = urlsplit(remote.url)
            # Only this server gets the token, and not those of submodules or redirects.
            origin = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
            self._options += ["-c", f"credential.{origin}.helper={_TOKEN_HELPER}"]
            self._env["CLONE_TOKEN"] = remote.token.strip()
        watch.doing(f"cloning {self._url}")

    def run(self, *args: str, check: bool = True) -> bool:
        try:
            process = subprocess.Popen(
                ["git", *self._options, *args],
                cwd=self._directory,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                errors="replace",  # Text mode also ends a line at each `\r` of a progress meter.
            )
        except FileNotFoundError:
            raise SetupFailed(f"cannot clone {self._url}: git is not on the host") from None
        assert process.stderr
        said: deque[str] = deque(maxlen=8)
        try:
            with self._watch.stall_limited():
                while raw := process.stderr.readline(4096):
                    self._watch.advanced()
                    line = self._redact(raw).strip()
                    if _PROGRESS.match(line):
                        self._watch.progress(f"cloning {self._url}: {line}")
                    elif line:
                        said.append(line)
                process.wait()
        except Stalled:
            raise SetupFailed(
                f"cannot clone {self._url}: no progress for {self._watch.stall_s:g} s"
            ) from None
        if process.returncode and check:
            raise SetupFailed(f"cannot clone {self._url}: {' '.join(said)}")
        return not process.returncode

    def _redact(self, text: str) -> str:
        text = _PASSWORD_IN_URL.sub("", text)
        return text.replace(token, "***") if (token := self._token.strip()) else text


def _ssh_command(private_key: str, private: Path) -> str:
    options = [
        "BatchMode=yes",
        "LogLevel=ERROR",
        # A key that the host's user has pinned is checked; a new one is noted only for this clone.
        "StrictHostKeyChecking=accept-new",
        f"UserKnownHostsFile={_ssh_quote(private / 'known_hosts')} ~/.ssh/known_hosts",
    ]
    if private_key:
        key = private / "key"
        key.touch(0o600)
        # ssh takes a key with Windows line ends, or no last one, for a broken key.
        key.write_text("\n".join(private_key.strip("\ufeff \r\n").splitlines()) + "\n")
        options += [f"IdentityFile={_ssh_quote(key)}", "IdentitiesOnly=yes"]
    return shlex.join(["ssh", *(f"-o{option}" for option in options)])


def _ssh_quote(path: Path) -> str:
    return '"{}"'.format(re.sub(r'(["\\])', r"\\\1", str(path)).replace("%", "%%"))
