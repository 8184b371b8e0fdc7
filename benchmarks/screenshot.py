"""Take the manual's pictures by playing the demo's story in the real console: `python -m benchmarks.screenshot`."""

import asyncio
import sys
from pathlib import Path

from clusterconsole.backends.demo.cluster import DemoCluster
from clusterconsole.backends.demo.tour import Tour
from tests.support.console import open_console
from tests.support.programs import Unusable, find_program

PICTURES = Path(__file__).resolve().parent.parent / "docs" / "pictures"
SIZE = (128, 42)


async def play(demo, folder):
    tour = Tour(demo)
    async with open_console(tour.open_backend, SIZE, hint=tour.hint, first_spec=tour.job) as console:
        await console.until(lambda: console.app.fleet.slow_ports, "the slow rail")
        await console.png(folder / "fleet.png")
        await console.press("V", "m")
        await console.sees("TEMPERATURE")
        await console.png(folder / "matrix.png")
        await console.press("escape", "2")
        await console.sees("mlx5_4")
        await console.png(folder / "health.png")
        await console.press("3")
        await console.sees("Ready")
        await console.png(folder / "launch.png")
        await console.press("L")
        await console.sees("Launch tiny-llm")
        await console.press("y")
        await console.sees("relaunch on a spare", "end of log", "resumes without")
        await console.png(folder / "job.png")


def main():
    try:
        find_program("rsvg-convert")
    except Unusable as error:
        sys.exit(f"{error}; on Debian it is in librsvg2-bin")
    folder = Path(sys.argv[1]).absolute() if sys.argv[1:] else PICTURES
    with DemoCluster() as demo:
        asyncio.run(play(demo, folder))
    print(folder)


if __name__ == "__main__":
    main()
