"""What a job sees: variables, GPUs and its virtualenv."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from moorage.v1 import agent_pb2 as pb
from moorage.v1.resources_pb2 import Gpu, Hardware
from moorage.v1.spec_pb2 import EnvVar
from tests.agent.hosts import job, processes_with

SETUP_FAILED = pb.JOB_ENDING_SETUP_FAILED


async def variables(host, **settings):
    lines = (await host.output(argv=["env"], **settings)).splitlines()
    return dict(line.split("=", 1) for line in lines if "=" in line)


def declared(*indexes):
    return Hardware(gpus=[Gpu(vendor="nvidia", index=index, declared=True) for index in indexes])


@pytest.fixture
def wheels(tmp_path):
    """A folder with the package `buoy`, which has a console script."""
    (tmp_path / "wheels").mkdir()
    with zipfile.ZipFile(tmp_path / "wheels/buoy-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("buoy.py", "import sys\ndef main(): print(sys.prefix)\n")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: buoy\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\nbuoy = buoy:main\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"buoy-1.dist-info/{name}", text)
    return tmp_path / "wheels"


async def test_variables_expand_once_against_what_came_before(host, image):
    env = [
        EnvVar(name="SECRET", value="pa$HOME", literal=True),
        EnvVar(name="A", value="${SECRET}/$LATER/$5/${/$"),
        EnvVar(name="LATER", value='it\'s "$(text)" `too`'),
        EnvVar(name="B", value="$HOME:$DSTACK_WORKING_DIR"),
        EnvVar(name="BEFORE", value="$PATH"),
        EnvVar(name="PATH", value="/tools:$PATH"),
    ]
    seen = await variables(host, image=image, env=env)
    assert seen["A"] == "pa$HOME/$LATER/$5/${/$"
    assert seen["LATER"] == 'it\'s "$(text)" `too`'
    assert seen["B"] == f"{seen['HOME']}:{seen['DSTACK_WORKING_DIR']}"
    assert seen["PATH"] == "/tools:" + seen["BEFORE"]
    assert "/bin" in seen["BEFORE"].split(":")


async def test_a_variable_that_cannot_be_set_is_named(host):
    doubling = [EnvVar(name="A", value="x")] + [EnvVar(name="A", value="$A$A")] * 60
    assert "A is over" in await host.failure(SETUP_FAILED, env=doubling)
    assert "B holds a NUL" in await host.failure(SETUP_FAILED, env={"B": "a\0b"})


async def test_the_servers_secrets_reach_no_job(idle_host, monkeypatch):
    for name in ("MOORAGE_TOKEN", "AWS_SECRET_ACCESS_KEY", "UV_PUBLISH_TOKEN", "PIP_TARGET"):
        monkeypatch.setenv(name, "hidden")
    monkeypatch.setenv("PIP_INDEX_URL", "http://127.0.0.1:1/simple")
    await idle_host.link.ensure_agent()
    seen = await variables(idle_host)
    assert "hidden" not in seen.values()
    assert seen["PIP_INDEX_URL"] == "http://127.0.0.1:1/simple"
    assert "MOORAGE_TOKEN" not in idle_host.agent().environ()


async def test_a_jobs_secret_is_in_no_file_and_no_arguments(host, image):
    await host.begin(job("echo ready; sleep 600", image=image, env={"KEY": "s3cr3t-value"}))
    files = [path for path in host.directory.rglob("*") if path.is_file()]
    assert [path for path in files if b"s3cr3t-value" in path.read_bytes()] == []
    assert processes_with("s3cr3t-value") == []


async def test_the_mpi_hostfile_lists_the_nodes(host, image):
    env = {"DSTACK_NODES_IPS": "10.0.0.1\n10.0.0.2", "DSTACK_GPUS_PER_NODE": "8"}
    hostfile = await host.output('cat "$DSTACK_MPI_HOSTFILE"', image=image, env=env)
    assert hostfile == "10.0.0.1 slots=8\n10.0.0.2 slots=8\n"


async def test_a_job_sees_only_its_gpus(host, image):
    seen = await variables(host, image=image, share=declared(2, 3))
    assert seen["CUDA_VISIBLE_DEVICES"] == "2,3"
    env = {"CUDA_VISIBLE_DEVICES": "1,5"}
    seen = await variables(host, image=image, share=declared(2, 3), env=env)
    assert seen["CUDA_VISIBLE_DEVICES"] == "3"


async def test_a_process_without_gpus_sees_none(host):
    seen = await variables(host, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["CUDA_DEVICE_ORDER"]) == ("", "PCI_BUS_ID")


async def test_a_job_that_only_echoes_builds_no_virtualenv(host):
    assert (
        await host.output('test ! -e "$VIRTUAL_ENV/pyvenv.cfg" && echo hi', python="3.99") == "hi\n"
    )


@pytest.mark.parametrize(
    "installer", ["pip", "pip3", "python -m pip", "uv pip", '"$DSTACK_VENV_DIR/bin/python" -m pip']
)
async def test_every_way_to_install_goes_into_the_jobs_virtualenv(host, wheels, installer):
    system = "--system" if installer == "uv pip" else ""
    script = f"""{installer} install -q {system} --no-index -f '{wheels}' buoy && buoy &&
        python3 -c 'import buoy; buoy.main()' && echo "$DSTACK_VENV_DIR" """
    lines = (await host.output(script)).splitlines()
    assert lines[-3:] == [lines[-1]] * 3
    assert lines[-1].startswith(str(host.directory))
    assert (await host.run(job("python -c 'import buoy'"))).report.exit_code == 1


async def test_first_uses_at_once_share_one_virtualenv(host):
    script = """for n in 1 2 3 4 5 6; do python -c 'import os, sys
os.write(1, b"%r " % (sys.prefix == os.environ["VIRTUAL_ENV"]))' & done; wait
        python -c 'from pip import __version__'"""
    assert await host.output(script) == "True " * 6


async def test_the_users_index_settings_apply_but_cannot_be_changed(
    idle_host, wheels, tmp_path, monkeypatch
):
    config = tmp_path / "config/pip/pip.conf"
    config.parent.mkdir(parents=True)
    config.write_text(settings := f"[global]\nno-index = true\nfind-links = {wheels}\n")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    await idle_host.link.ensure_agent()
    await idle_host.output("pip install -q buoy && pip config --user set global.timeout 1")
    assert config.read_text() == settings


async def test_the_python_version_asked_for_is_used(idle_host, tmp_path, monkeypatch):
    version, python = other_python()
    (tmp_path / "bin").mkdir()
    (tmp_path / f"bin/python{version}").symlink_to(python)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    await idle_host.link.ensure_agent()
    output = await idle_host.output(f"python -V; python{version} -V", python=version)
    assert output.count(f"Python {version}.") == 2


async def test_a_python_that_cannot_be_had_fails_with_uvs_message(host):
    seen = await host.run(job("python -V", python="3.99", env={"UV_PYTHON_DOWNLOADS": "never"}))
    assert seen.report.exit_code != 0
    assert "No interpreter found for Python 3.99" in seen.text


def other_python():
    """Another version of Python on this machine, from the path or from beside this one."""
    for minor in {10, 11, 12, 13, 14} - {sys.version_info.minor}:
        name = f"python3.{minor}"
        for python in (shutil.which(name), *Path(sys.base_prefix).parent.glob(f"*/bin/{name}")):
            if (
                python
                and not subprocess.run([python, "-V"], capture_output=True, check=False).returncode
            ):
                return f"3.{minor}", python
    pytest.skip("this machine has only one version of Python")
