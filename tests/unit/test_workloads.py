import subprocess

import pytest

from moorage_runs.workloads import image_for, script
from tests.support.runs import task


@pytest.mark.parametrize(
    ("fields", "image"),
    [
        ({}, ""),
        ({"privileged": True, "python": "3.12"}, ""),
        ({"mounts": [{"instance_path": "/data/", "path": "/data"}]}, ""),
        ({"files": [{"path": "~/.netrc"}, {"path": "a/../b"}], "repo": {"path": "~"}}, ""),
        ({"image": "mine"}, "mine"),
        ({"python": "3.10", "working_dir": "/work"}, "python:3.10"),
        ({"python": "3.10", "user": "nobody"}, "python:3.10"),
        ({"python": "3.10", "mounts": [{"instance_path": "/a", "path": "/b"}]}, "python:3.10"),
        ({"python": "3.10", "files": [{"path": "/etc/tool.conf"}]}, "python:3.10"),
        ({"python": "3.10", "files": [{"path": "a/../../b"}]}, "python:3.10"),
        ({"python": "3.10", "repo": {"path": "~/../src"}}, "python:3.10"),
    ],
)
def test_a_job_is_a_process_unless_it_needs_a_file_system_of_its_own(fields, image):
    assert image_for(task("true", **fields), "python:{python}") == image


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize(
    ("commands", "output", "code"),
    [
        (["echo a # note", "# only a note", "", "echo b;"], "a\nb\n", 0),
        (["cat <<END\nhere\nEND\n", "echo b"], "here\nb\n", 0),
        (["true &", "wait", "echo b"], "b\n", 0),
        (["false\necho one item", "echo b"], "one item\nb\n", 0),
        (["(exit 3)", "echo no; echo no", "false || echo no"], "", 3),
    ],
)
def test_each_command_stands_alone_and_the_first_failure_ends_the_script(
    shell, commands, output, code
):
    done = subprocess.run(
        [shell, "-c", script(commands)], capture_output=True, text=True, check=False
    )
    assert (done.stdout, done.returncode) == (output, code)
