"""Quantized models as they are served: traced, scripted, saved and loaded again."""

import copy
import io

import pytest
import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.fx import symbolic_trace

from deltastore import Follower, UnsupportedError
from tests.support.devices import needs_fbgemm_cuda
from tests.support.needs import needs_torchrec
from tests.support.recommender import DIM, ROWS, Job
from tests.support.serving import quantized
from tests.support.states import assert_same

IDS = torch.cat([torch.arange(max(ROWS.values())) % rows for rows in ROWS.values()])
needs_scripting = needs_torchrec("1.5", "FBGEMM 1.4's CPU build cannot script a quantized kernel")


class Server(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.sparse, self.head = model.sparse, model.head
        self.pooled = hasattr(model.sparse, "embedding_bags")

    def forward(self, ids: torch.Tensor, lengths: torch.Tensor):
        found = self.sparse(KeyedJaggedTensor(["f0", "f1", "f2"], ids, lengths=lengths))
        return self.head(found.values().view(-1, DIM) if self.pooled else found["f0"].values())


def script(model, device="cpu"):
    answers(model, device)  # A sharded model sets itself up in its first forward.
    leaves = ["IntNBitTableBatchedEmbeddingBagsCodegen"]
    return torch.jit.script(symbolic_trace(model, leaf_modules=leaves))


def scripted(model, device="cpu"):
    torch.jit.save(script(model, device), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()), map_location=device)


def answers(model, device="cpu"):
    with torch.no_grad():
        return model(IDS.to(device), torch.ones_like(IDS, device=device)).cpu()


def placed(first):
    def plan(model, _):
        places = {name: plans.table_wise(1, compute_kernel="quant") for name in ROWS} | {"a": first}
        sharder = QuantEmbeddingBagCollectionSharder()
        tables = plans.construct_module_sharding_plan(model.sparse, places, sharder, 2, 2, "cpu")
        return ShardingPlan({"sparse": tables})

    return plan


def follow(server, url, pooled=True):
    """Yields the trained model after each refresh."""
    job, follower = Job(None, pooled=pooled), Follower(server, url)
    with job.attach(url) as checkpointer:
        for step in range(3):
            job.train(step)
            checkpointer.save(step).result()
            follower.refresh()
            yield Server(job.model)


@needs_scripting
@pytest.mark.parametrize(
    ("precision", "pooled", "plan"),
    [
        ("int8", True, None),
        ("int4", False, None),
        ("fp16", True, None),
        ("int8", True, placed(plans.table_wise(0, compute_kernel="quant"))),
    ],
)
def test_a_scripted_follower_equals_quantizing_again(url, precision, pooled, plan):
    server = scripted(quantized(Server(Job(None, pooled=pooled, seed=4).model), precision, plan))
    for model in follow(server, url, pooled):
        assert_same(answers(server), answers(quantized(model, precision)))


@needs_scripting
def test_split_tables_are_followed_through_the_model_that_was_traced(url):
    plan = placed(plans.row_wise(compute_kernel="quant"))
    eager = quantized(Server(Job(None, seed=4).model), "int8", plan)
    server = script(eager)
    with pytest.raises(UnsupportedError, match=r"'sparse.embedding_bags.a' is split"):
        Follower(server, url)
    for model in follow(eager, url):
        assert_same(answers(server), answers(quantized(model, "int8")))


def test_a_frozen_model_is_refused(url):
    with pytest.raises(UnsupportedError, match="frozen"):
        Follower(torch.jit.freeze(torch.jit.script(nn.Linear(2, 2).eval())), url)


@pytest.mark.cuda
@pytest.mark.parametrize("eager", [True, False])
def test_a_quantized_follower_on_a_gpu(url, eager):
    needs_fbgemm_cuda()

    def on_gpu(model):
        return quantized(copy.deepcopy(model).cuda(), "int8")

    server = on_gpu(Server(Job(None, seed=4).model))
    server = server if eager else scripted(server, "cuda")
    for model in follow(server, url):
        assert_same(answers(server, "cuda"), answers(on_gpu(model), "cuda"))
