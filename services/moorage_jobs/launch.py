"""The start call for a job: its workload, its blocks, and what it is told about its peers."""

from google.protobuf.duration_pb2 import Duration

from moorage.v1.agent_pb2 import AgentStart, Workload
from moorage.v1.fleet_pb2 import Assignment, Reservation
from moorage.v1.spec_pb2 import EnvVar
from moorage_jobs.tables import Job
from moorage_kit.timeouts import Timeouts

_LOG_LIMIT_BYTES = 10 * 1024**3


def seat_of(job: Job, reservation: Reservation) -> Assignment:
    return next(seat for seat in reservation.assignments if seat.holder_id == job.id)


def start_call(
    job: Job, workload: Workload, reservation: Reservation, timeouts: Timeouts
) -> AgentStart:
    seat, nodes = seat_of(job, reservation), reservation.assignments
    variables = {
        "DSTACK_JOB_ID": job.id,
        "DSTACK_NODE_RANK": job.job_num,
        "DSTACK_NODES_NUM": len(nodes),
        "DSTACK_MASTER_NODE_IP": nodes[0].instance.address,
        "DSTACK_NODES_IPS": "\n".join(node.instance.address for node in nodes),
        "DSTACK_GPUS_PER_NODE": len(seat.share.gpus),
        "DSTACK_GPUS_NUM": sum(len(node.share.gpus) for node in nodes),
    }
    # Merging appends, so the user's variables come later and win.
    merged = Workload(
        env=[EnvVar(name=k, value=str(v), literal=True) for k, v in variables.items()]
    )
    merged.MergeFrom(workload)
    pull_stall = Duration()
    pull_stall.FromMilliseconds(round(timeouts.pull_stall_s * 1000))
    return AgentStart(
        job_id=job.id,
        workload=merged,
        blocks=seat.blocks,
        share=seat.share,
        pull_stall=pull_stall,
        log_limit_bytes=_LOG_LIMIT_BYTES,
    )
