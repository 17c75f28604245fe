"""How `SHELL -i -c SCRIPT` is run so that the log holds nothing of the shell's.

An interactive shell prints banners, job numbers and "exit". Without `-i`, it starts background
commands with SIGINT ignored, so a stop would not reach them. `set -m` cures that, but under `-c`
bash then announces each job's end. So the shell reads `set -m` and the script from its stdin.
"""

import posixpath
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

_POSIX_SHELLS = ("sh", "bash", "dash", "ash")


@dataclass(frozen=True)
class Command:
    argv: list[str]
    stdin: str = ""


def quiet_command(argv: Sequence[str]) -> Command:
    match list(argv):
        case [shell, "-i", "-c", script] | [shell, "-c", script] if (
            posixpath.basename(shell) in _POSIX_SHELLS
        ):
            return Command([shell, "-s"], f"set -m; eval {shlex.quote(script)} </dev/null\n")
        case [shell, "-i", "-c", script]:
            return Command([shell, "-c", script])
    return Command(list(argv))
