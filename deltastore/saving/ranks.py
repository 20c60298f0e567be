"""Agreement between ranks, on a gloo group that training never uses."""

import itertools
import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from deltastore.errors import CoordinationError, DeltaStoreError, InvalidInputError

T = TypeVar("T")
R = TypeVar("R")

_serial = itertools.count()


class Ranks:
    """All ranks make one together, and then call it in the same order, one thread at a time.

    The group is not registered with torch, so `destroy_process_group` leaves a pending save alone.
    """

    def __init__(self, timeout: float) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
            raise InvalidInputError(
                f"timeout must be a positive number of seconds, not {timeout!r}."
            )
        distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if distributed else 0
        self.size = dist.get_world_size() if distributed else 1
        self._timeout = timeout
        self._group: Any = None
        if self.size > 1:
            store = dist.distributed_c10d._get_default_store()
            store = dist.PrefixStore(f"deltastore/{next(_serial)}", store)
            try:
                self._group = dist.ProcessGroupGloo(
                    store, self.rank, self.size, timedelta(seconds=timeout)
                )
            except RuntimeError as error:
                raise CoordinationError(
                    f"Not all {self.size} ranks attached within {timeout:g} s. Make the same "
                    "deltastore calls on every rank."
                ) from error

    def agree(self, local: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        """Runs `local` everywhere, then `decide` on rank 0 with the results, and shares its answer.

        If either fails anywhere, every rank raises the same error.
        """
        own = _attempt(local, f"Rank {self.rank}: " if self.size > 1 else "")
        if self.rank:
            self._send(0, own)
            answer = self._receive(0)
        else:
            results = [own, *(self._receive(rank) for rank in range(1, self.size))]
            failure = next((r for r in results if isinstance(r, DeltaStoreError)), None)
            answer = failure or _attempt(lambda: decide(results), "")
            for rank in range(1, self.size):
                self._send(rank, answer)
        if isinstance(answer, DeltaStoreError):
            raise answer
        return answer  # type: ignore[no-any-return]

    def check(self, local: Callable[[], object]) -> None:
        """Runs `local` everywhere. If it fails anywhere, every rank raises the same error."""

        def quietly() -> None:
            local()

        self.agree(quietly, lambda _: None)

    def any(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        total = torch.tensor([int(flag)])
        self._wait(lambda group: group.allreduce([total]), "a rank")
        return bool(total)

    def close(self) -> None:
        self._group = None

    def _send(self, rank: int, message: Any) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        self._wait(lambda group: group.send([torch.tensor([len(data)])], rank, 0), f"rank {rank}")
        self._wait(lambda group: group.send([data], rank, 0), f"rank {rank}")

    def _receive(self, rank: int) -> Any:
        size = torch.zeros(1, dtype=torch.int64)
        self._wait(lambda group: group.recv([size], rank, 0), f"rank {rank}")
        data = torch.empty(int(size), dtype=torch.uint8)
        self._wait(lambda group: group.recv([data], rank, 0), f"rank {rank}")
        return pickle.loads(data.numpy().data)

    def _wait(self, start: Callable[[Any], Any], peer: str) -> None:
        try:
            if self._group is not None:
                start(self._group).wait()
                return
        except RuntimeError:
            pass
        self.close()  # Hanging up tells the ranks that wait for this one at once.
        raise CoordinationError(
            f"Lost contact with {peer}: some rank died, or did not answer within "
            f"{self._timeout:g} s. Restart the job. It resumes from the newest version."
        )


def _attempt(action: Callable[[], T], origin: str) -> Any:
    try:
        return action()
    except DeltaStoreError as error:
        if origin and not str(error).startswith("Rank "):
            error.args = (f"{origin}{error}",)
        return error
    except Exception as error:
        wrapped = DeltaStoreError(f"{origin}{type(error).__name__}: {error}")
        wrapped.__cause__ = error
        return wrapped
