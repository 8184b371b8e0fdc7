"""Plain PyTorch DDP training, with checkpoints. It knows nothing of clusterconsole, and runs under torchrun too.

    clusterconsole launch -H hosts examples/train_ddp.py --steps 200 --checkpoint /shared/run.pt

It uses gloo on CPUs. With --backend nccl each rank takes the GPU of its local rank.
"""

import argparse
import hashlib
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FEATURES, BATCH = 32, 64


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fit a small network with DistributedDataParallel.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--step-seconds", type=float, default=0, help="slow each step down, to have time to watch")
    parser.add_argument("--backend", default="gloo", choices=["gloo", "nccl"])
    parser.add_argument("--checkpoint", type=Path, help="on storage that all nodes share; resumed if it exists")
    parser.add_argument("--checkpoint-every", type=int, default=10)
    parser.add_argument("--local_rank", type=int, help="DeepSpeed's launcher passes it; LOCAL_RANK is used")
    return parser.parse_args()


def batch_for(step: int, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each rank sees its own data, and a resumed run sees the same as an unbroken one."""
    inputs = torch.randn(BATCH, FEATURES, generator=torch.Generator().manual_seed(step * 100_003 + rank))
    return inputs, inputs[:, :4].sum(dim=1, keepdim=True).tanh()


def save(model: nn.Module, step: int, path: Path) -> None:
    """A rank that dies while it writes must not spoil the last good checkpoint."""
    draft = path.with_suffix(".draft")
    torch.save({"weights": model.state_dict(), "step": step}, draft)
    draft.replace(path)


def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cpu")
    if arguments.backend == "nccl":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(arguments.backend)
    rank = dist.get_rank()

    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(FEATURES, 128), nn.Tanh(), nn.Linear(128, 1)).to(device)
    done = 0
    if arguments.checkpoint and arguments.checkpoint.exists():
        checkpoint = torch.load(arguments.checkpoint, map_location=device)
        model.load_state_dict(checkpoint["weights"])
        done = checkpoint["step"]
        print(f"resumed after step {done}", flush=True)
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.05)

    for step in range(done + 1, arguments.steps + 1):
        inputs, targets = (tensor.to(device) for tensor in batch_for(step, rank))
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(parallel(inputs), targets)
        loss.backward()
        optimizer.step()
        time.sleep(arguments.step_seconds)
        if rank == 0 and arguments.checkpoint and step % arguments.checkpoint_every == 0:
            save(model, step, arguments.checkpoint)
        if step % 10 == 0:
            print(f"step {step} loss {loss.item():.4f}", flush=True)

    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    fingerprint = hashlib.sha256(repr(weights.tolist()).encode()).hexdigest()[:16]
    print(f"rank {rank} of {dist.get_world_size()} ends with weights {fingerprint}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
