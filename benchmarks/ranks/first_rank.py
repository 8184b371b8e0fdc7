"""Says when it started, and ends."""

import time

print(f"started at {time.time()}", flush=True)
