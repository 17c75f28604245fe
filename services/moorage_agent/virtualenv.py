"""A process job's virtualenv, which is built only when a command first reaches for Python."""

import contextlib
import json
import os
import pkgutil
import posixpath
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from moorage_agent.runtime import SetupFailed
from moorage_agent.unpack import Tree

# Read now, as an upgrade may replace the package under a running agent.
_BUILDER = pkgutil.get_data("moorage_agent", "venv_builder.py") or b""

_SHIM = """\
#!/bin/sh
name=${{0##*/}} venv={venv}
case $name in pip*) need=pip ;; *) need=python ;; esac
[ -e "$venv/.has-$need" ] || {python} -I -S "$venv/builder.py" $need </dev/null || exit
case $name in
  uv)
    # Scripts written for containers say --system. The job's system is its virtualenv.
    [ "$1" != pip ] || for word; do shift; [ "$word" = --system ] || set -- "$@" "$word"; done
    exec {uv} "$@" ;;
  pip*) exec "$venv/bin/python" -m pip "$@" ;;
  *) exec "$venv/bin/python" "$@" ;;
esac
"""


def _find_uv() -> str | None:
    try:
        from uv import find_uv_bin

        return find_uv_bin()
    except (ImportError, FileNotFoundError):
        return shutil.which("uv")


_UV = _find_uv()


def promise(scratch: Path, version: str, host: Mapping[str, str]) -> dict[str, str]:
    """Lays out the shims, and returns the variables that make the virtualenv active."""
    if version and not re.fullmatch(r"\d+(\.\d+){0,2}", version):
        raise SetupFailed(f"{version!r} is not a Python version such as 3.12")
    venv = scratch / "venv"
    shims, scripts = venv / "shims", venv / "bin"
    for directory in (venv, shims, scripts):
        directory.mkdir()
    path = host.get("PATH", os.defpath)
    settings = {
        "uv": _UV,
        "python": version or os.path.realpath(sys.executable),
        # uv looks for interpreters as the host's user would, and must not find the shims.
        "env": {"PATH": path, "HOME": os.path.expanduser("~")},
    }
    (venv / "builder.py").write_bytes(_BUILDER)
    (venv / "builder.json").write_text(json.dumps(settings))

    shim = shims / "python"
    places = {"venv": str(venv), "python": sys.executable, "uv": _UV or "false"}
    shim.write_text(_SHIM.format_map({key: shlex.quote(place) for key, place in places.items()}))
    shim.chmod(0o755)
    minor = ".".join(version.split(".")[:2]) or "{}.{}".format(*sys.version_info)
    for name in {"python3", f"python{minor}", "pip", "pip3", f"pip{minor}", "uv"}:
        os.link(shim, shims / name)
    # Scripts name these two by their full paths. The builder replaces them.
    os.link(shim, scripts / "python")
    (scripts / "activate").touch()

    cache = _user_directory("XDG_CACHE_HOME", "~/.cache")
    return {
        "PATH": f"{shims}:{scripts}:{path}",
        "VIRTUAL_ENV": str(venv),
        "DSTACK_VENV_DIR": str(venv),
        "PIP_USER": "0",
        "PIP_CACHE_DIR": host.get("PIP_CACHE_DIR", f"{cache}/pip"),
        "UV_CACHE_DIR": host.get("UV_CACHE_DIR", f"{cache}/uv"),
    }


def copy_index_settings(tree: Tree, home: str) -> None:
    """Copies, so that `pip config set` stays in the job. The job's own files come first."""
    config = _user_directory("XDG_CONFIG_HOME", "~/.config")
    for source, name in (
        (os.path.expanduser("~/.pip/pip.conf"), ".pip/pip.conf"),
        (f"{config}/pip/pip.conf", ".config/pip/pip.conf"),
        (f"{config}/uv/uv.toml", ".config/uv/uv.toml"),
    ):
        with contextlib.suppress(OSError), open(source, "rb") as original:
            directory = tree.directory(posixpath.dirname(f"{home}/{name}"))
            with open(directory / posixpath.basename(name), "xb") as copy:
                os.fchmod(copy.fileno(), 0o600)
                shutil.copyfileobj(original, copy)


def _user_directory(variable: str, default: str) -> str:
    return os.environ.get(variable) or os.path.expanduser(default)
