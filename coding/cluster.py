"""Codes blocks on a Dask cluster. Blocks are independent and exact, so the bytes do not change.

Only the client accesses files. It assigns each block to a worker itself, and reassigns it if that
worker dies or stops sending heartbeats, for which Dask alone would wait five minutes. No operation
involves more than one worker. The cluster holds only this client's futures, which the scheduler
releases when the client disconnects, for any reason.
"""

import contextlib
import functools
import logging
import pickle
import threading
import time
import uuid
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from typing import Any, Self

from bitfold.coding.codec import Codec
from bitfold.coding.kernels.fork_safety import ForkSafeLock
from bitfold.errors import BitfoldError, DeviceError, MissingExtraError, get_first_line

try:
    import dask.config
    import distributed
except ImportError as error:
    raise MissingExtraError("--scheduler", "dask") from error

CONNECT_TIMEOUT_SECONDS = 10
RESPONSE_TIMEOUT_SECONDS = 15  # For a reply from the scheduler, or for a first worker.
HEARTBEAT_TIMEOUT_SECONDS = 10  # Without a heartbeat for this long, a worker gets no blocks.
_HEARTBEAT_SECONDS_PER_WORKER = 0.02  # Dask's heartbeat interval grows by 0.005 s for each worker.
_MAX_ATTEMPT_COUNT = 4  # For one block, which may be what kills its workers.
_SHUTDOWN_TIMEOUT_SECONDS = 5
_POLL_SECONDS = 0.5
_BLOCKS_PER_THREAD = 2  # In flight: one that is being coded, and one in transfer.

_LOAD_LOCK = ForkSafeLock()  # On a worker, so that its threads load a model once.


@dataclass(eq=False)
class _Worker:
    """The client's record of a worker."""

    address: str
    thread_count: int
    is_responsive: bool = True
    task_count: int = 0  # This client's unfinished blocks.
    models: dict[bytes, Future[Any]] = field(default_factory=dict)  # Uploads, by model identity.


class _AttemptFailedError(Exception):
    """A worker was lost before it returned a block's result. Another worker may succeed."""


