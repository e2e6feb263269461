"""Distributed checkpoints, written by real ranks that talk over loopback."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

RANKS = 3


def write_sample(folder, pieces=None, per_rank=None):
    """Save a checkpoint with every kind of entry to `folder`. It takes some seconds, so call it once for a module.

    The same ranks can also save the sample's `model` as Hugging Face pieces, and with metadata for each rank.
    """
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    targets = [str(Path(path).absolute()) if path else "" for path in (folder, pieces, per_rank)]
    command = [sys.executable, "-m", "tests.support.distributed", *targets]
    subprocess.run(command, check=True, timeout=300, env=environment, cwd=Path(__file__).parents[2])
    return Path(folder)


def joined_by_torch(folder):
    """What `dcp_to_torch_save` makes of a folder."""
    with tempfile.TemporaryDirectory() as scratch:
        dcp_to_torch_save(folder, Path(scratch, "joined.pt"))
        return torch.load(Path(scratch, "joined.pt"), weights_only=False)


def _sample(rank):
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (RANKS,))

    def cut(tensor, axis):
        return distribute_tensor(tensor, mesh, [Replicate() if axis is None else Shard(axis)], src_data_rank=None)

    def transposed(tensor, axis):
        local = cut(tensor, axis).to_local().t().contiguous().t()
        return DTensor.from_local(local, mesh, [Shard(axis)], shape=tensor.shape, stride=tensor.stride())

    model = {
        "rows.weight": cut(torch.randn(7, 5), 0),
        "columns.weight": cut(torch.randn(5, 8), 1),
        "middle": cut(torch.randn(2, 7, 3).bfloat16(), 1),
        "last": cut(torch.randint(100, (2, 3, 4)), 2),
        "replicated": cut(torch.randn(3, 2), None),
    }
    trained = torch.nn.ParameterList([cut(torch.randn(4, 5), 0), cut(torch.randn(4, 5), 1)])
    optimizer = torch.optim.Adam(trained.parameters())
    for parameter in trained:
        parameter.grad = parameter.detach() * 2
    optimizer.step()
    return {
        "model": model,
        "odd": {
            "one row": cut(torch.randn(1, 4), 0),
            "two columns": cut(torch.randn(3, 2).half(), 1),
            "transposed rows": transposed(torch.randn(8, 5), 0),
            "transposed columns": transposed(torch.randn(5, 8), 1),
            "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
            "mask": cut(torch.randn(3, 5) > 0, 1),
            "complex": cut(torch.randn(3, 5, dtype=torch.complex128), 1),
            "float8": torch.randn(4).to(torch.float8_e4m3fn),
            "scalar": torch.tensor(2.5),
            "empty": torch.zeros(0, 3),
            "parameter": torch.nn.Parameter(torch.randn(2)),
        },
        "optimizer": optimizer.state_dict(),
        "list": [torch.ones(2), 3, None, {"a.b": torch.zeros(1), 4: "four"}, [cut(torch.randn(4), 0), "x"]],
        "plain": {"step": 7, "name": "run", "rates": [0.1, 0.2], "none": None, "nothing": {}, "bytes": b"\xff"},
        "tuple": (torch.arange(3), {"inside": 1}),
        f"only on rank {rank}": torch.full((2,), rank),
    }


def _save(rank, meeting, folder, pieces, per_rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=RANKS)
    sample = _sample(rank)
    dcp.save(sample, checkpoint_id=folder)
    if pieces:
        dcp.save(sample["model"], storage_writer=dcp.HuggingFaceStorageWriter(pieces, save_distributed=True))
    if per_rank:
        dcp.save(sample["model"], checkpoint_id=per_rank, use_collectives=False)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    # The ranks are forked from this fresh process, so that the slow imports happen once.
    import torch._dynamo
    import torch.distributed.tensor

    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(_save, (f"{scratch}/meeting", *sys.argv[1:]), RANKS, start_method="fork")
