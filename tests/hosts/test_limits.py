"""Input past a limit is refused by name, within a cap on memory and on CPU time."""

import resource

import pytest

MEMORY_CAP_BYTES = 400 * 2**20
CPU_CAP_S = 20
MIB = 2**20


def capped():
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_CAP_S, CPU_CAP_S))


HOSTFILES = {
    "one huge range": (lambda: "n[1-999999999999]", "65,536 nodes"),
    "ranges that multiply": (lambda: "r[1-60000]c[1-60000]n[1-60000]", "65,536 nodes"),
    "ranges that add up": (lambda: "a[1-40000]\nb[1-40000]", "65,536 nodes"),
    "a million lines": (lambda: "".join(f"n{number}\n" for number in range(10**6)), "65,536 nodes"),
    "huge slots": (lambda: "a slots=99999999999999", "1,024 slots"),
    "huge devices": (lambda: "a devices=0-999999999", "1,024 slots"),
    "one name repeated": (lambda: "a\n" * 4 * MIB, "1,024 slots"),
    "one huge name": (lambda: "a" * 15 * MIB, "too long"),
    "a huge list in brackets": (lambda: "n[" + "1," * 900_000 + "1]", "65,536 nodes"),
    "a huge run of brackets": (lambda: "n[1]" * 500_000, "too long"),
    "a huge file": (lambda: "#" * (16 * MIB + 1), "16 MiB"),
}


@pytest.mark.parametrize("case", HOSTFILES)
def test_hostfile_past_a_limit(cli, tmp_path, case):
    make, limit = HOSTFILES[case]
    (tmp_path / "hosts").write_text(make())
    result = cli("nodes", "-H", "hosts", preexec_fn=capped)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr[-500:]
    assert limit in result.stderr and len(result.stderr) < 500


@pytest.mark.parametrize(
    ("arguments", "limit"),
    [
        (["nodes", "-H", "/dev/zero"], "16 MiB"),
        (["nodes", "-w", "n[1-65537]"], "65,536 nodes"),
        (["nodes", "-w", "a", "-i", "a[1-999999999]:0"], "65,536 nodes"),
        (["nodes", "-w", "a", "-x", "a:0-999999999"], "1,024 slots"),
        (["nodes", "-w", "a", "--num-gpus", "1025"], "1,024 slots"),
        (["exclude", "n[1-999999999]", "--reason", "x"], "65,536 nodes"),
        (["exclude", "n[1-60000]:0-1023", "--reason", "x"], "65,536"),
    ],
)
def test_flags_past_a_limit(cli, arguments, limit):
    result = cli(*arguments, preexec_fn=capped)
    assert result.returncode == 2 and limit in result.stderr, result.stderr[-500:]


@pytest.mark.slow
def test_the_largest_allowed_hostfile_fits(cli, tmp_path):
    (tmp_path / "hosts").write_text("n[1-65536] slots=1024\n")
    result = cli("nodes", "-H", "hosts", "-x", "n[1-65535]:1023", "--num-gpus", "1000", preexec_fn=capped)
    lines = result.stdout.splitlines()
    assert (len(lines), lines[-1]) == (65536, "n65536 slots=1000"), result.stderr[-500:]