class Cluster:
    """A connection to a scheduler, whose `starmap` a `Codec` can code its blocks with.

    Several threads may each be coding a file.

    Args:
        address: The scheduler's address, such as "tcp://10.0.0.1:8786".
        device: The device on which workers code.
        threads: The number of threads that code one block.

    Raises:
        DeviceError: The scheduler does not answer within `CONNECT_TIMEOUT_SECONDS`.
    """

    def __init__(self, address: str, device: str = "cpu", threads: int = 1) -> None:
        self._address, self._device, self._thread_count = address, device, threads
        self._models: dict[bytes, bytes] = {}  # Pickled arguments of `Codec`, by model identity.
        self._workers: dict[str, _Worker] = {}  # By address.
        self._lock, self._in_flight_count, self._closed = ForkSafeLock(), 0, False
        self._refresh_lock, self._refreshed_at = ForkSafeLock(), -_POLL_SECONDS
        self._refresh_error: DeviceError | None = None
        # The latest heartbeat by the scheduler's clock, and when it was first seen by ours.
        self._latest_heartbeat, self._latest_heartbeat_seen_at = 0.0, 0.0
        with contextlib.ExitStack() as stack:
            stack.enter_context(_suppress_logging())
            connect = functools.partial(
                distributed.Client, address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False
            )
            with self._wrap_dask_errors("cannot reach"):
                self._client = _run_in_background(connect).result(1.2 * CONNECT_TIMEOUT_SECONDS)
            self._logging_context = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect, which releases the models and blocks. Threads that wait get an error."""
        if not self._closed:
            self._closed = True
            with self._logging_context:
                wait([_run_in_background(self._client.close)], _SHUTDOWN_TIMEOUT_SECONDS)

    @property
    def capacity(self) -> int:
        """The number of blocks in flight that keeps the workers busy. It bounds client memory."""
        thread_count = sum(worker.thread_count for worker in self._list_responsive_workers())
        return _BLOCKS_PER_THREAD * max(thread_count, 1)

    def starmap(self, method: Callable[..., Any], jobs: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """Run a codec's method on the workers.

        Args:
            method: A bound method of a `Codec`, whose last argument is its `Options`.
            jobs: The arguments of each call. At most `capacity` are read ahead.

        Yields:
            The results, in order.

        Raises:
            DeviceError: The scheduler is lost or has no responsive worker, a block lost its worker
                too often, or a worker raised an error that is not a `BitfoldError`.
        """
        futures: deque[Future[Any]] = deque()
        cancelled = threading.Event()
        try:
            for job in jobs:
                futures.append(self._submit_job(method, job, cancelled))
                # Each file may always have one block in flight, so none waits for another.
                while futures and (self._in_flight_count >= self.capacity or futures[0].done()):
                    yield self._collect_result(futures)
            while futures:
                yield self._collect_result(futures)
        finally:
            cancelled.set()
            with self._lock:
                self._in_flight_count -= len(futures)

    def _submit_job(
        self, method: Any, job: tuple[Any, ...], cancelled: threading.Event
    ) -> Future[Any]:
        codec: Codec = method.__self__
        identity = codec.file.identity
        with self._lock, self._wrap_dask_errors():
            if identity not in self._models:
                arguments = codec.file.strip_weights(), self._device, self._thread_count
                self._models[identity] = pickle.dumps(arguments)
            self._in_flight_count += 1
        return _run_in_background(
            lambda: self._run_task(identity, method.__name__, _Job(job), cancelled)
        )

    def _collect_result(self, futures: deque[Future[Any]]) -> Any:
        """Wait for the oldest of `futures`, remove it, and return its result."""
        while not wait([futures[0]], _POLL_SECONDS).done:
            self._refresh_workers()  # Raises if the connection is closed, also in a forked child.
        with self._wrap_dask_errors():
            result = futures[0].result()
        futures.popleft()
        with self._lock:
            self._in_flight_count -= 1
        return result

    def _run_task(
        self, identity: bytes, method_name: str, job: "_Job", cancelled: threading.Event
    ) -> Any:
        """Return a block's result, from the first of its workers that stays responsive."""
        failed_workers: list[_Worker] = []
        while True:
            with self._reserve_worker(failed_workers, cancelled) as worker:
                try:
                    return self._run_attempt(worker, identity, method_name, job, cancelled)
                except _AttemptFailedError as error:
                    failed_workers.append(worker)
                    if len(failed_workers) == _MAX_ATTEMPT_COUNT:
                        raise DeviceError(
                            f"a block failed {_MAX_ATTEMPT_COUNT} times on the Dask scheduler at "
                            f"{self._address}, last on the worker {worker.address}: {error}"
                        ) from error
            cancelled.wait(2 * _POLL_SECONDS)  # Until the list of workers shows the loss.

    @contextlib.contextmanager
    def _reserve_worker(
        self, failed_workers: list[_Worker], cancelled: threading.Event
    ) -> Iterator[_Worker]:
        """Count a block against the least loaded worker, preferring those not yet tried."""
        deadline = time.monotonic() + RESPONSE_TIMEOUT_SECONDS
        while not (workers := self._list_responsive_workers()) or cancelled.is_set():
            if cancelled.wait(_POLL_SECONDS) or time.monotonic() > deadline:
                raise DeviceError(
                    f"the Dask scheduler at {self._address} has no workers that respond"
                )
        with self._lock:
            worker = min(
                workers,
                key=lambda candidate: (
                    candidate in failed_workers,
                    candidate.task_count / candidate.thread_count,
                ),
            )
            worker.task_count += 1
        try:
            yield worker
        finally:
            with self._lock:
                worker.task_count -= 1

    def _run_attempt(
        self,
        worker: _Worker,
        identity: bytes,
        method_name: str,
        job: "_Job",
        cancelled: threading.Event,
    ) -> Any:
        """Run a block on `worker`. Raise the block's own error, or else `_AttemptFailedError`."""
        with self._lock:
            if identity not in worker.models:
                worker.models[identity] = _run_in_background(
                    lambda: self._upload_model(worker, identity)
                )
            upload = worker.models[identity]
        try:
            model = self._wait_for_worker(upload, worker, cancelled)
            task = self._client.submit(
                code_block, model, method_name, job, pure=False, workers=[worker.address]
            )
            with contextlib.ExitStack() as stack:
                stack.callback(task.release)  # The scheduler cancels a task that nobody holds.
                self._wait_for_worker(_watch_task(task), worker, cancelled)
                if task.status == "error":
                    raise task.exception()
                download = _run_in_background(lambda: self._download_result(task.key))
                return self._wait_for_worker(download, worker, cancelled)
        except _AttemptFailedError:
            with self._lock:
                is_upload_lost = upload.done() and (
                    upload.exception() is not None or upload.result().status != "finished"
                )
                if is_upload_lost and worker.models.get(identity) is upload:
                    del worker.models[identity]
            raise

    def _upload_model(self, worker: _Worker, identity: bytes) -> Any:
        """Send a model to `worker`, and return the Dask future that keeps it there.

        The scheduler retains a task's arguments, so the model arrives in one task and is held by
        another. `Client.scatter` would leak it if a stopped worker resumed after the client left.
        """
        token, placement = uuid.uuid4().hex, {"workers": [worker.address], "pure": False}
        delivery = self._client.submit(store_model, token, self._models[identity], **placement)
        _watch_task(delivery).result()
        model = self._client.submit(get_model, token, **placement)
        _watch_task(model).result()
        delivery.release()
        return model

    def _download_result(self, key: str) -> Any:
        # `Client.gather` batches concurrent requests, so one stopped worker would block them all.
        response = self._client.sync(self._client.scheduler.gather, keys=[key])
        if response["status"] != "OK":
            raise _AttemptFailedError("the result was lost")
        return response["data"][key]

    def _wait_for_worker(
        self, future: Future[Any], worker: _Worker, cancelled: threading.Event
    ) -> Any:
        """Return the result of an operation that depends on `worker`, while that is responsive."""
        while not wait([future], _POLL_SECONDS).done:
            self._refresh_workers()
            if cancelled.is_set() or not worker.is_responsive:
                raise _AttemptFailedError("the worker died or stopped responding")
        if error := future.exception():
            raise _AttemptFailedError(get_first_line(error)) from error
        return future.result()

    def _list_responsive_workers(self) -> list[_Worker]:
        self._refresh_workers()
        return [worker for worker in self._workers.values() if worker.is_responsive]

    def _refresh_workers(self) -> None:
        """Update the records from the scheduler, at most once in `_POLL_SECONDS`."""
        with self._refresh_lock:
            if self._closed:
                raise DeviceError(
                    f"the connection to the Dask scheduler at {self._address} is closed"
                )
            if time.monotonic() - self._refreshed_at > _POLL_SECONDS:
                self._refresh_error = None
                try:
                    with self._wrap_dask_errors("lost"):
                        request = _run_in_background(
                            lambda: self._client.sync(self._client.scheduler.identity, n_workers=-1)
                        )
                        self._update_workers(request.result(RESPONSE_TIMEOUT_SECONDS)["workers"])
                except DeviceError as error:  # Shared, so that waiting threads time out together.
                    self._refresh_error = error
                self._refreshed_at = time.monotonic()
            if self._refresh_error is not None:
                raise self._refresh_error

    def _update_workers(self, reports: dict[str, Any]) -> None:
        """Apply the scheduler's report on each worker. The two clocks need not agree."""
        latest = max((report["last_seen"] for report in reports.values()), default=0.0)
        if latest != self._latest_heartbeat:
            self._latest_heartbeat, self._latest_heartbeat_seen_at = latest, time.monotonic()
        scheduler_time = latest + time.monotonic() - self._latest_heartbeat_seen_at
        timeout = max(HEARTBEAT_TIMEOUT_SECONDS, _HEARTBEAT_SECONDS_PER_WORKER * len(reports))
        for address in self._workers.keys() - reports.keys():
            self._workers[address].is_responsive = False
        workers = {}
        for address, report in reports.items():
            worker = self._workers.get(address) or _Worker(address, report["nthreads"])
            has_heartbeat = scheduler_time - report["last_seen"] < timeout
            worker.is_responsive = has_heartbeat and report["status"] == "running"
            workers[address] = worker
        self._workers = workers

    @contextlib.contextmanager
    def _wrap_dask_errors(self, action: str = "coding failed on") -> Iterator[None]:
        """Convert any error of Dask, of the network or of a worker to `DeviceError`."""
        try:
            yield
        except BitfoldError:
            raise
        except Exception as error:
            cause = (
                "it does not answer" if isinstance(error, TimeoutError) else get_first_line(error)
            )
            raise DeviceError(f"{action} the Dask scheduler at {self._address}: {cause}") from error


