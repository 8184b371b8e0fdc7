"""Checkpointing DDP training, in whose first attempt rank 1 dies with CUDA's message for an ECC error."""

import os
import time
from pathlib import Path

STEPS, FAULTY_STEP = 20, 12
CHECKPOINT = Path(os.environ["CLUSTERCONSOLE_JOB_ID"] + ".pt")


def train(rank: int, attempt: int) -> None:
    # Imported here, as the time until a rank starts is ours and the time that torch takes to load is not.
    import torch

    torch.distributed.init_process_group("gloo")
    model, done = torch.nn.Linear(8, 1), 0
    if CHECKPOINT.exists():
        weights, done = torch.load(CHECKPOINT)
        model.load_state_dict(weights)
    print(f"attempt {attempt} begins after step {done}", flush=True)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.01)
    for step in range(done + 1, STEPS + 1):
        if (attempt, rank, step) == (0, 1, FAULTY_STEP):
            print(f"fault at {time.time()}", flush=True)
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        optimizer.zero_grad()
        parallel(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        if rank == 0 and step % 5 == 0:
            torch.save((model.state_dict(), step), CHECKPOINT)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    print(f"attempt {restarts} on {os.environ['CLUSTERCONSOLE_NODE']} started at {time.time()}", flush=True)
    train(int(os.environ["RANK"]), restarts)
