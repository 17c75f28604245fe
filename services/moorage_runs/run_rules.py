"""What a run's jobs add up to: its status, and the root cause of its end."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from moorage.v1 import common_pb2, jobs_pb2, runs_pb2
from moorage.v1.common_pb2 import Cause, Wait
from moorage.v1.jobs_pb2 import Gang, Job
from moorage_kit.clock import instant
from moorage_kit.names import new_id
from moorage_kit.waits import caused, expired, waiting
from moorage_kit.wording import spoken_duration
from moorage_runs import retry_rules as retry
from moorage_runs.tables import Run

_PAUSE = "retry"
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


def planned_gang(run_name: str, random: Random) -> Gang:
    job = Job(id=new_id(random), name=f"{run_name}-0-0", status=jobs_pb2.JOB_STATUS_SUBMITTED)
    return Gang(id=new_id(random), jobs=[job])


def after_gang(run: Run, gang: Gang, now: float) -> Run:
    """A cause is written once, from this attempt alone. Exits that follow are its consequences."""
    run = replace(run, gang=gang, gang_created=True, wait=run.wait if _pausing(run) else None)
    if run.cause is None and run.setback is None:
        run = _judged(run, now)
    all_final = all(job.status in _FINAL for job in gang.jobs)
    if run.cause is not None:
        run = replace(run, exit_code=_exit_code(run, gang.jobs), wait=None)
        return replace(run, ended_at=now, finished_at=now, sealed_spec=None) if all_final else run
    if run.setback is not None and all_final and not _pausing(run):
        # Only now, so that two copies of a job never run.
        crashes = retry.crashes_after(run, run.setback)
        pause_s = retry.pause_s(crashes)
        message = f"attempt {run.attempt + 1} starts after a pause of {spoken_duration(pause_s)}. "
        message += run.setback.message.removesuffix(".")
        return replace(run, crashes=crashes, wait=waiting(None, _PAUSE, message, now, pause_s))
    return run


def retry_is_due(run: Run, now: float) -> bool:
    return run.cause is None and expired(run.wait, _PAUSE, now)


def next_attempt(run: Run, gang: Gang, now: float) -> Run:
    return replace(
        run,
        attempt=run.attempt + 1,
        gang=gang,
        gang_created=False,
        setback=None,
        retry_since=now if retry.had_an_instance(run) else run.retry_since,
        wait=waiting(None, "jobs", "creating its jobs", now, None),
    )


def _pausing(run: Run) -> bool:
    return run.wait is not None and run.wait.kind == _PAUSE


def _judged(run: Run, now: float) -> Run:
    jobs = run.gang.jobs
    if (culprit := root_failure(jobs)) is not None:
        which = f"{culprit.name}: " if len(jobs) > 1 else ""
        failure = caused(culprit.cause.reason, which + culprit.cause.message, now)
        if (refusal := retry.refusal_to_retry(run, failure, now)) is None:
            return replace(run, setback=failure)
        failure.message += refusal.note
        return replace(run, cause=failure)
    if all(job.HasField("cause") for job in jobs):
        done = caused(common_pb2.REASON_ALL_JOBS_DONE, "Every job exited with code 0.", now)
        return replace(run, cause=done)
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
    cause = run.cause or run.setback
    if cause is None or not untold:
        return None
    reason = _JOB_REASON_BY_RUN_REASON.get(cause.reason, common_pb2.REASON_TERMINATED_BY_SERVER)
    return Cause(reason=reason, message=cause.message, time=cause.time)


def run_status(run: Run) -> runs_pb2.RunStatus.ValueType:
    if run.cause is not None:
        final = _STATUS_BY_REASON.get(run.cause.reason, runs_pb2.RUN_STATUS_FAILED)
        return runs_pb2.RUN_STATUS_TERMINATING if run.ended_at is None else final
    if run.setback is not None or any(job.waiting_for.kind == "queue" for job in run.gang.jobs):
        return runs_pb2.RUN_STATUS_PENDING
    statuses = {job.status for job in run.gang.jobs}
    if jobs_pb2.JOB_STATUS_RUNNING in statuses:
        return runs_pb2.RUN_STATUS_RUNNING
    if statuses == {jobs_pb2.JOB_STATUS_SUBMITTED}:
        return runs_pb2.RUN_STATUS_SUBMITTED
    return runs_pb2.RUN_STATUS_PROVISIONING


def run_wait(run: Run) -> Wait | None:
    of_jobs = (job.waiting_for for job in run.gang.jobs if job.HasField("waiting_for"))
    return run.waiting_for or next(of_jobs, None)
