"""The last rank fails after a while, and the others sleep until they are told to end. Each notes when it ended."""

import os
import signal
import time


def end(code: int) -> None:
    with open("ends", "a") as file:
        file.write(f"{time.time()}\n")
    os._exit(code)


signal.signal(signal.SIGTERM, lambda *_: end(0))
time.sleep(5 if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1 else 600)
end(3)
