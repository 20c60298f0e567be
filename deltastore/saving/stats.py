"""The numbers that `stats()` gives of a Checkpointer or a Publisher."""

import time

from deltastore.store import Version

_KEYS = (
    *("version", "step", "stall_seconds", "duration_seconds", "rows", "bytes", "not_finite"),
    *("layers", "saves", "failures", "time_lost_seconds"),
)


class Stats:
    """One thread at a time changes it, by single assignments. Any thread may read it."""

    def __init__(self) -> None:
        self._values: dict[str, float] = dict.fromkeys(_KEYS, 0)
        self._saved_at = time.monotonic()

    def note_save(self, version: Version, layers: int | None) -> None:
        """`layers` is what maintenance knows of its chain."""
        old, self._saved_at = self._values, time.monotonic()
        self._values = old | {
            **_of_version(version),
            "stall_seconds": version.stall or 0,
            "duration_seconds": version.duration or 0,
            "rows": version.rows,
            "bytes": version.bytes,
            "layers": 1 if version.kind == "full" else layers or old["layers"] + 1,
            "saves": old["saves"] + 1,
            "time_lost_seconds": old["time_lost_seconds"] + (version.stall or 0),
        }

    def note_failure(self, stall: float) -> None:
        old = self._values
        lost = old["time_lost_seconds"] + stall
        self._values = old | {"failures": old["failures"] + 1, "time_lost_seconds": lost}

    def note_restore(self, version: Version, layers: int) -> None:
        self._values = self._values | _of_version(version) | {"layers": layers}

    def now(self) -> dict[str, float]:
        return self._values | {"age_seconds": time.monotonic() - self._saved_at}


def _of_version(version: Version) -> dict[str, float]:
    return {"version": version.number, "step": version.step, "not_finite": len(version.not_finite)}
