from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp

from deltastore import DcpReader, NotFoundError
from deltastore.interop import state_dict
from deltastore.storage.local import LocalBackend
from tests.support import plain, recommender, zch
from tests.support.plain import trained_and_saved
from tests.support.processes import on_ranks
from tests.support.states import assemble, assert_same, whole


def sharded_state(job):
    return {k: v for k, v in job.state().items() if "head" not in k or "/" not in k}


def save(make, url):
    return sharded_state(trained_and_saved(make, url))


def load(make, url):
    state_dict.PIECE_BYTES = 3000
    job = make(seed=9)
    state = {"model": job.model.state_dict(), "step": -1}
    state["optimizer"] = {"state": job.model.fused_optimizer.state_dict()["state"]}
    dcp.load(state, storage_reader=DcpReader(url))
    job.model.load_state_dict(state["model"])
    assert state["step"] == 2
    return sharded_state(job)


@pytest.mark.parametrize(
    ("saved", "size", "loaded"),
    [
        (partial(recommender.Job, "row"), 3, partial(recommender.Job, "table+row+uneven")),
        (partial(recommender.Job, "column"), 2, partial(recommender.Job, "column")),
        (
            partial(recommender.Job, "table", "adagrad"),
            2,
            partial(recommender.Job, "column3+row+column", "adagrad", dtensor=True),
        ),
        (zch.Job, 2, zch.Job),
    ],
    ids=["rows", "columns", "dtensor", "mpzch"],
)
def test_dcp_loads_weights_and_fused_state_on_any_sharding(url, saved, size, loaded):
    expected = on_ranks(2, save, saved, url)[0]
    for state in on_ranks(size, load, loaded, url):
        assert_same(state, expected)


def test_a_version_is_chosen_by_number_step_or_tag(url):
    job, states = plain.Job(), []
    with job.attach(url) as checkpointer:
        for step in (10, 20, 30):
            job.train(step)
            checkpointer.save(step, tag=f"at {step}")
            states.append(whole(job.model.state_dict()))
    for at, choice in [(0, {"version": 1}), (1, {"step": 20}), (0, {"version": "at 10"}), (2, {})]:
        model = plain.Net()
        dcp.load({"model": model}, storage_reader=DcpReader(url, **choice))
        assert_same(model.state_dict(), states[at])
    with pytest.raises(NotFoundError):
        DcpReader(url, version=7)


def bytes_read(url):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, zeros

    table = zeros(200_000, 8, device_mesh=init_device_mesh("cpu", (4,)), placements=[Shard(0)])
    fetched, get = [], LocalBackend.get
    LocalBackend.get = lambda *arguments: fetched.append(data := get(*arguments)) or data
    dcp.load({"model": {"items.weight": table}}, storage_reader=DcpReader(url))
    return sum(map(len, fetched)), assemble({"table": table})["table"]


def test_a_rank_fetches_only_its_own_rows(url):
    job = plain.Job(model=partial(plain.Net, 200_000))
    with job.attach(url, chunk_bytes=1 << 16) as checkpointer:
        checkpointer.save(0)
    table = job.model.items.weight.detach()
    for read, loaded in on_ranks(4, bytes_read, url):
        assert torch.equal(loaded, table) and table.nbytes / 8 < read < table.nbytes / 3
