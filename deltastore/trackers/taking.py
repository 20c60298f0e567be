"""Takes the changed rows from all of a model's trackers at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial

from deltastore.devices import Download
from deltastore.storage import Ids, thread_pool
from deltastore.store import Selection
from deltastore.trackers.mask import Mask
from deltastore.trackers.tracker import Tracker

_WORTH_A_THREAD = 1 << 20  # Rows.


def take_all(trackers: Sequence[Tracker]) -> list[Selection]:
    """The host waits for a device once per kernel's mask, and once for all marks and samples."""
    download = Download()
    with thread_pool(local=True) as pool:
        searches = _start_searches(trackers, pool, download)
        samples = {tracker: tracker.read_sample(download) for tracker in trackers}
        download.wait()
        taken = {t: t.take(None, samples[t]) for t in trackers if t not in searches}
        taken |= {t: t.take(marked(), samples[t]) for t, marked in searches.items()}
    return [taken[tracker] for tracker in trackers]


def reset_all(trackers: Sequence[Tracker]) -> None:
    """Says that the shards now equal the stored version."""
    for tracker in trackers:
        tracker.accept_load()
    take_all(trackers)
    for tracker in trackers:
        tracker.mark_saved()


def _start_searches(
    trackers: Sequence[Tracker], pool: Executor, download: Download
) -> dict[Tracker, Callable[[], Ids]]:
    """For masks that are large or on a device, the way to get their marks. It changes nothing."""
    searches: dict[Tracker, Callable[[], Ids]] = {}
    in_whole: dict[Mask, Ids] = {}
    for tracker in trackers:
        mask = tracker.mask
        if mask is not None and not mask.flags.is_cpu:
            if mask.whole not in in_whole:
                in_whole[mask.whole] = download.add(mask.whole.marked_on_device()).numpy()
            searches[tracker] = partial(mask.own, in_whole[mask.whole])
        elif mask is not None and len(mask.flags) > _WORTH_A_THREAD:
            searches[tracker] = pool.submit(mask.marked).result
    return searches
