"""Agreement between ranks, on a gloo group that training never uses."""

import contextlib
import copy
import hashlib
import numbers
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from deltastore.errors import CoordinationError, DeltaStoreError, InvalidInputError, MismatchError

T = TypeVar("T")
R = TypeVar("R")

TIMEOUT = 1800.0

_groups_made = Counter[tuple[int, ...]]()  # By their members, all of whom count alike.

_sockets: dict[int, str] = {}  # By descriptor, the name that tells it from a later one.


class InterruptedEverywhereError(DeltaStoreError):
    """`Ranks.agree` raises it only if every rank was interrupted, and else a plain error."""


def interrupted() -> InterruptedEverywhereError:
    return InterruptedEverywhereError("The save was interrupted. Save again.")


class Ranks:
    """All ranks make one together, and then call it in the same order, one thread at a time.

    Rank 0 is the *leader*. A process that is not distributed is a leader with no other ranks.
    """

    def __init__(self, timeout: float, process_group: "dist.ProcessGroup | None" = None) -> None:
        self.rank, self._members = _place_in(process_group)
        self.size = len(self._members)
        usable = isinstance(timeout, numbers.Real) and 0 < float(timeout) < 1e9
        self._timeout = float(timeout) if usable else TIMEOUT
        self._process, self._call = os.getpid(), "attach"
        self._group = self._connect() if self.size > 1 else None
        self._why_disconnected = (
            f"Lost contact with the other ranks: one died, was interrupted, or did not answer "
            f"within {self._timeout:g} s. Restart the job. It resumes from the newest version."
        )
        with self.all_or_none():
            if not usable:
                raise InvalidInputError(
                    f"timeout must be a positive number of seconds, not {timeout!r}."
                )

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def twin(self) -> "Ranks":
        """The same ranks on connections of their own, for calls beside a save. All call it."""
        twin = copy.copy(self)
        if self.size > 1:
            twin._group = twin._connect()
        return twin

    def begin_call(self, name: str) -> None:
        """Names the call that the next exchanges belong to. It must be the same on all ranks."""
        self._call = name

    def agree(self, local: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        """Runs `local` everywhere, then `decide` on the leader with the results, by rank.

        Every rank gets what `decide` returned. If either fails anywhere, all raise the same error.
        """
        own = _attempt(local, f"Rank {self.rank}: " if self.size > 1 else "")
        try:
            calls, results = map(list, zip(*self._gather((self._call, own)), strict=True))
            answer: Any = None
            if self.is_leader:
                failure = _different_calls(calls) or _first_failure(results)
                answer = failure or _attempt(partial(decide, results), "")
            answer = self._broadcast(answer)
        except BaseException:
            self.close()  # This rank has left in the middle, and can never be in step again.
            raise
        if isinstance(answer, DeltaStoreError):
            raise answer
        return cast(R, answer)

    def on_leader(self, action: Callable[[], R]) -> R:
        """Every rank gets its result, or its error."""
        return self.agree(lambda: None, lambda _: action())

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """If the block fails on any rank, every rank raises the same error."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error

        self.agree(partial(_raise_if_any, failure), len)

    @contextlib.contextmanager
    def hang_up_if_interrupted(self) -> Iterator[None]:
        """For a block with exchanges in it. After Ctrl-C there, this rank is out of step."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            self._why_disconnected = (
                "A call was interrupted while the ranks were talking. On every rank, call close() "
                "and attach again. Then restore(), or pass start_over=True to save as it is."
            )
            self.close()
            raise

    def deal(self, items: list[Any]) -> Any:
        """Gives each rank its own of the leader's `items`."""
        box, sent = [None], items if self.is_leader else None
        self._collective(dist.scatter_object_list, box, sent, group_src=0)
        return items[0] if self.is_leader else box[0]

    def any(self, flag: bool) -> bool:
        total = torch.tensor([int(flag)], device="cpu")
        self._collective(dist.all_reduce, total)
        return bool(total)

    def close(self) -> None:
        """Hangs up, which tells the ranks that wait for this one at once."""
        if os.getpid() == self._process:  # A child would wait for threads that it does not have.
            self._group = None

    def _gather(self, own: Any) -> list[Any]:
        results = [own] * self.size
        self._collective(dist.gather_object, own, results if self.is_leader else None, group_dst=0)
        return results

    def _broadcast(self, answer: Any) -> Any:
        box = [answer]
        self._collective(dist.broadcast_object_list, box, group_src=0)
        return answer if self.is_leader else box[0]

    def _collective(self, collective: Callable[..., object], *args: Any, **options: Any) -> None:
        if self.size == 1:
            return
        if os.getpid() != self._process:
            raise CoordinationError("A forked child cannot take part in calls between ranks.")
        if self._group is not None:
            # torch's own error is dropped, because its traceback would keep the connections open.
            with contextlib.suppress(RuntimeError, ValueError):
                collective(*args, group=self._group, **options)
                return
        self.close()
        raise CoordinationError(self._why_disconnected)

    def _connect(self) -> dist.ProcessGroup:
        """Unlike `new_group`'s, this group outlives `destroy_process_group`, as a save may."""
        _groups_made[self._members] += 1
        members = hashlib.sha256(str(self._members).encode()).hexdigest()
        prefix = f"deltastore/{members}/{_groups_made[self._members]}"
        store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        timeout = timedelta(seconds=self._timeout)
        try:
            with _closed_in_forked_children():
                backend = dist.ProcessGroupGloo(store, self.rank, self.size, timeout)
        except RuntimeError as error:
            raise CoordinationError(
                f"Not all {self.size} ranks attached within {self._timeout:g} s. Make the same "
                "deltastore calls on every rank."
            ) from error
        group, gloo = (
            dist.ProcessGroup(store, self.rank, self.size),
            dist.ProcessGroup.BackendType.GLOO,
        )
        group._set_default_backend(gloo)
        group._register_backend(torch.device("cpu"), gloo, backend)
        return group


