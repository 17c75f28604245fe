import pytest

from tests.agent.hosts import Host
from tests.fakes.images import busybox_image


@pytest.fixture
def idle_host(tmp_path):
    """A directory whose agent has not started. Its path is awkward, and too long for a socket."""
    directory = tmp_path / ("it's 100% a host " + "x" * 90)
    directory.mkdir()
    host = Host(directory)
    yield host
    destroyed = host.destroy()
    assert destroyed.returncode == 0, destroyed.stderr


@pytest.fixture
async def host(idle_host):
    await idle_host.link.ensure_agent()
    yield idle_host
    log = idle_host.directory / "agent.log"
    assert not log.exists() or log.read_text() == ""


@pytest.fixture(params=["process", pytest.param("docker", marks=pytest.mark.docker)])
def image(request):
    """Runs a test in both runtimes."""
    return busybox_image() if request.param == "docker" else ""
