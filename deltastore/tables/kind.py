"""The interface through which the walk of a model finds its tables."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from torch import nn

from deltastore.store import check_name
from deltastore.store.format import ALIAS, WEIGHT, Tagged, weight_key
from deltastore.tables.optimizer_state import Holder, OptimizerState
from deltastore.tables.shard import Shard

T = TypeVar("T")


class Site(NamedTuple):
    """A module, and where it sits in the model.

    `prefix` is that of its `state_dict` keys: empty, or ending with a dot. `rewritten_by` names
    a module above it that may write to its tables with no lookup.
    """

    prefix: str
    module: Any
    rewritten_by: str | None = None

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".")


class TableKind(ABC):
    """One kind of module that holds tables, or that matters to the tables below it.

    The walk calls the methods in the order that they have here. Only `matches` is required.
    """

    @abstractmethod
    def matches(self, module: nn.Module) -> bool: ...

    def stand_in(self, module: Any) -> nn.Module:
        """What the walk, `state_dict` and `load_state_dict` see in the module's place."""
        return cast(nn.Module, module)

    def rewrites_tables_below(self, site: Site) -> bool:
        """Whether the tables below the module may change without a lookup."""
        return False

    def weights(self, site: Site) -> dict[str, Any]:
        """By table name, those weights that are not among the module's own parameters."""
        return {}

    def add_tables(self, site: Site, found: "Inventory") -> None:  # noqa: B027
        """Adds the module's tables, and this rank's shards of them."""

    def amend_tables(self, site: Site, found: "Inventory") -> None:  # noqa: B027
        """Runs once all tables are known, for a module that adds to those of another."""

    def after_load(self, site: Site) -> None:  # noqa: B027
        """Brings up to date what the module derives from its dense state."""


class Inventory:
    """What the kinds have found in a model so far.

    Attributes:
        dense: The `state_dict`. Tables are taken out of it as they are found. A key whose values
            are in a table holds a `Tagged` that says where.
        shards: This rank's shards.
        parameters: By `id`, each parameter and its name.
        tables: Every table that this rank knows of, also those with no shard here.
        table_of: By a weight's `id`, its table's name.
        fused: The `id`s of the weights that their own kernel updates, and no torch optimizer.
        optional: Keys of `dense` that release 0.1 did not save, so that a version may lack them.
        states: By name, state that is in neither the `state_dict` nor a torch optimizer.
        local_modules: The prefixes of modules whose parts are on some ranks only, each with the
            prefixes of the parts that are here.
        beside_table: Keys of `dense` that only the ranks with a certain table have, all alike.
        fixed_split: Keys of sharded tensors whose values mean something else under another split.
        own_layout: Keys of `dense` that say how this model is sharded. No load writes them.
    """

    def __init__(
        self,
        dense: dict[str, Any],
        parameters: dict[int, tuple[Any, str]],
        holders: Mapping[int, Sequence[Holder]],
    ) -> None:
        self.dense, self.parameters = dense, parameters
        self.tables: list[str] = []
        self.shards: list[Shard] = []
        self.table_of: dict[int, str] = {}
        self.fused: set[int] = set()
        self.optional: set[str] = set()
        self.states: dict[str, OptimizerState] = {}
        self.local_modules: dict[str, tuple[str, ...]] = {}
        self.beside_table: set[str] = set()
        self.fixed_split: set[str] = set()
        self.own_layout: set[str] = set()
        self._holders = holders
        self._kept: dict[Hashable, Any] = {}
        self._kept_before: dict[Hashable, Any] = {}

    def collect(
        self, sites: Sequence[tuple[Site, TableKind | None]], previous: "Inventory | None"
    ) -> None:
        """Asks each module's kind for its tables. `previous` is the last walk of the model."""
        self._kept_before = previous._kept if previous else {}
        with_kind = [(site, kind) for site, kind in sites if kind is not None]
        for site, kind in with_kind:
            kind.add_tables(site, self)
        for site, kind in with_kind:
            kind.amend_tables(site, self)
        for key, value in self.dense.items():
            if id(value) in self.table_of:  # A tied weight is stored once, as a table.
                self.dense[key] = Tagged(ALIAS, [self.table_of[id(value)], WEIGHT])
        self._kept_before = {}

    def add_table(self, name: str, weight: Any) -> bool:
        """Returns False if the weight is tied to a table that already has another name."""
        check_name(name, "table")
        if self.table_of.setdefault(id(weight), name) != name:
            self.dense[weight_key(name)] = weight
            return False
        self.tables.append(name)
        self.parameters[id(weight)] = (weight, weight_key(name))
        self.dense.pop(weight_key(name), None)
        return True

    def holders_of(self, weight: Any) -> Sequence[Holder]:
        return self._holders.get(id(weight), ())

    def keep(self, key: Hashable, make: Callable[[], T]) -> T:
        """Makes an object once, and finds it again in later walks, as one with hooks needs."""
        if key not in self._kept:
            self._kept[key] = self._kept_before[key] if key in self._kept_before else make()
        return cast(T, self._kept[key])
