"""Turns a run's spec into the jobs that carry it out."""

import hashlib
import posixpath
import shlex
import sys
from collections.abc import Sequence

from google.protobuf.duration_pb2 import Duration

from moorage.v1.agent_pb2 import Workload
from moorage.v1.jobs_pb2 import CreateGangRequest, JobSpec
from moorage.v1.resources_pb2 import TimeLimit
from moorage.v1.spec_pb2 import EnvVar, RunSpec
from moorage_kit.clock import timestamp
from moorage_runs.retry_rules import wait_for_capacity_until
from moorage_runs.tables import Run

PYTHON_PLACEHOLDER = "{python}"

_STOP_DURATION = Duration(seconds=10)


def gang_request(run: Run, spec: RunSpec, default_image: str) -> CreateGangRequest:
    workload = _workload(run, spec, default_image)
    return CreateGangRequest(
        project=run.project,
        gang_id=run.gang.id,
        run=run.target,
        placement=spec.placement,
        wait_until=timestamp(wait_for_capacity_until(run)),
        jobs=[
            JobSpec(
                id=job.id,
                name=job.name,
                job_num=job.job_num,
                replica_num=job.replica_num,
                resources=spec.resources,
                workload=workload,
            )
            for job in run.gang.jobs
        ],
    )


def image_for(spec: RunSpec, default_image: str) -> str:
    """Empty for a job that can run as a process."""
    if spec.image or not _needs_own_file_system(spec):
        return spec.image
    python = spec.python or f"{sys.version_info.major}.{sys.version_info.minor}"
    return default_image.replace(PYTHON_PLACEHOLDER, python)


def script(commands: Sequence[str]) -> str:
    """Each item is a group of its own, so that a comment, `&` or `||` in it reaches no other."""
    return " && ".join(f"{{ :; {command.strip()}\n}}" for command in commands)


def _needs_own_file_system(spec: RunSpec) -> bool:
    targets = [spec.repo.path, *(file.path for file in spec.files)]
    return bool(
        spec.working_dir
        or spec.user
        or any(
            posixpath.normpath(m.instance_path) != posixpath.normpath(m.path) for m in spec.mounts
        )
        or any(map(_leaves_the_job, targets))
    )


def _leaves_the_job(path: str) -> bool:
    relative = posixpath.normpath(path.removeprefix("~/"))
    return relative.startswith("/") or relative.split("/")[0] == ".."


def _argv(spec: RunSpec) -> list[str]:
    commands = spec.task.commands
    if spec.entrypoint:
        return [*shlex.split(spec.entrypoint), *commands]
    if not commands:
        return []
    shell = spec.shell or ("sh" if spec.image else "bash")
    return [posixpath.join("/bin", shell), "-i", "-c", script(commands)]


def _workload(run: Run, spec: RunSpec, default_image: str) -> Workload:
    image = image_for(spec, default_image)
    variables = {
        "DSTACK_RUN_NAME": run.name,
        "DSTACK_RUN_ID": run.id,
        "DSTACK_REPO_ID": _repo_id(spec),
        "MOORAGE_ATTEMPT": str(run.attempt),
    }
    resources = spec.resources
    return Workload(
        image=image,
        argv=_argv(spec),
        python="" if image else spec.python,
        registry_auth=spec.registry_auth if spec.HasField("registry_auth") else None,
        user=spec.user,
        # A process has all of the server's privileges as it is.
        privileged=spec.privileged and bool(image),
        working_dir=spec.working_dir,
        env=[*(EnvVar(name=k, value=v, literal=True) for k, v in variables.items()), *spec.env],
        mounts=spec.mounts,
        files=spec.files,
        repo=spec.repo if spec.HasField("repo") else None,
        shm_size_gb=resources.shm_size_gb if resources.HasField("shm_size_gb") else None,
        max_duration=_duration(spec.max_duration, None),
        stop_duration=_duration(spec.stop_duration, _STOP_DURATION),
    )


def _repo_id(spec: RunSpec) -> str:
    if spec.repo.HasField("remote"):
        return hashlib.sha256(spec.repo.remote.url.encode()).hexdigest()[:24]
    return spec.repo.archive_digest[:24] or "none"


def _duration(limit: TimeLimit, default: Duration | None) -> Duration | None:
    if limit.HasField("duration"):
        return limit.duration
    return None if limit.HasField("off") else default
