"""DDP training with short steps, which are the worst case for the hook. Each rank prints its timings as JSON."""

import json
import sys
import threading
import time

import torch
from torch._C._distributed_c10d import Logger

WARM_UP_STEPS = 20


def hook_thread_cpu_s() -> float | None:
    for thread in threading.enumerate():
        if thread.name == "clusterconsole" and thread.ident:
            return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    return None


def main(steps: int) -> None:
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in "1234")))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    inputs = torch.randn(64, 256)
    # The one call of each step that the hook wraps.
    log, logging_s = Logger.set_runtime_stats_and_log, [0.0]

    def timed_log(logger: Logger) -> None:
        start = time.thread_time()
        log(logger)
        logging_s[0] += time.thread_time() - start

    def train(count: int) -> None:
        for _ in range(count):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()

    train(WARM_UP_STEPS)
    Logger.set_runtime_stats_and_log = timed_log
    before_s, start = hook_thread_cpu_s(), time.perf_counter()
    train(steps)
    wall_s, after_s = time.perf_counter() - start, hook_thread_cpu_s()
    watching_s = (after_s or 0) - (before_s or 0) + logging_s[0]
    print(json.dumps({"hooked": after_s is not None, "step_s": wall_s / steps, "watching_s": watching_s / steps}))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
