"""Tables whose weight is a parameter that a torch optimizer steps."""

from collections.abc import Hashable, Iterable, Sequence

from torch import Tensor, nn

from deltastore.errors import UnsupportedError
from deltastore.model.optimizers import Holder
from deltastore.model.parameter_state import ParameterState
from deltastore.store.format.schema import WEIGHT
from deltastore.tables.shard import Region, Shard
from deltastore.tables.tensors import is_sharded, local_pieces
from deltastore.trackers.steps import track_steps
from deltastore.trackers.tracker import Tracker


class ParameterShard(Shard):
    """`first` is the shard's first row in this rank's part of the parameter.

    `doubt` says why a sparse gradient would not show every change, if it would not.
    """

    def __init__(
        self,
        region: Region,
        parameter: Tensor,
        holders: Sequence[Holder],
        doubt: str | None,
        first: int = 0,
    ) -> None:
        super().__init__(region)
        self._parameter, self._holders, self._doubt = parameter, holders, doubt
        self._rows = slice(first, first + len(region.rows))

    def tensors(self) -> dict[str, Tensor]:
        state = ParameterState(self._holders[0], True).tensors() if self._holders else {}
        tensors = {}
        for name, tensor in {WEIGHT: self._parameter, **state}.items():
            local = local_pieces(tensor, self.region.table)[0][1][self._rows]
            row_wise = name != WEIGHT and local.shape[1:] == (1,)  # Fused kernels keep it flat.
            tensors[name] = local[:, 0] if row_wise else local
        return tensors

    def identity(self) -> Hashable:
        optimizers = tuple(id(holder.optimizer) for holder in self._holders)
        return id(self._parameter), self._parameter.device, optimizers, self._doubt

    def hook(self, tracker: Tracker) -> None:
        if self._doubt:
            tracker.compare(self._doubt)
        elif len(self._holders) != 1:
            tracker.compare("optimizer= does not hold exactly one optimizer for them")
        else:
            track_steps(tracker, self._parameter, self._holders[0].optimizer)


def is_table(module: nn.Module) -> bool:
    """A parametrized or pruned weight is computed from others, which are dense state."""
    return (
        isinstance(module, nn.Embedding | nn.EmbeddingBag)
        and module._parameters.get(WEIGHT) is not None
        and module.weight.ndim == 2
        and module.weight.shape[1] > 0
    )


def plain_shards(
    name: str, module: nn.Embedding | nn.EmbeddingBag, holders: Sequence[Holder], shared: bool
) -> list[Shard]:
    """`shared` says that some other tensor of the model lies in the weight's memory."""
    weight = module.weight
    rows, dim = weight.shape
    doubt = None
    if not module.sparse:
        doubt = "their gradients are dense (sparse=False)"
    elif module.max_norm is not None:
        doubt = "max_norm rewrites rows during forward"
    elif shared or is_sharded(weight) or (weight.is_cpu and weight.is_shared()):
        doubt = "their memory is shared"
    pieces = local_pieces(weight, name)
    if len(pieces) > 1:
        raise UnsupportedError(f"Table {name!r} has several pieces on one rank. Use TorchRec.")
    return [
        ParameterShard(
            Region(name, rows, dim, range(top, top + len(piece)), (left, left + piece.shape[1])),
            weight,
            holders,
            doubt,
        )
        for (top, left), piece in pieces
    ]


def shares_memory(weight: Tensor, others: Iterable[object]) -> bool:
    def address(tensor: object) -> int | None:
        if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, nn.Parameter):
            return None
        return None if tensor.is_sparse else tensor.untyped_storage().data_ptr()

    return any(other is not weight and address(other) == address(weight) for other in others)
