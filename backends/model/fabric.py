"""Which of a node's RDMA ports are the training fabric. Checks, benchmarks and screens all ask here."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from clusterconsole.backends.model.facts import IbPort, NodeFacts
from clusterconsole.backends.model.memo import for_the_last_facts

# Plain network cards look like RoCE adapters. A fabric has this many ports of one model at work, or fast ones.
MIN_ROCE_PORTS = 3
LEAST_ROCE_GBPS = 100

# Its NVSwitches are not on the PCI bus: the host manages them through InfiniBand ports of this rate.
_HGX_BLACKWELL = re.compile(r"\bB[123]00\b")
_SWITCH_MANAGEMENT_GBPS = 100
# Azure's names for a virtual machine's front end.
_FRONT_END = re.compile(r"mlx\d_an\d|mana_")


@for_the_last_facts
def fabric_ports(facts: NodeFacts) -> list[IbPort]:
    """Pick the ports that carry training traffic, including those that should and are down.

    The profile's ports come first, then those that NCCL_IB_HCA names. Otherwise the adapters' kinds, models and places
    decide. A rate alone never does, since that would hide a port that has dropped to half of it.
    """
    if named := [port for port in facts.ib if port.name in facts.profile_ports]:
        return named
    setting = facts.nccl_ib_hca or ""
    allowed = [port for port in facts.ib if nccl_selects(setting, port.device, port.port)]
    entries = {entry.partition(":")[0] for entry in setting.removeprefix("=").split(",")}
    # A prefix such as "mlx5", or a list of exclusions, only narrows the choice.
    if not setting.startswith("^") and any(port.device in entries for port in allowed):
        return [port for port in allowed if port.device in entries]
    ports = _usable(facts, allowed or facts.ib)
    gpu_count = max(len(facts.gpus), sum(device.kind in ("nvidia", "amd") for device in facts.pci or ()))
    return _without_extras(_main_network(ports), gpu_count)


def benchmark_ports(facts: NodeFacts) -> list[IbPort]:
    """Pick the fabric's active ports that perftest can use. EFA lacks the connections that it needs."""
    return [port for port in fabric_ports(facts) if port.active and port.link_layer != "EFA"]


def side_ports(facts: NodeFacts) -> list[IbPort]:
    """Pick the physical ports that are not the fabric, such as those for storage and management."""
    fabric = {port.name for port in fabric_ports(facts)}
    return [port for port in facts.ib if port.name not in fabric and not port.virtual]


def switch_management_ports(facts: NodeFacts) -> list[IbPort]:
    """Pick the ports through which a Blackwell board's NVSwitches are managed: the functions of one slow adapter."""
    slots: Counter[str | None] = Counter()
    if any(_HGX_BLACKWELL.search(gpu.name or "") for gpu in facts.gpus):
        slots.update(_slot(port) for port in facts.ib if _has_management_rate(port))
    return [
        port
        for port in facts.ib
        if port.device.startswith("mezz") or (slots[_slot(port)] > 1 and (_slot(port) or _has_management_rate(port)))
    ]


def nccl_selects(setting: str, name: str, port: int | None = None) -> bool:
    """Whether one of NCCL's lists of devices selects this one.

    They hold prefixes, each with an optional `:port`. A leading `^` excludes, and `=` wants whole names.
    """
    excludes = setting.startswith("^")
    exact = setting.removeprefix("^").startswith("=")
    entries = [entry.split(":") for entry in setting.removeprefix("^").removeprefix("=").split(",") if entry]
    listed = any(
        (name == prefix if exact else name.startswith(prefix)) and (port is None or rest[:1] in ([], [str(port)]))
        for prefix, *rest in entries
    )
    return (listed or not entries) != excludes


def _has_management_rate(port: IbPort) -> bool:
    return port.is_infiniband and port.rate_gbps == _SWITCH_MANAGEMENT_GBPS


def _slot(port: IbPort) -> str | None:
    return port.pci_address and port.pci_address.rpartition(".")[0]


def _usable(facts: NodeFacts, ports: Sequence[IbPort]) -> list[IbPort]:
    """Leave out what cannot be the fabric, whatever else the node has."""
    management = {port.name for port in switch_management_ports(facts)}
    usable = [port for port in ports if not (port.iwarp or port.name in management or _FRONT_END.match(port.device))]
    # A container sees every adapter in sysfs, but has device files only for its own.
    if facts.confined and any(port.has_device_file for port in usable):
        usable = [port for port in usable if port.has_device_file is not False]
    physical_layers = {port.link_layer for port in usable if not port.virtual}
    return [port for port in usable if not port.virtual or port.link_layer not in physical_layers]


def _main_network(ports: Sequence[IbPort]) -> list[IbPort]:
    """EFA, or else InfiniBand unless RoCE outweighs it, as it does where InfiniBand is only for storage."""
    if efa := [port for port in ports if port.link_layer == "EFA"]:
        return efa
    infiniband = _main_model([port for port in ports if port.link_layer != "Ethernet"])
    roce = _main_model([port for port in ports if port.link_layer == "Ethernet"])
    at_work = sum(port.active for port in roce)
    if infiniband:
        outweighs = at_work >= max(MIN_ROCE_PORTS, len(infiniband)) and _total_gbps(roce) > _total_gbps(infiniband)
        return roce if outweighs else infiniband
    is_management_bond = len(roce) == 1 and "bond" in roce[0].device
    is_fast = _top_gbps(roce) >= LEAST_ROCE_GBPS
    return roce if at_work >= MIN_ROCE_PORTS or (is_fast and not is_management_bond) else []


def _main_model(ports: Sequence[IbPort]) -> list[IbPort]:
    """The ports of the model that carries most, and any as fast, since a replaced adapter may be a newer one."""
    by_model = defaultdict(list)
    for port in ports:
        by_model[port.model].append(port)
    if not by_model:
        return []
    main = max(by_model.values(), key=lambda group: (_total_gbps(group), len(group)))
    top_gbps = _top_gbps(main)
    return [port for port in ports if port.model in (main[0].model, None) or 0 < top_gbps <= _top_gbps([port])]


def _without_extras(ports: list[IbPort], gpu_count: int) -> list[IbPort]:
    """A fabric has the same number of ports for each GPU. Once that many are found, the rest are something else."""
    if gpu_count < 2:
        return ports
    slots = Counter(map(_slot, ports))
    # Storage adapters have two ports, where the GPUs' have one.
    single = [port for port in ports if _slot(port) and slots[_slot(port)] == 1]
    if len(single) == gpu_count and _top_gbps(single) == _top_gbps(ports):
        return single
    top_gbps = _top_gbps(ports)
    fastest = {port.name for port in ports if port.active and port.rate_gbps == top_gbps}
    if not fastest or len(fastest) % gpu_count:
        return ports
    return [port for port in ports if port.name in fastest or not port.state or port.awaits_manager or port.has_dropped]


def _total_gbps(ports: Sequence[IbPort]) -> float:
    return sum(port.rate_gbps or 0 for port in ports if port.active)


def _top_gbps(ports: Sequence[IbPort]) -> float:
    return max((port.rate_gbps or 0 for port in ports if port.active), default=0)
