"""A real scheduler and real workers, each a process that listens on loopback alone."""

import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from small_codecs import (
    BLOCK_ROWS,
    create_small_codec,
    damage_block,
    generate_noise,
    generate_readings,
    get_byte_model,
)
from support import SIMULATED_MACHINES, generate_prose

pytest.importorskip("distributed")

import distributed
import numpy as np

from bitfold.coding import cluster

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
DATA = generate_prose(7 * BLOCK_ROWS) + generate_noise(BLOCK_ROWS) + generate_prose(30)


class LocalProcesses:
    def __init__(self, directory):
        self._directory, self.processes = directory, []

    def start(self, program, *arguments, limits=None):
        command = [sys.executable, "-m", f"distributed.cli.{program}", *arguments, *LOOPBACK]
        command += ["--scheduler-file", "scheduler.json"]
        with (self._directory / "log").open("ab") as log:
            environment = os.environ | (limits or {})
            process = subprocess.Popen(command, cwd=self._directory, env=environment, stderr=log)
        self.processes.append(process)

    def start_worker(self, limits=None):
        self.start("dask_worker", "--nthreads", "1", "--no-nanny", limits=limits)

    def wait_for_address(self):
        while self.processes[0].poll() is None:
            try:
                return json.loads((self._directory / "scheduler.json").read_text())["address"]
            except (OSError, ValueError):
                time.sleep(0.05)
        pytest.fail((self._directory / "log").read_text())


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    machines = LocalProcesses(tmp_path_factory.mktemp("cluster"))
    try:
        machines.start("dask_scheduler", "--port", "0")
        machines.start_worker()
        machines.start_worker(SIMULATED_MACHINES["sse4"])
        yield machines
    finally:
        for process in machines.processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def client(machines):
    with distributed.Client(machines.wait_for_address(), set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
        yield client


def test_heterogeneous_workers_write_the_local_bytes(shell, client):
    Path("t").mkdir()
    for seed in range(4):
        Path(f"t/{seed}").write_bytes(DATA[: 50 + 500 * seed])
    remote = f"--scheduler {client.scheduler.address}"
    shell.run_ok("compress -m m -r t -o local")
    shell.run_ok(f"compress -m m -r t -o remote {remote}")
    shell.run_ok(f"decompress -m m -r local -o back {remote}")
    assert (shell.snapshot_tree("remote"), shell.snapshot_tree("back")) == (
        shell.snapshot_tree("local"),
        shell.snapshot_tree("t"),
    )
    workers = client.run(
        lambda dask_worker: (dask_worker.state.executed_count, [*dask_worker.plugins])
    )
    assert all(executed and "bitfold" not in str(plugins) for executed, plugins in workers.values())


def test_arrays_and_damage_fare_as_on_one_machine(shell, client):
    np.save("a.npy", generate_readings(3 * BLOCK_ROWS))
    remote = f"--scheduler {client.scheduler.address}"
    blob = shell.run_ok("compress -m arrays -c a.npy").out
    assert shell.run_ok(f"compress -m arrays -c a.npy {remote}").out == blob
    shell.assert_rejected(
        f"decompress -m arrays -o b {remote}", "block at byte", damage_block(blob, 2)
    )


@pytest.mark.parametrize("block_count", [0, 4])
def test_a_stopped_worker_loses_its_blocks_to_the_other(
    shell, machines, client, monkeypatch, block_count
):
    submit, futures, process = cluster.Cluster._submit_job, [], machines.processes[2]

    def stop_and_submit(*arguments):
        if len(futures) == block_count:
            process.send_signal(signal.SIGSTOP)
        futures.append(submit(*arguments))
        return futures[-1]

    monkeypatch.setattr(cluster.Cluster, "_submit_job", stop_and_submit)
    monkeypatch.setattr(cluster, "HEARTBEAT_TIMEOUT_SECONDS", 2)
    try:
        blob = shell.run_ok(f"compress -m m --scheduler {client.scheduler.address}", DATA).out
        assert len(client.nthreads()) == 2  # Dask has not yet removed the stopped worker.
    finally:
        process.send_signal(signal.SIGCONT)
    assert len(futures) > block_count
    assert blob == shell.run_ok("compress -m m", DATA).out


def test_a_client_that_never_closes_leaves_nothing_on_the_scheduler(client):
    def get_state(dask_scheduler):
        return [*dask_scheduler.worker_plugins], len(dask_scheduler.tasks)

    codec = create_small_codec(get_byte_model())
    with cluster.Cluster(client.scheduler.address) as connection:
        codec.write(io.BytesIO(), io.BytesIO(DATA), codec.options(), starmap=connection.starmap)
        plugins, task_count = client.run_on_scheduler(get_state)
        assert task_count > 0
        assert "bitfold" not in str(plugins)
        connection._client.close()  # All that the scheduler sees of a killed client.
        deadline = time.monotonic() + 60
        while client.run_on_scheduler(get_state)[1]:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_workers_killed_midway_cost_time_alone_until_none_is_left(
    shell, machines, client, monkeypatch
):
    submit, submitted, killed_workers = cluster.Cluster._submit_job, [], machines.processes[1:]

    def submit_and_kill(*arguments):
        submitted.append(submit(*arguments))
        if len(submitted) == 4:
            killed_workers.pop().kill()
        return submitted[-1]

    monkeypatch.setattr(cluster.Cluster, "_submit_job", submit_and_kill)
    remote = f"--scheduler {client.scheduler.address}"
    assert (
        shell.run_ok(f"compress -m m {remote}", DATA).out == shell.run_ok("compress -m m", DATA).out
    )
    assert len(killed_workers) == 1
    submitted.clear()
    monkeypatch.setattr(cluster, "RESPONSE_TIMEOUT_SECONDS", 2)
    shell.assert_rejected(f"compress -m m -o out {remote}", "has no workers", DATA)


@pytest.mark.parametrize("listening", [False, True])
def test_an_unreachable_scheduler_is_named_and_nothing_is_written(shell, monkeypatch, listening):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as silent_server:
        silent_server.bind(("127.0.0.1", 0))
        if listening:
            silent_server.listen()
        address = f"tcp://127.0.0.1:{silent_server.getsockname()[1]}"
        shell.assert_rejected(
            f"compress -m m m --scheduler {address}", f"reach the Dask scheduler at {address}"
        )


def test_a_missing_extra_names_the_install_command(shell, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "bitfold.coding.cluster")
    shell.assert_rejected("compress -m m m --scheduler nowhere", "pip install '.[dask]'")
