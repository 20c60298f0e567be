"""A Publisher and a Follower on a device."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from deltastore import Checkpointer, DeltaStore, Follower, Publisher
from deltastore.devices import runtime
from tests.support import kernel_job, plain, zch
from tests.support.devices import needs_fbgemm_cuda, on_each_device
from tests.support.states import assert_same, whole


@pytest.mark.parametrize("fraction", [1, 0.5])
@on_each_device
def test_a_follower_gets_what_a_fused_model_publishes(rig, url, fraction):
    job, server = kernel_job.Job(rig), kernel_job.Job(rig, seed=1)
    follower = Follower(server.model, url)
    with Publisher(job.model, url, fraction=fraction) as publisher:
        for step in range(4):
            job.train(step)
            publisher.publish(step, flush=step == 3).result()
            follower.refresh()
    assert_same(server.weights(), job.weights())


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@on_each_device
def test_a_narrower_precision_is_published_as_from_the_cpu(rig, url, precision):
    on_cpu = plain.Net(sparse=False)
    for name, model in {"cpu": on_cpu, "device": copy.deepcopy(on_cpu).to(rig.device)}.items():
        with Publisher(model, url / name, precision=precision) as publisher:
            publisher.publish(0)
            model.items.weight.data[3:9] = 0.25
            assert publisher.publish(1).result().rows == 6
    stored = [DeltaStore(url / name).read("items").columns["weight"] for name in ("cpu", "device")]
    assert stored[0].tobytes() == stored[1].tobytes()


@on_each_device
def test_identities_are_followed(rig, url):
    if rig.is_real:
        needs_fbgemm_cuda()
    make = partial(zch.Job, sharded=False, device=rig.device)
    job, server = make(), make(seed=4)
    follower, ids = Follower(server.model, url), zch.raw_ids(2)
    with Publisher(job.model, url) as publisher:
        for step in range(3):
            job.train(step)
            publisher.publish(step).result()
            follower.refresh()
    assert_same(*whole([server.vectors(ids), job.vectors(ids)]))


@on_each_device
def test_an_update_and_requests_on_other_streams_wait_for_each_other(rig, url):
    trained, server = nn.Embedding(1000, 8), nn.Embedding(1000, 8).to(rig.device)
    ids, follower, answers = torch.arange(1000).to(rig.device), Follower(server, url), []

    def request(delay):
        with follower.lock, rig.new_stream(), torch.no_grad():
            if delay:
                rig.keep_busy()
            answers.append(server(ids))

    def slow_hook(module, _):
        rig.keep_busy()
        module.weight.data.add_(10)

    server.register_load_state_dict_post_hook(slow_hook)
    with Checkpointer(trained, url) as checkpointer:
        for step in range(3):
            trained.weight.data.fill_(step)
            checkpointer.save(step).result()
            follower.refresh()
            request(delay=False)
            request(delay=True)
    runtime.wait_for_device(rig.device)
    assert [set(a.cpu().view(-1).tolist()) for a in answers] == [{10 + n // 2} for n in range(6)]
