"""The demo's simulated cluster as a fixture: real SSH, agents and ranks, with no sshd.

Import `make_demo` into a test module or a conftest.py. Then `demo = make_demo(4)` starts healthy, idle nodes.
"""

import contextlib

import pytest

from clusterconsole.backends.demo.cluster import DemoCluster

# Arguments of train.py: a job that ends by itself at once, and one that lasts until it is ended.
SHORT_JOB = ("--steps", "6", "--step-seconds", "0.01", "--checkpoint-every", "3")
ENDLESS_JOB = ("--steps", "1000000", "--step-seconds", "0.1", "--checkpoint-every", "5")


@pytest.fixture
def make_demo():
    with contextlib.ExitStack() as stack:
        yield lambda nodes=4, *, faults=False: stack.enter_context(DemoCluster(nodes, faults=faults))
