"""Which parts of a version a model is to get, and under which names."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from deltastore.errors import InvalidInputError
from deltastore.store.format.schema import IDENTITIES


@dataclass(frozen=True)
class Wishes:
    """What to take from the store. `columns` are wanted beside the weights, where both have them.

    `dense` is True for all dense state, False for none, and None for what `rename` mentions.
    """

    tables: Collection[str] | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    dense: bool | None = True
    columns: Collection[str] = (IDENTITIES,)

    def __post_init__(self) -> None:
        if isinstance(self.tables, str):
            raise InvalidInputError(f"tables must be a list of names, such as [{self.tables!r}].")
        if self.tables is not None:
            object.__setattr__(self, "tables", tuple(self.tables))
        if not isinstance(self.rename, Mapping) or not all(
            isinstance(name, str) for pair in self.rename.items() for name in pair
        ):
            raise InvalidInputError("rename must map prefixes in the store to those in the model.")

    def renamed(self, name: str) -> str | None:
        """By the longest prefix that ends at a dot. None if no prefix fits."""
        for old in sorted(self.rename, key=len, reverse=True):
            if f"{name}.".startswith(prefix := f"{old.rstrip('.')}.".lstrip(".")):
                return f"{self.rename[old].rstrip('.')}.{name[len(prefix) :]}".strip(".")
        return None

    def by_new_name(self, names: Iterable[str]) -> dict[str, str]:
        """A renamed entry wins over one that has that name anyway."""
        found = {name: name for name in names if self.renamed(name) is None}
        claimed: dict[str, str] = {}
        for name in set(names) - found.keys():
            if (other := claimed.setdefault(self.renamed(name) or "", name)) != name:
                raise InvalidInputError(f"rename gives {other!r} and {name!r} the same name.")
        return found | claimed