def _place_in(group: "dist.ProcessGroup | None") -> tuple[int, tuple[int, ...]]:
    """This process's rank in the group, and the members' ranks in the whole job."""
    distributed = dist.is_available() and dist.is_initialized()
    if group is None:
        return (dist.get_rank(), tuple(range(dist.get_world_size()))) if distributed else (0, (0,))
    if not distributed or not isinstance(group, dist.ProcessGroup):
        raise InvalidInputError(
            f"process_group must be a ProcessGroup that this rank is in, not {group!r:.60}."
        )
    return dist.get_rank(group), tuple(dist.get_process_group_ranks(group))


def _raise_if_any(failure: Exception | None) -> None:
    if failure is not None:
        raise failure


def _attempt(action: Callable[[], T], origin: str) -> T | DeltaStoreError:
    """Returns an error instead of raising it, as one that other ranks can unpickle."""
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


def _different_calls(calls: Sequence[str]) -> DeltaStoreError | None:
    for rank, call in enumerate(calls):
        if call != calls[0]:
            return MismatchError(
                f"Rank 0 calls {calls[0]}, and rank {rank} calls {call}. Make the same calls on "
                "every rank."
            )
    return None


def _first_failure(results: Sequence[object]) -> DeltaStoreError | None:
    failure = next((each for each in results if isinstance(each, DeltaStoreError)), None)
    everywhere = all(isinstance(each, InterruptedEverywhereError) for each in results)
    if isinstance(failure, InterruptedEverywhereError) and not everywhere:
        return DeltaStoreError(str(failure))
    return failure


@contextlib.contextmanager
def _closed_in_forked_children() -> Iterator[None]:
    """Applies to the sockets that the block opens, as gloo does not say which are its own.

    If a loader's worker held them open, other ranks would not notice that this one has died.
    """
    before = set(_open_sockets().values())
    yield
    _sockets.update({at: name for at, name in _open_sockets().items() if name not in before})


def _open_sockets() -> dict[int, str]:
    descriptors = os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else []
    names = {int(descriptor): _name_of(int(descriptor)) for descriptor in descriptors}
    return {at: name for at, name in names.items() if name.startswith("socket:")}


def _name_of(descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return ""


def _close_in_child() -> None:
    for descriptor, name in _sockets.items():
        if _name_of(descriptor) == name:
            with open(os.devnull) as null:  # The number stays taken, as gloo still believes it is.
                os.dup2(null.fileno(), descriptor, inheritable=False)
    _sockets.clear()


os.register_at_fork(after_in_child=_close_in_child)
