"""Turn a node's slots into devices: the masks first, then filters and exclusions, then `--num-gpus`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from clusterconsole.backends.health.result import CheckResult, CheckStatus
from clusterconsole.backends.hosts.exclusions import excluded_gpu
from clusterconsole.backends.hosts.host import MAX_SLOTS, Exclusion, Host
from clusterconsole.backends.launch.devices.masks import MaskError
from clusterconsole.backends.launch.devices.vendors import STEP as VISIBILITY
from clusterconsole.backends.launch.devices.vendors import Device, Vendor, Visible
from clusterconsole.backends.launch.findings import Finding, failure, warning
from clusterconsole.backends.launch.preflight.inspection import ActiveJob
from clusterconsole.backends.launch.preview import DeviceCell, DeviceState
from clusterconsole.backends.model.facts import Gpu

SLOTS = "slots"
BUSY = "gpu_busy"
# Another's job has a process on every GPU, and naming them all would bury the other findings.
_NAMED_USERS = 2


@dataclass(frozen=True, slots=True)
class DeviceRequest:
    """What is asked of one node, and what is known against its devices."""

    host: Host
    # Slots that replace the host's own.
    picked: tuple[int, ...] | None = None
    count: int | None = None
    exclusions: Sequence[Exclusion] = ()
    jobs: Sequence[ActiveJob] = ()
    failed_checks: Sequence[CheckResult] = ()
    # Whether `count` means any that are idle, and not the first.
    takes_idle: bool = False


class DeviceAssignment:
    """One node's share of the job. Making it changes nothing; `vendor.export(devices)` then sets the variables."""

    def __init__(self, vendor: Vendor, request: DeviceRequest) -> None:
        self.vendor = vendor
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.slots: list[int] = []
        self._demand = request
        self._visible = Visible(())
        try:
            self._visible = vendor.visible()
        except MaskError as error:
            self.findings.append(failure(VISIBILITY, error.message, error.advice, ignorable=False))
            return
        self.slots = self._choose()
        self.findings += [*vendor.warnings(self.devices), *self._busy_findings()]

    @property
    def devices(self) -> list[Device]:
        return [device for device in map(self.device, self.slots) if device]

    @property
    def holds(self) -> tuple[str, ...]:
        """Not those that another job holds: the launch gets this far with them only if told to share."""
        taken = {hold for job in self._demand.jobs for hold in job.holds}
        return tuple(hold for hold in map(self._hold, self.devices) if hold and hold not in taken)

    def device(self, slot: int) -> Device | None:
        """Find the device in a slot; None if the node has too few."""
        devices = self._visible.devices
        if devices is None:
            return Device(str(slot))
        return devices[slot] if slot < len(devices) else None

    def is_set_aside(self, index: int) -> bool:
        """Say whether somebody left out the GPU with this index by name, and not merely by asking for fewer."""
        if any(device.gpu and device.gpu.index == index for device in self.devices):
            return False
        devices, host = self._visible.devices or (), self._demand.host
        slots = [slot for slot, device in enumerate(devices) if device.gpu and device.gpu.index == index]
        if not slots:
            return self._visible.mask is not None and any(gpu.index == index for gpu in self.vendor.gpus)
        stated = self._stated()
        if stated is None:
            return all(slot in host.skipped_devices or self._exclusion(slot) for slot in slots)
        named = len(devices) if host.slots is None or stated != tuple(range(host.slots)) else 0
        return all((slot < named and slot not in stated) or self._exclusion(slot) for slot in slots)

    def cells(self) -> tuple[DeviceCell, ...]:
        """Describe each slot for the console's grid of devices."""
        count = max(len(self._visible.devices or ()), self._demand.host.slots or 0, max(self.slots, default=-1) + 1)
        chosen = set(self.slots)
        shown = len(self._visible.devices or ()) if self._visible.mask and self._visible.devices else count
        return tuple(self._cell(slot, slot in chosen) for slot in range(shown))

    def _stated(self) -> tuple[int, ...] | None:
        return self._demand.host.devices if self._demand.picked is None else self._demand.picked

    def _choose(self) -> list[int]:
        request, devices, mask = self._demand, self._visible.devices, self._visible.mask
        stated, count = self._stated(), request.count if request.picked is None else None
        if mask and not devices and self.vendor.gpus:
            self.findings.append(warning(VISIBILITY, f"{mask} hides every GPU, so the ranks run on CPUs"))
        if stated is not None:
            slots = self._within_devices(stated)
        elif devices:
            slots = [slot for slot in range(len(devices)) if slot not in request.host.skipped_devices]
            if mask and len(devices) < len(self.vendor.inventory() or ()):
                self.notes.append(f"{mask} narrows the slots to {len(devices)}")
        elif self.vendor.name and not mask and not count:
            advice = "State them with slots=N in the hostfile, or with --num-gpus."
            self.findings.append(
                failure(SLOTS, f"cannot count the {self.vendor.name} devices", advice, ignorable=False)
            )
            return []
        else:
            free = (n for n in range(MAX_SLOTS) if n not in request.host.skipped_devices and not self._exclusion(n))
            return list(itertools.islice(free, count or 1))
        for exclusion in dict.fromkeys(filter(None, map(self._exclusion, slots))):
            self.notes.append(f"GPU {exclusion.gpu_index} is excluded: {exclusion.reason}")
        slots = [slot for slot in slots if not self._exclusion(slot)]
        if not slots:
            self.findings.append(failure(SLOTS, "no slot is left", self._slots_advice(), ignorable=False))
        elif count and count > len(slots):
            message = f"--num-gpus asks for {count} slots, and the node has only {len(slots)}"
            self.findings.append(failure(SLOTS, message, self._slots_advice()))
        if count and request.takes_idle:
            return sorted(sorted(slots, key=self._is_busy)[:count])
        return slots[:count]

    def _is_busy(self, slot: int) -> bool:
        device = self.device(slot)
        return bool(device and self._user(device))

    def _within_devices(self, stated: Sequence[int]) -> list[int]:
        devices, mask = self._visible.devices, self._visible.mask
        present = [slot for slot in stated if not devices or slot < len(devices)]
        if len(present) == len(stated):
            return present
        uuids = {gpu.uuid for gpu in self.vendor.gpus}
        gone = [excluded for excluded in self._demand.exclusions if excluded.gpu_uuid not in (None, *uuids)]
        if mask:
            self.notes.append(f"{mask} narrows the slots from {len(stated)} to {len(present)}")
        elif len(stated) - len(present) <= len(gone):
            self.notes += [f"GPU {excluded.gpu_index} is excluded, and gone: {excluded.reason}" for excluded in gone]
        elif not (self._demand.count and self._demand.picked is None and self._demand.count <= len(present)):
            message = f"{max(stated) + 1} slots are asked for, and the node has {len(devices or ())} GPUs"
            self.findings.append(failure(SLOTS, message, "Lower slots= in the hostfile, or look for the missing GPU."))
            return list(stated)
        return present

    def _slots_advice(self) -> str:
        if mask := self._visible.mask:
            return f"Slots count from 0 within {mask}."
        return "See slots= in the hostfile, the filters and `clusterconsole exclusions`."

    def _exclusion(self, slot: int) -> Exclusion | None:
        device = self.device(slot)
        if device and device.gpu:
            return excluded_gpu(self._demand.exclusions, device.gpu.index, device.gpu.uuid)
        if device and device.id.isdigit():
            return excluded_gpu(self._demand.exclusions, int(device.id), None)
        return excluded_gpu(self._demand.exclusions, None, device.id) if device else None

    def _hold(self, device: Device) -> str | None:
        if not self.vendor.name:
            return None
        return device.part or (device.gpu and device.gpu.uuid) or f"{self.vendor.name}:{device.id}"

    def _user(self, device: Device) -> str | None:
        """What is already on the device."""
        for job in self._demand.jobs:
            if self._hold(device) in job.holds:
                return f"job {job.job} ({job.name})"
        # A process is listed on the whole GPU, and may well be on another part of it.
        for process in (device.gpu.processes or ()) if device.gpu and not device.part else ():
            details = ", ".join(filter(None, [process.user, (process.command or "").partition(" ")[0]]))
            return f"process {process.pid}" + (f" ({details})" if details else "")
        return None

    def _busy_findings(self) -> Iterator[Finding]:
        users: dict[str, list[str]] = {}
        for device in self.devices:
            if user := self._user(device):
                users.setdefault(user, []).append(str(device.gpu.index) if device.gpu else device.id)
        if users:
            held = list(users.items())
            if len(held) > _NAMED_USERS + 1:
                rest = [gpu for _, ids in held[_NAMED_USERS:] for gpu in ids]
                held[_NAMED_USERS:] = [(f"{len(held) - _NAMED_USERS} others", rest)]
            message = "; ".join(f"GPU {','.join(dict.fromkeys(ids))} is in use by {user}" for user, ids in held)
            advice = "Choose other GPUs with --include or --exclude, or launch with --wait."
            yield failure(BUSY, message, advice)
        elif self.vendor.name and any(_may_be_busy(device.gpu) for device in self.devices):
            yield Finding(BUSY, CheckStatus.UNKNOWN, "cannot tell whether other processes use the GPUs")

    def _cell(self, slot: int, chosen: bool) -> DeviceCell:
        device = self.device(slot)
        gpu = device.gpu if device else None
        faults = (check.summary for check in self._demand.failed_checks if gpu and gpu.index in check.gpus)
        if exclusion := self._exclusion(slot):
            return DeviceCell(slot, DeviceState.EXCLUDED, chosen, gpu, exclusion.reason)
        if fault := (gpu and gpu.error) or next(faults, None) or (self._visible.devices and not device and "missing"):
            return DeviceCell(slot, DeviceState.FAILED, chosen, gpu, str(fault))
        if user := device and self._user(device):
            return DeviceCell(slot, DeviceState.BUSY, chosen, gpu, user)
        return DeviceCell(slot, DeviceState.USED if chosen else DeviceState.OFF, chosen, gpu)


def _may_be_busy(gpu: Gpu | None) -> bool:
    return gpu is None or gpu.processes is None or bool(gpu.processes) or bool(gpu.mig_enabled)
