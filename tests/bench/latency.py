"""Times one job at a time on an idle instance, as a client of the SDK sees it."""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path

import moorage
from tests.support.homes import Home, SplitHome
from tests.support.postgres import Postgres, server_programs

WARM_UPS = 3
# Lets the last sample's clean-up finish, so that the instance and the server really are idle.
REST_S = 0.15


def sample(client, gate):
    """Returns the seconds from submit to running, and from exit to free."""
    task = moorage.Task(commands=[f"read line < {gate}"])
    began = time.perf_counter()
    run = client.runs.submit(task)
    next(state for state in run.watch() if state.status == "running")
    to_running = time.perf_counter() - began

    fleet = client.fleets.get("default").watch()
    assert next(fleet).instances[0].busy_blocks == 1
    time.sleep(REST_S)
    with gate.open("w") as line:
        # The job exits on reading this, so its own last moments are counted against us.
        began = time.perf_counter()
        line.write("\n")
    next(state for state in fleet if state.instances[0].busy_blocks == 0)
    to_free = time.perf_counter() - began
    assert run.wait().status == "done"
    time.sleep(REST_S)
    return to_running, to_free


def measure(title, home, count):
    gate = home.work / "gate"
    os.mkfifo(gate)
    with home.client() as client:
        samples = [sample(client, gate) for _ in range(WARM_UPS + count)][WARM_UPS:]
    print(f"{title}, {count} jobs")
    for name, seconds in zip(
        ("submit to running", "exit to free"), zip(*samples, strict=True), strict=True
    ):
        median, p90, most = (
            1000 * s
            for s in (
                statistics.median(seconds),
                statistics.quantiles(seconds, n=10)[-1],
                max(seconds),
            )
        )
        print(f"  {name:<18} median {median:6.1f} ms   p90 {p90:6.1f} ms   max {most:6.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=50)
    count = parser.parse_args().jobs
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Home(Path(scratch))) as home:
        measure("One process on SQLite", home, count)
    if server_programs() is None:
        print("LEFT OUT: four processes on PostgreSQL, which needs initdb and pg_ctl.")
        return
    with (
        tempfile.TemporaryDirectory() as scratch,
        Postgres(durable=True) as postgres,
        contextlib.closing(SplitHome(Path(scratch), postgres.new_database())) as home,
    ):
        home.start()
        measure("Four processes on PostgreSQL", home, count)


if __name__ == "__main__":
    main()