def _run_in_background(call: Callable[[], Any]) -> Future[Any]:
    """Run `call` in a thread, so that the caller can time out where Dask would wait indefinitely.

    The thread is a daemon, unlike an executor's, so it cannot keep the process alive.
    """
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _watch_task(task: Any) -> Future[Any]:
    """Return a future that completes when a Dask future does, without fetching its result."""
    finished: Future[Any] = Future()
    task.add_done_callback(lambda _: finished.set_result(None))
    return finished


class _Job:
    """A task's arguments, wrapped so that Dask does not search them for tasks."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.arguments = arguments


@dataclass(frozen=True)
class _Model:
    """The pickled arguments of a `Codec`, as the result of a task."""

    arguments: bytes


_MODELS: weakref.WeakValueDictionary[str, _Model] = weakref.WeakValueDictionary()  # By token.


def store_model(token: str, arguments: bytes) -> _Model:
    """The task that delivers a model. `get_model` finds it for as long as the result is held."""
    model = _MODELS[token] = _Model(arguments)
    return model


def get_model(token: str) -> _Model:
    """The task whose result keeps the model that was delivered under `token` on its worker."""
    return _MODELS[token]


@functools.lru_cache(maxsize=2)
def _load_codec(arguments: bytes) -> Codec:
    return Codec(*pickle.loads(arguments))


def code_block(model: _Model, method: str, job: _Job) -> Any:
    """The task that a worker runs: `method` of the codec of `model`."""
    with _LOAD_LOCK:
        codec = _load_codec(model.arguments)
    *arguments, options = job.arguments
    return getattr(codec, method)(*arguments, replace(options, threads=codec.threads))


@contextlib.contextmanager
def _suppress_logging() -> Iterator[None]:
    """Suppress Dask's tracebacks, which are reported in one line, and its task size warning."""
    logger = logging.getLogger("distributed")
    level = logger.level
    logger.setLevel(logging.CRITICAL + 1)
    try:
        with (
            dask.config.set({"distributed.admin.large-graph-warning-threshold": "4GB"}),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", module="distributed")
            yield
    finally:
        logger.setLevel(level)
