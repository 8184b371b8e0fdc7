"""Prints COUNT numbered lines of about 100 bytes, at RATE lines a second."""

import sys
import time

count, rate = map(int, sys.argv[1:3])
batch, start = max(1, rate // 50), time.monotonic()
for first in range(0, count, batch):
    numbers = range(first, min(count, first + batch))
    sys.stdout.write("".join(f"line {number} {'.' * 85}\n" for number in numbers))
    time.sleep(max(0, start + numbers.stop / rate - time.monotonic()))
