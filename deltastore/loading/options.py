"""Which parts of a version a model is to get, under which names, and how strictly."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from deltastore.errors import InvalidInputError
from deltastore.model import LiveModel, Stateful
from deltastore.store import to_names
from deltastore.store.format import IDENTITIES, MODEL
from deltastore.store.read import DenseState, Snapshot


@dataclass(frozen=True)
class Resume:
    """Asks for the whole training state, bit for bit, into the very model that was saved.

    `state` is the user's `state=`. If only some of it is to be loaded, `chosen` has their names.
    `tables` names the tables of all ranks.
    """

    state: Mapping[str, Stateful]
    tables: Collection[str]
    rank: int
    world_size: int
    chosen: Collection[str] | None = None


@dataclass(frozen=True)
class LoadOptions:
    """What `restore`, `load` and `Follower` each ask of `plan_load`.

    Attributes:
        advice: What to tell the user when the model does not match.
        tables: Only these tables load. None means all.
        rename: Maps name prefixes in the store to prefixes in the model.
        dense: Which dense state loads: all, none, or only what `rename` mentions.
        columns: These load beside the weights, where both sides have them.
        skip_unfit: Leaves alone what the model has and the store cannot fill, and goes on.
        skip_unused: The same for what only the store has.
        absent_as_zeros: Ids that a keyed table lacks become zeros, and do not keep their values.
        may_grow: Whether a table may have more rows than in the store. Those keep their values.
        resume: Also loads every column, the optimizers, `state=` and the random generators. No
            float may have another dtype, and only with `skip_unfit` may a table have grown.
    """

    advice: str
    tables: Collection[str] | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    dense: Literal["all", "renamed", "none"] = "all"
    columns: Collection[str] = (IDENTITIES,)
    skip_unfit: bool = False
    skip_unused: bool = False
    absent_as_zeros: bool = False
    may_grow: bool = True
    resume: Resume | None = None

    def __post_init__(self) -> None:
        if self.tables is not None:
            object.__setattr__(self, "tables", to_names(self.tables, "tables"))

    @property
    def exact(self) -> bool:
        return self.resume is not None


def to_rename(rename: Mapping[str, str] | None) -> dict[str, str]:
    if rename is not None and not (
        isinstance(rename, Mapping)
        and all(isinstance(name, str) for pair in rename.items() for name in pair)
    ):
        raise InvalidInputError("rename must map prefixes in the store to those in the model.")
    return dict(rename or {})


def renamed(name: str, rename: Mapping[str, str]) -> str | None:
    """A stored name as the model has it, by the longest prefix that ends at a dot.

    None if no prefix fits. The empty prefix is the root, and fits every name.
    """
    for old in sorted(rename, key=len, reverse=True):
        prefix = f"{old.rstrip('.')}.".lstrip(".")
        if f"{name}.".startswith(prefix):
            return f"{rename[old].rstrip('.')}.{name[len(prefix) :]}".strip(".")
    return None


def by_new_name(names: Iterable[str], rename: Mapping[str, str]) -> dict[str, str]:
    """Maps names in the model to stored names. A renamed one wins over one that had that name."""
    unchanged: dict[str, str] = {}
    changed: dict[str, str] = {}
    for name in names:
        new = renamed(name, rename)
        if new is None:
            unchanged[name] = name
        elif changed.setdefault(new, name) != name:
            raise InvalidInputError(f"rename gives {changed[new]!r} and {name!r} the same name.")
    return unchanged | changed


@dataclass
class Pairing:
    """The planner's worksheet: which stored names are still free, and what has found no partner.

    `tables` and `values` map names in the model to the store's tables and `state_dict` keys. The
    planner takes each out as it uses it, so what is left at the end is unused. `unfit` has what the
    model has and cannot get, each with the reason.
    """

    tables: dict[str, str]
    values: dict[str, str]
    unfit: dict[str, str]

    @staticmethod
    def start(
        snapshot: Snapshot, dense: DenseState, model: LiveModel, options: LoadOptions
    ) -> "Pairing":
        tables, keys = list(snapshot.tables), [key.removeprefix(MODEL) for key in dense.keys(MODEL)]
        unfit = {}
        for old, new in options.rename.items():
            if all(renamed(name, {old: new}) is None for name in [*tables, *keys]):
                unfit[old] = "is in rename=, but starts no name in the store"

        def for_this_rank(names: list[str]) -> dict[str, str]:
            found = by_new_name(names, options.rename)
            return {new: old for new, old in found.items() if not model.is_elsewhere(new)}

        return Pairing(for_this_rank(tables), for_this_rank(keys), unfit)
