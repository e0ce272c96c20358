"""What ZeRO-3, FSDP2 and NCCL do only on a GPU. Each test is one rank, in a process of its own."""

import os
import socket
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from multiprocessing import get_context

import pytest
import torch
from accelerate import InitProcessGroupKwargs
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from hfplugins.distributed.measuring import isolated_eval
from tests import tiny
from tests.contract.harness.backends import training_arguments
from tests.contract.harness.case import Case
from tests.prompt_search import kit as search_kit
from tests.training import at_setup, trainer

from .kit import needs_gpu

pytestmark = needs_gpu


def place(port):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))


@pytest.fixture
def one_rank():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    with ProcessPoolExecutor(1, get_context("spawn"), place, (port,)) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def is_idle_after_a_write(folder):
    def write(host):
        start = host.weights.snapshot("start")
        host.weights.restore(start)  # a kernel's first launch waits by itself
        torch.cuda._sleep(10**9)
        host.weights.restore(start)
        return torch.cuda.current_stream().query()

    return at_setup(trainer(folder, **training_arguments(Case(backend="zero3"))), write)


def test_weights_are_written_before_zero3_can_gather_them(one_rank, tmp_path):
    assert one_rank(is_idle_after_a_write, tmp_path)


def draws_beside_an_offloaded_model():
    model, draws = fully_shard(tiny.model(), offload_policy=CPUOffloadPolicy()), []
    assert all(parameter.is_cpu for parameter in model.parameters())
    for _ in range(2):
        with isolated_eval(model, seed=1):
            draws.append(torch.rand((), device="cuda").item())
    return draws


def test_a_score_is_seeded_on_the_gpu_where_fsdp2_offloads_the_weights(one_rank):
    first, second = one_rank(draws_beside_an_offloaded_model)
    assert first == second


def timeout_of_a_search(timeout):
    handlers = [InitProcessGroupKwargs(timeout=timeout)]
    search_kit.trainer(ppo_kwargs={"accelerator_kwargs": {"kwargs_handlers": handlers}})
    return torch.distributed.group.WORLD._get_backend(torch.device("cuda")).options._timeout


def test_a_search_starts_its_process_group_with_the_users_timeout(one_rank):
    assert one_rank(timeout_of_a_search, timedelta(hours=3)) == timedelta(hours=3)
