import tempfile

import pytest

from tests.support.lab import Lab
from tests.support.tools import need_program
from tests.transport.support import QUICK_KEX


@pytest.fixture(scope="module")
def lab():
    """Three nodes for a whole module, whose tests leave the servers as they are."""
    need_program("sshd")
    with (
        tempfile.TemporaryDirectory(prefix="lab", ignore_cleanup_errors=True) as folder,
        Lab(folder, 3, sshd_options={**QUICK_KEX, "AllowTcpForwarding": "local"}) as lab,
    ):
        yield lab
