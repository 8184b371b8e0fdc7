"""One typed method for each operation of `agent/protocol.py`. Nothing else calls an agent."""

from __future__ import annotations

import abc
import io
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

from clusterconsole.backends.agent import protocol
from clusterconsole.backends.core.codec import decode, decode_complete, encode
from clusterconsole.backends.model.facts import NodeFacts
from clusterconsole.backends.model.foreign import Activity, GroupProcess, ProcessGroups, SlurmJob
from clusterconsole.backends.model.job_status import Ending, NodeJobStatus
from clusterconsole.backends.model.named_process import NamedProcess
from clusterconsole.backends.model.recording import Row
from clusterconsole.backends.rpc.replies import (
    Excerpts,
    FilesRead,
    Hello,
    Listing,
    LogRead,
    TcpRate,
    Vote,
    decode_log_read,
    decode_recording,
    decode_status,
)
from clusterconsole.backends.transport.target import NodeError

R = TypeVar("R")
# Each event with its raw bytes. Use it under `contextlib.aclosing`: closing it cancels the operation.
EventStream = AsyncGenerator[tuple[R, bytes], None]

CALL_TIMEOUT_S = 30.0
PING_TIMEOUT_S = 20.0
# A trial logs in to every node, and each exchange of notes with a hung disk would cost the agent a thread.
CONTROLLER_TIMEOUT_S = 600.0
# A network file system may take minutes over a snapshot's many small files.
SNAPSHOT_TIMEOUT_S = 1800.0
# Before a first container, podman may copy the whole image for the user's id, and apptainer may unpack it.
CONTAINER_TIMEOUT_S = 900.0


class Refused(NodeError):
    """The agent answered with an error. Only `code` is fit for logic to read."""

    def __init__(self, node: str, reason: str, code: protocol.ErrorCode | None) -> None:
        super().__init__(node, reason)
        self.code = code


def error_code(error: Exception) -> protocol.ErrorCode | None:
    """Return the code with which an agent refused, or None for any other failure."""
    return error.code if isinstance(error, Refused) else None


