"""The small model that the soak trains, and what each of its versions must hold."""

import hashlib

import torch
from torch import Tensor, nn

from deltastore import Checkpointer

ROWS, VISITORS, GROUPS = 5000, 1000, 50


class Job:
    """Two trained tables, a dense layer, their optimizer, and a slow copy of a table in `state=`.

    Erasures take the rows of a third table, `visits`, from its first on. Training does not read it,
    so all else is the same at step N whatever has been erased.
    """

    def __init__(self, seed: int) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        torch.sparse.check_sparse_tensor_invariants.disable()
        tables = [nn.Embedding(ROWS, 8, sparse=True) for _ in range(2)]
        self.trained = nn.ModuleList([*tables, nn.Linear(8, 1)])
        self.visits = nn.Embedding.from_pretrained(visits_at(0, erased=0))
        self.model = nn.ModuleDict({"trained": self.trained, "visits": self.visits})
        self.optimizer = torch.optim.Adagrad(self.trained.parameters(), lr=0.1)
        self.average = nn.Embedding(ROWS, 8).requires_grad_(False)

    def train(self, step: int, erased: int) -> None:
        (users, items, head), ids = self.trained, torch.randint(ROWS, (2, 100))
        self.optimizer.zero_grad()
        (head(users(ids[0]) * items(ids[1])) - 1).square().mean().backward()
        self.optimizer.step()
        self.average.weight[ids[0]] += users(ids[0]).detach() / 10
        group = slice(step % GROUPS, None, GROUPS)
        self.visits.weight[group] = visits_at(step, erased)[group]

    def attach(self, url: str, keep_last: int | None = None, anew: bool = False) -> Checkpointer:
        return Checkpointer(
            self.model,
            url,
            optimizer=self.optimizer,
            state={"average": self.average},
            chunk_bytes=1 << 14,
            keep_last=keep_last,
            start_over=anew,
        )

    def weights_digest(self) -> int:
        return digest(*self.trained.parameters())

    def state_digest(self) -> int:
        parameters = list(self.trained.parameters())
        sums = [self.optimizer.state[each]["sum"] for each in parameters]
        return digest(*parameters, *sums, self.average.weight, torch.get_rng_state())

    def check_visits(self, step: int, *, erased: int, begun: int) -> None:
        """The rows from `erased` up to `begun` are on their way out, and may be either."""
        expected, found = visits_at(step, erased), self.visits.weight
        assert found[:erased].equal(expected[:erased]), f"Step {step} has an erased row."
        assert found[begun:].equal(expected[begun:]), f"Step {step} has a wrong row."


def visits_at(step: int, erased: int) -> Tensor:
    """Each row has its id, and the last step at which its group was written."""
    ids = torch.arange(VISITORS)
    rows = torch.stack([ids + 1, (step - (step - ids) % GROUPS).clamp(min=0)], 1).float()
    rows[:erased] = 0
    return rows


def digest(*tensors: Tensor) -> int:
    data = b"".join(each.detach().numpy().tobytes() for each in tensors)
    return int.from_bytes(hashlib.sha256(data).digest()[:8])
