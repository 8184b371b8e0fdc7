"""The agent's answers to preflight, typed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Activation:
    """What sourcing the venv script did."""

    error: str | None = None
    changed: Mapping[str, str] = field(default_factory=dict)
    removed: tuple[str, ...] = ()
    # The interpreter that it put first on the PATH, if any.
    python: str | None = None


@dataclass(frozen=True, slots=True)
class ActiveJob:
    job: str
    name: str | None = None
    holds: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class NetworkInterface:
    name: str
    up: bool = True
    addresses: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Logind:
    settings: Mapping[str, str]
    user: str
    uid: int
    lingers: bool = False


@dataclass(frozen=True, slots=True)
class Inspection:
    environ: Mapping[str, str]
    activation: Activation | None = None
    jobs: tuple[ActiveJob, ...] = ()
    interfaces: tuple[NetworkInterface, ...] | None = None
    # Those that the job may use, and one of each physical core among them. Read only for binding.
    cpus: tuple[int, ...] = ()
    cores: tuple[int, ...] = ()
    # The PCI device, without its function, behind each of ROCm's indices.
    amd_order: tuple[str, ...] = ()
    logind: Logind | None = None


@dataclass(frozen=True, slots=True)
class Interpreter:
    version: str
    has_module: bool | None = None
    has_torch: bool = False
    torch_version: str | None = None
    has_deepspeed: bool = False


@dataclass(frozen=True, slots=True)
class CommandTrial:
    """Each error reads on from its subject: "does not exist"."""

    cwd_error: str | None = None
    python: Interpreter | None = None
    python_error: str | None = None
    target_error: str | None = None
    # The error is that there is no such script or program.
    target_is_missing: bool = False
    # Of the script that the command's interpreter or launcher is to run.
    script_error: str | None = None
    # A program that was named without a path, and is in the working directory.
    only_in_cwd: bool = False
    has_ninja: bool = False
    log_dir_error: str | None = None


@dataclass(frozen=True, slots=True)
class MasterProbe:
    """One node's try at one of the master's addresses."""

    error: str | None = None
    # The node's own address on that connection.
    source: str | None = None


@dataclass(frozen=True, slots=True)
class Fetched:
    attempts: Mapping[str, MasterProbe]
    # Empty if the node's host name does not resolve, and None if the resolver was too slow to say.
    own_name_addresses: tuple[str, ...] | None = None