class AgentClient(abc.ABC):
    """What one node's agent can be asked. `NodeSession` supplies the connection.

    A method raises `NodeDown` once the connection is lost, `Refused` if the agent refuses, `NodeError` after its
    timeout, and `MalformedRecord` for a reply of the wrong shape. Where the value of a reply belongs to a higher
    layer, the method returns the protocol's type unchecked, and the caller passes it to `decode_complete`.
    """

    name: str
    # The node's clock minus ours.
    clock_offset_s: float

    async def ping(self) -> float:
        """Prove that the agent answers, and return the node's time."""
        return await self._call(protocol.ping(), PING_TIMEOUT_S)

    async def read_facts(
        self,
        deadline_s: float,
        commands: Sequence[protocol.CheckCommand],
        paths: Sequence[str],
        log_keywords: Sequence[str] = (),
        *,
        timeout_s: float,
    ) -> NodeFacts:
        """Read all that the checks need.

        `commands` are the user's checks, `paths` the mounts that must answer, and `log_keywords` pick kernel messages.
        """
        call = protocol.read_facts(deadline_s=deadline_s, commands=commands, paths=paths, log_keywords=log_keywords)
        return decode(NodeFacts, await self._call(call, timeout_s))

    async def listen_to_samples(
        self, interval_s: float, batch: int, on_samples: Callable[[protocol.Samples, bytes], None]
    ) -> None:
        """Pass the telemetry to `on_samples`, up to `batch` at a time, until that raises or the node falls silent."""
        await self._listen(protocol.stream_samples(interval_s=interval_s, batch=batch), on_samples)

    def stream_samples(self, interval_s: float) -> EventStream[protocol.Samples]:
        """Give the telemetry samples one by one, for a reader that wants only a few."""
        return self._stream(protocol.stream_samples(interval_s=interval_s, batch=1), CALL_TIMEOUT_S)

    async def release_gpus(self, released: bool) -> None:
        """Make the agent keep the GPUs' driver closed between readings, or let it stay open again."""
        await self._call(protocol.release_gpus(released=released))

    async def describe_gpu_process(self, pid: int) -> NamedProcess:
        """Say whose and what a process is. The agent refuses one that holds no GPU, or that we may not signal."""
        return decode_complete(NamedProcess, await self._call(protocol.describe_gpu_process(pid=pid)))

    async def signal_gpu_process(self, process: NamedProcess, *, force: bool) -> bool:
        """Send SIGTERM, or SIGKILL, unless its pid now means another process. Says whether it has ended."""
        call = protocol.signal_gpu_process(
            pid=process.pid, start_ticks=process.start_ticks, boot_id=process.boot_id, force=force
        )
        return decode(bool, await self._call(call))

    async def list_process_groups(self, known: ProcessGroups | None, *, read_gpus: bool) -> ProcessGroups:
        """List the node's jobs by their processes. With `known`, an answer that costs the node little is enough."""
        reply = await self._call(
            protocol.list_process_groups(digest=known.digest if known else None, read_gpus=read_gpus)
        )
        if known and reply is None:
            return known
        found = decode_complete(ProcessGroups, reply)
        groups = (replace(group, started_at=group.started_at - self.clock_offset_s) for group in found.groups)
        return replace(found, groups=tuple(groups))

    async def read_activity(self, processes: Sequence[GroupProcess], paths: Sequence[str]) -> Activity:
        """Watch some processes for a second, and look at their output files. What is gone is left out."""
        call = protocol.read_activity(processes=encode(processes), paths=paths)
        return decode_complete(Activity, await self._call(call))

    async def dump_stacks(self, processes: Sequence[GroupProcess], *, timeout_s: float) -> list[protocol.StackDump]:
        """Read the processes' Python stacks with py-spy, without pausing them."""
        return decode(list, await self._call(protocol.dump_stacks(processes=encode(processes)), timeout_s))

    async def list_ended_slurm_jobs(self) -> list[SlurmJob]:
        """Ask Slurm for this user's jobs that have just ended. Times are by the node's clock."""
        return [
            decode_complete(SlurmJob, job) for job in decode(list, await self._call(protocol.list_ended_slurm_jobs()))
        ]

    async def inspect_node(
        self, cwd: str, venv_script: str | None, *, with_cores: bool, timeout_s: float
    ) -> protocol.Inspection:
        """Report what a rank would find on the node: its environment, CPUs, network and other jobs."""
        call = protocol.inspect_node(cwd=cwd, venv_script=venv_script, with_cores=with_cores)
        return await self._call(call, timeout_s)

    async def try_command(
        self,
        *,
        cwd: str,
        env: Mapping[str, str],
        unset: Sequence[str],
        python: str | None,
        kind: protocol.TargetKind,
        target: str,
        script: str | None,
        log_dir: str | None,
        timeout_s: float,
    ) -> protocol.CommandTrial:
        """Try the job's directory, interpreter and script in its ranks' environment, without running the script."""
        call = protocol.try_command(
            cwd=cwd, env=env, unset=unset, python=python, kind=kind, target=target, script=script, log_dir=log_dir
        )
        return await self._call(call, timeout_s)

    async def find_image(self, image: str, runtimes: Sequence[str]) -> protocol.Image:
        """Look an image up with the first of the runtimes that works. If none does, the code is NO_RUNTIME."""
        return await self._call(protocol.find_image(image=image, runtimes=runtimes), CONTAINER_TIMEOUT_S)

    def pull_image(self, image: str, runtime: str, program: str) -> EventStream[str]:
        """Pull an image. Each second, an event has the last line that the runtime printed."""
        return self._stream(protocol.pull_image(image=image, runtime=runtime, program=program), CALL_TIMEOUT_S)

    async def try_container(self, wanted: protocol.ContainerRequest) -> protocol.ContainerTrial:
        """Work out a container's flags, and prove them by starting one. For a missing mount, the code is NO_FOLDER."""
        return await self._call(protocol.try_container(wanted=wanted), CONTAINER_TIMEOUT_S)

    async def leave_process(self, nonce: str) -> None:
        """Start a detached process that another agent can look for."""
        await self._call(protocol.leave_process(nonce=nonce))

    async def find_process(self, nonce: str) -> bool:
        """Wait for the end of the agent that left a process, and say whether that process has outlived it."""
        return decode(bool, await self._call(protocol.find_process(nonce=nonce)))

    async def offer_nonce(self, nonce: str, port: int | None, *, or_another: bool) -> int | None:
        """Serve `nonce` on `port` or another one, and return the port. None if only `port` will do and it is taken."""
        offered = await self._call(protocol.offer_nonce(nonce=nonce, port=port, or_another=or_another))
        return None if offered is None else decode(int, offered)

    async def withdraw_nonce(self, nonce: str) -> None:
        """Stop serving `nonce`, which frees its port."""
        await self._call(protocol.withdraw_nonce(nonce=nonce))

    async def fetch_nonce(
        self, addresses: Sequence[str], port: int, nonce: str, *, limit_s: float, with_own_name: bool
    ) -> protocol.Fetched:
        """Find at which of the master's addresses this node gets `nonce`."""
        call = protocol.fetch_nonce(
            addresses=addresses, port=port, nonce=nonce, limit_s=limit_s, with_own_name=with_own_name
        )
        return await self._call(call)

    async def mark_folder(self, folder: str | None, nonce: str) -> str | None:
        """Name the first node that marked this folder with `nonce`. A `folder` of None is the store of snapshots."""
        first = await self._call(protocol.mark_folder(folder=folder, nonce=nonce))
        return None if first is None else decode(str, first)

    async def unmark_folder(self, nonce: str) -> None:
        """Remove this node's mark."""
        await self._call(protocol.unmark_folder(nonce=nonce))

    async def find_lacking(self, job: str, snapshot: str) -> tuple[str, ...]:
        """Keep a snapshot for a job, and name objects of it that the node lacks. None are left when this is empty."""
        call = protocol.find_lacking(job=job, snapshot=snapshot)
        return decode(tuple[str, ...], await self._call(call, SNAPSHOT_TIMEOUT_S))

    async def store_objects(self, packed: Mapping[str, bytes]) -> None:
        """Add objects, by name, to the node's store of snapshots."""
        call = protocol.store_objects(names=list(packed), sizes=list(map(len, packed.values())))
        await self._call(call, SNAPSHOT_TIMEOUT_S, b"".join(packed.values()))

    async def read_objects(self, names: Sequence[str]) -> dict[str, bytes]:
        """Fetch the first few of these objects, unchecked."""
        sizes, data = await self._call_for_bytes(protocol.read_objects(names=names))
        stream = io.BytesIO(data)
        return dict(zip(names, map(stream.read, decode(tuple[int, ...], sizes)), strict=False))

    async def check_out(self, job: str, snapshot: str, directory: str) -> protocol.CheckedOut:
        """Bring a working directory to a snapshot in the node's store, but for the files that were changed there."""
        return await self._call(protocol.check_out(job=job, snapshot=snapshot, directory=directory), SNAPSHOT_TIMEOUT_S)

    async def discard_workspace(self, job: str, directory: str) -> None:
        """Delete the working directory of a job that never started."""
        await self._call(protocol.discard_workspace(job=job, directory=directory), SNAPSHOT_TIMEOUT_S)

    async def remove_snapshots(self, job: str, directory: str) -> int:
        """Delete the objects that only this job needs, and return the bytes freed. Its `directory` stays."""
        call = protocol.remove_snapshots(job=job, directory=directory)
        return decode(int, await self._call(call, SNAPSHOT_TIMEOUT_S))

    async def find_paths(self, paths: Sequence[str]) -> tuple[str, ...]:
        """Give those of the paths that exist on the node."""
        return decode(tuple[str, ...], await self._call(protocol.find_paths(paths=paths)))

    async def digest_files(self, cwd: str, paths: Sequence[str]) -> dict[str, str]:
        """Give a digest of each of these files that the node can read."""
        return decode(dict[str, str], await self._call(protocol.digest_files(cwd=cwd, paths=paths)))

    def run_setup(
        self,
        *,
        job: str,
        argv: Sequence[str],
        cwd: str,
        env: Mapping[str, str],
        unset: Sequence[str],
        key: str,
        again: bool,
        container: protocol.Container | None = None,
    ) -> EventStream[protocol.SetupEvent]:
        """Run a setup command while the stream is open. There is no event if the node has had the one of this `key`."""
        call = protocol.run_setup(
            job=job, argv=argv, cwd=cwd, env=env, unset=unset, key=key, again=again, container=container
        )
        return self._stream(call, CONTAINER_TIMEOUT_S if container else CALL_TIMEOUT_S)

    async def prepare_job(
        self, job: str, attempt: int, plan: protocol.Plan, record: bytes, *, stay: bool, timeout_s: float
    ) -> int | None:
        """Start a supervisor that waits for the commit. The first node of several returns the port of its link.

        With `stay`, the agent lasts as long as the supervisor.
        """
        call = protocol.prepare_job(job=job, attempt=attempt, plan=plan, stay=stay)
        link_port = await self._call(call, timeout_s, record)
        return None if link_port is None else decode(int, link_port)

    async def join_link(self, job: str, attempt: int, link_port: int) -> None:
        """Connect a prepared supervisor to the others."""
        await self._call(protocol.join_link(job=job, attempt=attempt, link_port=link_port))

    async def commit_job(self, job: str, attempt: int) -> None:
        """Start the ranks of a prepared node job."""
        await self._call(protocol.commit_job(job=job, attempt=attempt))

    async def roll_back_job(self, job: str, attempt: int) -> None:
        """Remove a node job that this agent prepared and did not commit."""
        await self._call(protocol.roll_back_job(job=job, attempt=attempt))

    async def cast_vote(
        self, job: str, attempt: int, ballot: Sequence[int], value: str | None, *, timeout_s: float
    ) -> Vote:
        """Ask a voter to promise `ballot`, and to accept `value` if there is one. Gives its vote as it then stands."""
        call = protocol.cast_vote(job=job, attempt=attempt, ballot=ballot, value=value)
        return decode_complete(Vote, await self._call(call, timeout_s))

    async def keep_successor(self, job: str, attempt: int, record: bytes) -> None:
        """Leave the packed record of a chosen attempt on the node, which then lists it."""
        await self._call(protocol.keep_successor(job=job, attempt=attempt), blob=record)

    async def list_jobs(self, known: Listing | None, *, timeout_s: float) -> Listing:
        """List the node's jobs. If nothing has changed since `known`, that is returned, and none of it is sent."""
        listing = await self._call(protocol.list_jobs(digest=known.digest if known else None), timeout_s)
        return known if known and listing is None else decode_complete(Listing, listing)

    async def read_record(self, job: str, attempt: int) -> bytes:
        """Fetch the node's copy of the packed `JobRecord`."""
        _, record = await self._call_for_bytes(protocol.read_record(job=job, attempt=attempt))
        return record

    async def read_spec(self, job: str, attempt: int) -> protocol.Spec:
        """Fetch what was launched, with the secrets that rest nowhere else."""
        return await self._call(protocol.read_spec(job=job, attempt=attempt))

    async def read_status(self, job: str, attempt: int, *, timeout_s: float) -> NodeJobStatus:
        """Ask how a node job is. It has no ranks until its supervisor has reported."""
        status = await self._call(protocol.read_status(job=job, attempt=attempt), timeout_s)
        return decode_status(status, self.name, self.clock_offset_s)

    async def read_log(
        self,
        job: str,
        attempt: int,
        *,
        position: tuple[int, int] | None,
        size: int,
        revision: int | None,
        wait_s: float,
        timeout_s: float,
    ) -> LogRead:
        """Wait up to `wait_s` for a status other than `revision`, or for up to `size` bytes of log past `position`.

        `position` is a segment and an offset, or None for a place near the end.
        """
        call = protocol.read_log(
            job=job, attempt=attempt, position=position, size=size, revision=revision, wait_s=wait_s
        )
        reply, data = await self._call_for_bytes(call, timeout_s)
        return decode_log_read(reply, data, self.name, self.clock_offset_s)

    async def read_stacks(self, job: str, attempt: int, *, timeout_s: float) -> dict[str, protocol.RankReport]:
        """Fetch each rank's report with its stacks, by rank: live, or as kept when the job was ended for hanging."""
        return decode(dict, await self._call(protocol.read_stacks(job=job, attempt=attempt), timeout_s))

    async def read_tails(self, job: str, attempt: int, size_bytes: int, *, timeout_s: float) -> protocol.Tails:
        """Fetch the last `size_bytes` of each rank's output."""
        return await self._call(protocol.read_tails(job=job, attempt=attempt, size_bytes=size_bytes), timeout_s)

    async def read_recording(
        self,
        job: str,
        attempt: int,
        most_rows: int,
        *,
        since: float | None = None,
        with_devices: bool = True,
        wait_s: float = 0,
    ) -> tuple[Row, ...] | None:
        """Fetch what a node job recorded from `since` on, in at most that many rows. None if it recorded nothing."""
        since = None if since is None else since + self.clock_offset_s
        recording = await self._call(
            protocol.read_recording(
                job=job, attempt=attempt, most_rows=most_rows, since=since, with_devices=with_devices, wait_s=wait_s
            )
        )
        return recording and decode_recording(recording, self.clock_offset_s)

    async def end_job(
        self, job: str, attempt: int, ending: Ending, detail: str | None, *, force: bool, timeout_s: float
    ) -> None:
        """Begin to end a node job. `force` skips the grace period."""
        call = protocol.end_job(job=job, attempt=attempt, ending=ending.value, detail=detail, force=force)
        await self._call(call, timeout_s)

    async def dismiss_job(self, job: str, attempt: int) -> None:
        """Let a supervisor go that stays only to tell the others how the job ended."""
        await self._call(protocol.dismiss_job(job=job, attempt=attempt))

    async def remove_job(self, job: str) -> int:
        """Delete every attempt of an ended job, and return the bytes freed."""
        return decode(int, await self._call(protocol.remove_job(job=job)))

    async def read_files(
        self, pattern: str, offsets: dict[str, int], *, size: int, recent_bytes: int | None, wait_s: float
    ) -> tuple[FilesRead, bytes]:
        """Read what the files that match have gained past `offsets`. The bytes are the pieces, one after another."""
        call = protocol.read_files(
            pattern=pattern, offsets=offsets, size=size, recent_bytes=recent_bytes, wait_s=wait_s
        )
        reply, data = await self._call_for_bytes(call)
        return decode_complete(FilesRead, reply), data

    async def read_excerpts(self, patterns: list[str], size_bytes: int, *, timeout_s: float) -> tuple[Excerpts, bytes]:
        """Read the parts of some logs that can explain a failure. The bytes are the excerpts, one after another."""
        call = protocol.read_excerpts(patterns=patterns, size_bytes=size_bytes)
        reply, data = await self._call_for_bytes(call, timeout_s)
        return decode_complete(Excerpts, reply), data

    async def try_controller(
        self, bundle: bytes, pythons: Sequence[str], trial: dict[str, Any]
    ) -> protocol.ControllerTrial:
        """Run a controller's code once, under the node's own Python or one of `pythons`, to see whom it reaches."""
        return await self._call(protocol.try_controller(pythons=pythons, trial=trial), CONTROLLER_TIMEOUT_S, bundle)

    async def start_controller(self, job: str, name: str, bundle: bytes, python: str, order: dict[str, Any]) -> str:
        """Start a controller that outlives the agent, unless it runs already, and return the path of its log."""
        call = protocol.start_controller(job=job, name=name, python=python, order=order)
        return decode(str, await self._call(call, CONTROLLER_TIMEOUT_S, bundle))

    async def exchange_notes(self, job: str, notes: protocol.NotesByName) -> protocol.ControllerNotes:
        """Fetch the notes of a job's controllers, and store these."""
        return await self._call(protocol.exchange_notes(job=job, notes=notes), CONTROLLER_TIMEOUT_S)

    async def remove_controllers(self, job: str) -> None:
        """Delete what a job's controllers have left on the node."""
        await self._call(protocol.remove_controllers(job=job))

    def lease_node(self, programs: Sequence[str]) -> EventStream[protocol.NodeTools]:
        """Keep other deep checks off the node while the stream is open. Each second it reports the node's jobs."""
        return self._stream(protocol.lease_node(programs=programs), CALL_TIMEOUT_S)

    def run_benchmarks(
        self, commands: Sequence[protocol.BenchmarkCommand], deadline_s: float, *, timeout_s: float
    ) -> EventStream[protocol.BenchmarkEvent]:
        """Run the commands at once. One event gives the ports when the servers listen, and the next the outcomes."""
        return self._stream(protocol.run_benchmarks(commands=commands, deadline_s=deadline_s), timeout_s)

    def run_memory_benchmark(
        self, compiler: str, deadline_s: float, *, timeout_s: float
    ) -> EventStream[protocol.BenchmarkEvent]:
        """Build and run our memory benchmark. The one event gives its outcome."""
        return self._stream(protocol.run_memory_benchmark(compiler=compiler, deadline_s=deadline_s), timeout_s)

    def serve_tcp(self, token: str, deadline_s: float) -> EventStream[protocol.TcpServer]:
        """Serve the TCP test while the stream is open. The one event says where."""
        return self._stream(protocol.serve_tcp(token=token, deadline_s=deadline_s), CALL_TIMEOUT_S)

    async def receive_tcp(
        self, addresses: Sequence[str], port: int, token: str, seconds: float, *, timeout_s: float
    ) -> TcpRate:
        """Measure a TCP test server at the first address that answers. If none does, the code is NO_CONNECTION."""
        call = protocol.receive_tcp(addresses=addresses, port=port, token=token, seconds=seconds)
        return decode_complete(TcpRate, await self._call(call, timeout_s))

    async def _say_hello(self) -> Hello:
        return decode_complete(Hello, await self._call(protocol.hello(node=self.name)))

    async def _call(self, call: protocol.Call[R], timeout_s: float = CALL_TIMEOUT_S, blob: bytes = b"") -> R:
        result, _ = await self._exchange(call, timeout_s, blob)
        return cast("R", result)

    async def _call_for_bytes(
        self, call: protocol.Call[protocol.Reply[R]], timeout_s: float = CALL_TIMEOUT_S
    ) -> tuple[R, bytes]:
        return await self._exchange(call, timeout_s, b"")

    @abc.abstractmethod
    async def _exchange(self, call: protocol.Call[Any], timeout_s: float, blob: bytes) -> tuple[Any, bytes]:
        """Send a request, and return its result and raw bytes."""

    @abc.abstractmethod
    def _stream(self, call: protocol.Call[protocol.Events[R]], timeout_s: float) -> EventStream[R]:
        """Yield the events, each within `timeout_s`. A reader that falls far behind loses the oldest."""

    @abc.abstractmethod
    async def _listen(self, call: protocol.Call[protocol.Events[R]], on_event: Callable[[R, bytes], None]) -> None:
        """Pass the events to `on_event`. What that raises ends the listening, and is raised here."""
