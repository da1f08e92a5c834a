"""Running jobs through a Dask scheduler. Dask waits for ever for a fitting worker, and this does not."""

import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from kimectl.base.errors import InputError, KimeError, MachineError
from kimectl.build.cluster.workers import (
    ONE_WORKER_A_GPU,
    RESOURCE,
    WorkerInfo,
    check_gpus,
    check_versions,
    versions,
)
from kimectl.runtime.core.device import find_gpu

Key = TypeVar("Key")
Result = TypeVar("Result")

_POLL_SECONDS = 0.5


def _run_job(job: Callable[[], Result]) -> Result:
    from distributed import get_worker

    try:
        return job()
    except MachineError as error:
        raise MachineError(f"on the worker {get_worker().name}: {error}") from None


class Connection:
    """Threads may share one."""

    def __init__(self, address: str, tunes: bool) -> None:
        try:
            import dask
            import distributed
        except ImportError:
            raise MachineError(
                "a cluster needs Dask; install it with: pip install 'kimectl[cluster]'"
            ) from None
        self._address, self._tunes = address, tunes
        self._members: dict[str, WorkerInfo] = {}
        self._patience = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        try:
            distributed.comm.addressing.get_address_host_port(address, strict=False)
            self._client: Any = distributed.Client(address, set_as_default=False)  # type: ignore[no-untyped-call]
        except ValueError:
            raise InputError(f"'{address}' is not a scheduler's address, such as tcp://head:8786") from None
        except Exception as error:  # from the socket, TLS, or a server that is not Dask's
            raise MachineError(f"cannot reach a Dask scheduler at {address}: {error}") from None

    def close(self) -> None:
        self._client.close()

    def members(self, gpu: bool = False, model: str | None = None) -> dict[str, WorkerInfo]:
        """The fitting workers, by address. It waits a while for the first, which may be starting again."""
        deadline = time.monotonic() + self._patience
        while True:
            fitting = {
                address: member
                for address, member in self._survey().items()
                if not gpu or (member.gpu and model in (None, member.gpu.name))
            }
            if fitting:
                return fitting
            if time.monotonic() > deadline:
                lack = f"{model or 'GPU'} worker" if gpu else "workers"
                advice = ONE_WORKER_A_GPU if gpu else f"start one with: dask worker {self._address}"
                raise MachineError(
                    f"the cluster at {self._address} has had no {lack} for {self._patience:g} s; {advice}"
                )
            time.sleep(_POLL_SECONDS)

    def run(
        self, jobs: Mapping[Key, Callable[[], Result]], model: str | None = None
    ) -> Iterator[tuple[Key, Result]]:
        """Results as they come. With a GPU `model`, each job has a GPU of that model to itself."""
        pending = dict(jobs)
        while pending:
            # Dask moves a lost worker's jobs among these. Once all are gone, their successors are checked.
            workers = list(self.members(bool(model), model))
            with self._reporting():
                pool = self._client.get_executor(
                    workers=workers, resources={RESOURCE: 1} if model else None, pure=False
                )
                futures = {pool.submit(partial(_run_job, job)): key for key, job in pending.items()}
            try:
                while futures:
                    done, _ = wait(futures, _POLL_SECONDS, FIRST_COMPLETED)
                    for future in done:
                        with self._reporting():
                            result = future.result()
                        del pending[key := futures.pop(future)]
                        yield key, result
                    if not done and self._present().keys().isdisjoint(workers):
                        break
            finally:
                for future in futures:
                    future.cancel()

    def _present(self) -> dict[str, Any]:
        with self._reporting():
            # `scheduler_info` would answer from memory once the scheduler is gone.
            return dict(self._client.sync(self._client.scheduler.identity, n_workers=-1)["workers"])

    def _survey(self) -> dict[str, WorkerInfo]:
        present = self._present()
        new = {address: each for address, each in present.items() if address not in self._members}
        slots = {address: each["resources"].get(RESOURCE, 0) for address, each in new.items()}
        installed = self._ask(versions, new)
        for address, theirs in installed.items():
            check_versions(new[address]["name"], theirs)
        asked = {address: new[address] for address in installed if self._tunes and slots[address]}
        gpus = self._ask(find_gpu, asked)
        for address in installed.keys() - (asked.keys() - gpus.keys()):
            each = new[address]
            self._members[address] = WorkerInfo(
                str(each["name"]), each["host"], slots[address], gpus.get(address)
            )
        members = {address: self._members[address] for address in present if address in self._members}
        check_gpus(members.values())
        return members

    def _ask(self, question: Callable[[], Result], workers: Mapping[str, Any]) -> dict[str, Result]:
        """The answers of those that are still there."""
        with self._reporting():
            answers = self._client.run(question, workers=list(workers), on_error="return") if workers else {}
        for address, answer in answers.items():
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                advice = "" if isinstance(answer, KimeError) else "; install this version of kimectl there"
                raise MachineError(f"on the worker {workers[address]['name']}: {answer}{advice}")
        return {address: answer for address, answer in answers.items() if not isinstance(answer, OSError)}

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except KimeError:
            raise
        except Exception as error:  # Dask's own have no common base
            running = self._client.status == "running"
            cause = f"{type(error).__name__}: {error}" if running else "the connection to it was lost"
            raise MachineError(f"the cluster at {self._address} failed: {cause}") from None
