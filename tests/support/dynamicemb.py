"""A double of NVIDIA's DynamicEmb on the CPU, with the names that its July 2026 source has.

As there, a slot depends on the capacity, a lookup counts as an access unless its policy is CONST,
a full table evicts its lowest score in silence, and the device has a clock of its own.
"""

import enum
import sys
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

ScorePolicy = enum.Enum("ScorePolicy", "CONST ASSIGN")
Strategy = enum.Enum("Strategy", "TIMESTAMP STEP NO_EVICTION")
DIM = 4
clock = SimpleNamespace(offset=-(10**18))


def device_timestamp():
    return time.time_ns() + clock.offset


class HashMap:
    key_type = torch.int64

    def __init__(self, count, capacity):
        self.entries, self.capacity = [{} for _ in range(count)], [capacity] * count

    def size(self, table_id):
        return torch.tensor(len(self.entries[table_id]))

    def lookup(self, keys, table_ids, score):
        assert score.policy is ScorePolicy.CONST and len(keys)
        found = [
            self.entries[t].get(k, (-1, 0))
            for k, t in zip(keys.tolist(), table_ids.tolist(), strict=True)
        ]
        slots, scores = torch.tensor(found).T
        return scores, slots >= 0, slots

    def insert(self, keys, table_ids, score):
        assert score.policy is ScorePolicy.ASSIGN and (score.value >= 0).all()
        table, slots = int(table_ids[0]), []
        entries, capacity = self.entries[table], self.capacity[table]
        for key, value in zip(keys.tolist(), score.value.tolist(), strict=True):
            if key not in entries and len(entries) == capacity:
                del entries[min(entries, key=lambda k: (entries[k][1], k))]
            free = set(range(capacity)) - {slot for slot, _ in entries.values()}
            slot = (
                entries[key][0] if key in entries else min(free, key=lambda s: (s - key) % capacity)
            )
            entries[key] = slot, value
            slots.append(slot)
        return torch.tensor(slots)

    def erase(self, keys, table_ids):
        for key in keys.tolist():
            del self.entries[int(table_ids[0])][key]

    def _batched_export_keys_scores(self, names, device, *, return_index, table_id):
        for keys in torch.tensor(list(self.entries[table_id]), dtype=torch.int64).split(7):
            yield keys, {}, None


class DynamicEmbStorage:
    def __init__(self, count, most):
        self.most = most
        self._state = SimpleNamespace(
            num_tables=count,
            device=torch.device("cpu"),
            score_policy=SimpleNamespace(name="score"),
            key_index_map=HashMap(count, 4),
            tables=[torch.zeros(most, 2 * DIM) for _ in range(count)],
            table_value_dims_cpu=[2 * DIM] * count,
            emb_dtype=torch.float32,
            initial_optim_state=0.5,
        )

    def collect_table_sizes(self, non_blocking):
        pass

    def expand_if_need(self, growth):
        """It makes a new map, as the real one does."""
        old = self._state.key_index_map
        new = self._state.key_index_map = HashMap(0, 0)
        new.entries = old.entries
        new.capacity = [
            min(self.most, max(capacity, len(entries) + more))
            for capacity, entries, more in zip(
                old.capacity, old.entries, growth.tolist(), strict=True
            )
        ]
        old.entries = None


def load_from_flat_single_table(state, slots, table_id):
    return state.tables[table_id][slots]


def store_to_flat_single_table(state, slots, table_id, values):
    state.tables[table_id][slots] = values


class Optimizer:
    def __init__(self):
        self.arguments = {"lr": 0.1, "iters": 0}

    def get_opt_args(self):
        return dict(self.arguments)

    def set_opt_args(self, arguments):
        self.arguments = dict(arguments)


def rank_of(key, dist_type):
    key %= 1 << 64
    if dist_type == "hash_roundrobin":
        for mixer in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
            key = (key ^ key >> 33) * mixer % (1 << 64)
        key ^= key >> 33
    return key % dist.get_world_size() if dist.is_initialized() else 0


class BatchedDynamicEmbeddingTablesV2(nn.Module):
    cache = _admission_counter = None

    def __init__(self, names=("a", "b"), capacity=24, strategy="STEP", dist_type="roundrobin"):
        super().__init__()
        sys.modules["dynamicemb.key_value_table"] = sys.modules[__name__]
        sys.modules["dynamicemb_extensions"] = sys.modules[__name__]
        options = SimpleNamespace(dim=DIM, score_strategy=Strategy[strategy], dist_type=dist_type)
        self.table_names, self._dynamicemb_options = list(names), [options] * len(names)
        self.tables, self.optimizer = DynamicEmbStorage(len(names), capacity), Optimizer()
        self._scores = dict.fromkeys(names, 1)

    def step(self, number):
        options, state = self._dynamicemb_options[0], self.tables._state
        rank = dist.get_rank() if dist.is_initialized() else 0
        drawn = torch.randint(-30, 30, (12,), generator=torch.Generator().manual_seed(number))
        keys = [
            k for k in (drawn.unique() * 7919).tolist() if rank_of(k, options.dist_type) == rank
        ]
        self.optimizer.arguments["iters"] += 1
        for table, name in enumerate(self.table_names):
            self.tables.expand_if_need(torch.full((state.num_tables,), len(keys)))
            for key in keys:
                is_new = key not in state.key_index_map.entries[table]
                has_times = options.score_strategy is Strategy.TIMESTAMP
                score = torch.tensor([device_timestamp() if has_times else self._scores[name]])
                (slot,) = state.key_index_map.insert(
                    torch.tensor([key]), [table], ScoreArg("score", score, ScorePolicy.ASSIGN)
                )
                row = state.tables[table][slot]
                if is_new:
                    row[:DIM], row[DIM:] = key + table, state.initial_optim_state
                row[DIM:] += 1 / self.optimizer.arguments["iters"]
                row[:DIM] -= self.optimizer.arguments["lr"] / row[DIM:]
            self._scores[name] += 1

    def contents(self):
        state = self.tables._state
        return {
            (name, key): (state.tables[table][slot].tolist(), score)
            for table, name in enumerate(self.table_names)
            for key, (slot, score) in state.key_index_map.entries[table].items()
        }


def ScoreArg(name, value, policy):
    return SimpleNamespace(name=name, value=value, policy=policy)
