"""What a run's jobs add up to: its status, and the root cause of its end."""

from collections.abc import Sequence
from dataclasses import replace

from moorage.v1 import common_pb2, jobs_pb2, runs_pb2
from moorage.v1.common_pb2 import Cause, Wait
from moorage.v1.jobs_pb2 import Gang, Job
from moorage_kit.clock import instant
from moorage_kit.waits import caused
from moorage_runs.tables import Run

_FINAL = (
    jobs_pb2.JOB_STATUS_TERMINATED,
    jobs_pb2.JOB_STATUS_ABORTED,
    jobs_pb2.JOB_STATUS_FAILED,
    jobs_pb2.JOB_STATUS_DONE,
)
_LOST_MACHINE = (
    common_pb2.REASON_INSTANCE_UNREACHABLE,
    common_pb2.REASON_INTERRUPTED_BY_NO_CAPACITY,
)
# Every other reason is a failure.
_STATUS_BY_REASON = {
    common_pb2.REASON_ALL_JOBS_DONE: runs_pb2.RUN_STATUS_DONE,
    common_pb2.REASON_STOPPED_BY_USER: runs_pb2.RUN_STATUS_TERMINATED,
    common_pb2.REASON_ABORTED_BY_USER: runs_pb2.RUN_STATUS_TERMINATED,
}
_JOB_REASON_BY_RUN_REASON = {
    common_pb2.REASON_STOPPED_BY_USER: common_pb2.REASON_TERMINATED_BY_USER,
    common_pb2.REASON_ABORTED_BY_USER: common_pb2.REASON_ABORTED_BY_USER,
}


def after_gang(run: Run, gang: Gang, now: float) -> Run:
    """The cause is written once. Exits that follow it are its consequences."""
    run = replace(run, gang=gang, gang_created=True, wait=None)
    culprit = root_failure(gang.jobs)
    if run.cause is None and culprit is not None:
        which = f"{culprit.name}: " if len(gang.jobs) > 1 else ""
        run = replace(run, cause=caused(culprit.cause.reason, which + culprit.cause.message, now))
    elif run.cause is None and all(job.HasField("cause") for job in gang.jobs):
        run = replace(
            run, cause=caused(common_pb2.REASON_ALL_JOBS_DONE, "Every job exited with code 0.", now)
        )
    if run.cause is None:
        return run
    run = replace(run, exit_code=_exit_code(run, gang.jobs))
    if all(job.status in _FINAL for job in gang.jobs):
        return replace(run, ended_at=now, finished_at=now, sealed_spec=None)
    return run


def root_failure(jobs: Sequence[Job]) -> Job | None:
    """A lost machine outranks a failure to start, which outranks the earliest exit."""

    def rank(job: Job) -> tuple[bool, bool, bool, float]:
        return (
            job.cause.reason == common_pb2.REASON_TERMINATED_BY_SERVER,
            job.cause.reason not in _LOST_MACHINE,
            job.HasField("start_time"),
            instant(job.cause.time),
        )

    done = (common_pb2.REASON_UNSPECIFIED, common_pb2.REASON_DONE_BY_RUNNER)
    return min((job for job in jobs if job.cause.reason not in done), key=rank, default=None)


def _exit_code(run: Run, jobs: Sequence[Job]) -> int | None:
    if run.exit_code is not None:
        return run.exit_code
    decider = root_failure(jobs) or next(iter(jobs), Job())
    return decider.exit_code if decider.HasField("exit_code") else None


def stop_cause(run: Run) -> Cause | None:
    """What to tell the run's jobs, if any of them may still need telling."""
    untold = any(not job.HasField("cause") or run.abort for job in run.gang.jobs)
    if run.cause is None or not untold:
        return None
    reason = _JOB_REASON_BY_RUN_REASON.get(run.cause.reason, common_pb2.REASON_TERMINATED_BY_SERVER)
    return Cause(reason=reason, message=run.cause.message, time=run.cause.time)


def run_status(run: Run) -> runs_pb2.RunStatus.ValueType:
    if run.cause is not None:
        final = _STATUS_BY_REASON.get(run.cause.reason, runs_pb2.RUN_STATUS_FAILED)
        return runs_pb2.RUN_STATUS_TERMINATING if run.ended_at is None else final
    statuses = {job.status for job in run.gang.jobs}
    if jobs_pb2.JOB_STATUS_RUNNING in statuses:
        return runs_pb2.RUN_STATUS_RUNNING
    if statuses == {jobs_pb2.JOB_STATUS_SUBMITTED}:
        return runs_pb2.RUN_STATUS_SUBMITTED
    return runs_pb2.RUN_STATUS_PROVISIONING


def run_wait(run: Run) -> Wait | None:
    of_jobs = (job.waiting_for for job in run.gang.jobs if job.HasField("waiting_for"))
    return run.waiting_for or next(of_jobs, None)
