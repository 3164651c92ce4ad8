"""What each rank runs: `torchrun --nproc-per-node 2 ranks.py BACKEND CASE ...`. A case compares with eager."""

import copy
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from ingot import compiler


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def compiled(f, **keywords):
    return torch.compile(f, backend="ingot", **keywords)


def mesh():
    return init_device_mesh(torch.get_default_device().type, (dist.get_world_size(),))


def assert_trains_alike(distribute, same_batch=False):
    """`distribute` takes a model, and what compiles a module or leaves it alone."""
    torch.manual_seed(0)
    original, outcomes = nn.Sequential(Block(), Block()), []
    for wrap in (compiled, lambda f, **_: f):
        model = copy.deepcopy(original)
        run, losses = distribute(model, wrap), []
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        torch.manual_seed(1 if same_batch else 1 + dist.get_rank())
        for _ in range(3):
            losses.append(run(torch.randn(2, 4, 16)).square().mean())
            losses[-1].backward()
            optimiser.step()
            optimiser.zero_grad()
        with torch.no_grad():
            losses.append(run(torch.randn(2, 4, 16)).sum())
        outcomes.append((losses, tree_map_only(DTensor, DTensor.full_tensor, list(model.parameters()))))
    torch.testing.assert_close(*outcomes)


def ddp():
    """With buckets this small, Dynamo hands over the graph in pieces, and with fake tensors."""
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1024
    assert_trains_alike(lambda model, wrap: wrap(DistributedDataParallel(model, bucket_cap_mb=0.003)))


def fsdp():
    def distribute(model, wrap):
        for at, block in enumerate(model):
            model[at] = fully_shard(wrap(block, fullgraph=True), mesh=mesh())
        return fully_shard(model, mesh=mesh())

    assert_trains_alike(distribute)


def fsdp_compiled_whole():
    def distribute(model, wrap):
        for module in (*model, model):
            fully_shard(module, mesh=mesh())
        return wrap(model)

    assert_trains_alike(distribute)


def tensor_parallel():
    plan = {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}
    assert_trains_alike(lambda m, wrap: wrap(parallelize_module(m, mesh(), plan), fullgraph=True), same_batch=True)


def sequence_parallel():
    plan = {
        "*.norm": SequenceParallel(),
        "*.up": ColwiseParallel(input_layouts=Shard(1)),
        "*.down": RowwiseParallel(output_layouts=Shard(1)),
    }
    assert_trains_alike(lambda model, wrap: wrap(parallelize_module(model, mesh(), plan), fullgraph=True))


def collectives():
    """Large enough that buffers are reused, and with an operand that is overwritten while it may be in flight."""

    def f(x, total):
        group = dist.group.WORLD
        gathered = functional.wait_tensor(functional.all_gather_tensor(total, 0, group))  # or eager would race
        total.add_(x)
        dist.all_reduce(total)
        scattered = functional.reduce_scatter_tensor(x.sin(), "sum", 0, group)
        swapped = functional.all_to_all_single(x.cos(), None, None, group)
        return gathered + 1, scattered * 2, swapped.t() @ x.exp()

    run = compiled(f, fullgraph=True)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        x, ours = torch.randn(2, 256, 256).unbind()
        x, ours, theirs = x.clone(), ours.clone(), ours.clone()
        torch.testing.assert_close((run(x, ours), ours), (f(x, theirs), theirs))


def shared_cache():
    """The first rank compiles, and the other then schedules nothing."""
    scheduled, prepare, x = [], compiler.prepare, torch.arange(77.0)
    compiler.prepare = lambda *given: scheduled.append(given) or prepare(*given)
    for turn in range(dist.get_world_size()):
        if turn == dist.get_rank():
            torch.testing.assert_close(compiled(lambda x: x.cos() * 77)(x), x.cos() * 77)
        dist.barrier()
    assert len(scheduled) == (dist.get_rank() == 0)


if __name__ == "__main__":
    backend, *cases = sys.argv[1:]
    if backend == "nccl":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device("cuda")
    dist.init_process_group(backend)
    for case in cases:
        torch.compiler.reset()
        globals()[case]()
        print(f"rank {dist.get_rank()} passed {case}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()
