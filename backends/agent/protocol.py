"""All that the console, the agents and the supervisors say to each other, and store for each other.

To add an operation: declare it in the table below, mark its function with `implements`, and give it a method in
`rpc/client.py`. mypy then holds both ends to the declaration. The types exist only for mypy: Python 3.6 lacks them.

An agent is always of the console's own version, so operations may change freely. A supervisor may be older: the keys
of its plan, status, commands and link are formats. Add to those as optional keys, and never rename or drop one.
"""

# mypy: disable-error-code="empty-body"

from typing import TYPE_CHECKING, Any, Callable, Generic, TypeVar

R = TypeVar("R")

if TYPE_CHECKING:
    from typing import Concatenate, Final, Literal, Mapping, ParamSpec, Sequence, TypedDict

    P = ParamSpec("P")
    Context = TypeVar("Context")
else:
    P = TypeVar("P")

# The states of a node job.
STARTING: "Final" = "starting"
RUNNING: "Final" = "running"
SUCCEEDED: "Final" = "succeeded"
FAILED: "Final" = "failed"
STOPPED: "Final" = "stopped"
UNKNOWN: "Final" = "unknown"
ENDED: "Final" = (SUCCEEDED, FAILED, STOPPED)

# Why a node job ends other than in success. STOPPED is one of these too.
RANK_FAILED: "Final" = "rank-failed"
PEER_FAILED: "Final" = "peer-failed"
SIGNALLED: "Final" = "signalled"
HUNG: "Final" = "hung"
DIVERGED: "Final" = "diverged"
NEVER_STARTED: "Final" = "never-started"
LAUNCHER_FAILED: "Final" = "launcher-failed"
SUPERVISOR_LOST: "Final" = "supervisor-lost"
REBOOTED: "Final" = "rebooted"
# Why a node job is told to end, and succeeds all the same: the deciding role has succeeded.
DECIDED: "Final" = "decided"

# The detail of PEER_FAILED is this and a node's name. It is a format, like a key: older supervisors store it, and
# their `end` command takes no further argument that could carry the name.
PEER_FAILED_DETAIL: "Final" = "a failure on "

# The codes of the refusals that the console acts on.
NO_FOLDER: "Final" = "no-folder"
NO_CONNECTION: "Final" = "no-connection"
NO_RUNTIME: "Final" = "no-runtime"


class Call(Generic[R]):
    """An operation's name with its arguments, ready to send. `R` is what comes back."""

    def __init__(self, name: str, arguments: "dict[str, Any]") -> None:
        self.name = name
        self.arguments = arguments


class Operation(Generic[P, R]):
    """Something that an agent or a supervisor can be asked. Calling it makes the request, and sends nothing."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *_: "P.args", **arguments: "P.kwargs") -> "Call[R]":
        return Call(self.name, arguments)

    def answered_by(self, function: "Callable[Concatenate[Context, P], R]") -> "tuple[str, Callable[..., Any]]":
        """Pair the name with the function that answers it, whose signature mypy then checks."""
        return self.name, function


class Reply(Generic[R]):
    """A result with raw bytes beside it."""

    def __init__(self, result: R, blob: bytes) -> None:
        self.result = result
        self.blob = blob


# The module that implements each operation. An agent imports it when the operation is first called.
MODULES: "dict[str, str]" = {}


def _operation(module: str) -> "Callable[[Callable[P, R]], Operation[P, R]]":
    def declare(signature: "Callable[P, R]") -> "Operation[P, R]":
        MODULES[signature.__name__] = module
        return Operation(signature.__name__)

    return declare


def _command(name: str) -> "Callable[[Callable[P, R]], Operation[P, R]]":
    return lambda _: Operation(name)


if TYPE_CHECKING:
    State = Literal["starting", "running", "succeeded", "failed", "stopped"]
    Ending = Literal[
        "rank-failed",
        "peer-failed",
        "stopped",
        "signalled",
        "hung",
        "diverged",
        "never-started",
        "launcher-failed",
        "supervisor-lost",
        "rebooted",
        "decided",
    ]
    ErrorCode = Literal["no-folder", "no-connection", "no-runtime"]
    OutcomeKind = Literal["failed", "stopped", "hung", "decided"]

    # These are open sets of readings, in which a missing key means "not known".
    # The fields of `model.facts.NodeFacts`.
    Facts = dict[str, Any]
    # What `ProgressMonitor` reports of a whole node, and of one rank.
    Heartbeat = dict[str, Any]
    RankReport = dict[str, Any]

    # An encoded `LaunchSpec`, which nodes keep and never look into.
    Spec = dict[str, Any]

    class Events(Generic[R]):
        """The result of an operation that emits events of type `R` until it ends or is cancelled."""

    # Containers.

    class Image(TypedDict):
        runtime: str
        program: str
        # What the runtime is to run: an id or a path. None until the image is pulled.
        local: str | None
        ids: list[str]

    class Mount(TypedDict):
        source: str
        target: str
        read_only: bool

    class ContainerRequest(TypedDict):
        runtime: str
        program: str
        image: str
        cwd: str
        mounts: Sequence[Mount]
        arguments: Sequence[str]
        env: Mapping[str, str]
        vendor: str | None
        gpus: Sequence[str]

    class Container(TypedDict):
        runtime: str
        program: str
        image: str
        options: Sequence[str]
        # The command that runs our own code inside.
        python: Sequence[str]
        # On top of the image's variables. They travel on stdin.
        env: dict[str, str]

    class ContainerView(TypedDict):
        environ: dict[str, str]
        pid: int
        nvidia_gpu_count: int
        has_apptainer_cuda: bool

    class ContainerTrial(TypedDict):
        container: Container
        view: ContainerView

    class StarterOrder(TypedDict):
        socket_name: str
        cwd: str
        env: dict[str, str]
        stop_grace_s: float
        is_slurm_step: bool

    class ProcessOrder(TypedDict):
        rank: int
        argv: Sequence[str]
        env: dict[str, str]
        cores: Sequence[int] | None

    # A node job's plan.json.

    class RankPlan(TypedDict):
        rank: int
        local_rank: int
        argv: Sequence[str]
        env: dict[str, str]
        cores: Sequence[int] | None
        gpu_index: int | None
        gpu_pci_address: str | None

    class _OptionalPlanKeys(TypedDict, total=False):
        container: Container
        # The agent adds these two.
        container_name: str
        container_command: list[str]

    class Plan(_OptionalPlanKeys):
        node: str
        node_rank: int
        cwd: str
        env: dict[str, str]
        unset: Sequence[str]
        ranks: Sequence[RankPlan]
        launcher: Sequence[str] | None
        holds: Sequence[str]
        # Missing in older plans.
        gpu_indexes: Sequence[int]
        rank_log: str | None
        # Whether it is of the role that decides the result.
        decides: bool
        # The rest is the same on every node.
        name: str
        spec: Spec
        secret: str
        leader: str
        node_count: int
        decider_count: int
        master_addr: str
        master_port: int
        hook: bool
        stop_grace_s: float
        hang_timeout_s: float | None
        fails_on_nan: bool
        log_limit_bytes: int
        # Of the claim under which it is prepared. Empty for a first attempt, and missing in older plans.
        ballot: Sequence[int]

    class _LaterStoredKeys(TypedDict, total=False):
        # What a venv script left running carries this, and ends with the job.
        activation_mark: str | None

    class StoredPlan(Plan, _LaterStoredKeys):
        # The value of `ranks.MARK_VARIABLE`.
        mark: str

    # A node job's status. Times are by the node's clock.

    class RankStatus(TypedDict):
        rank: int
        local_rank: int
        gpu_index: int | None
        gpu_pci_address: str | None
        pid: int | None
        start_ticks: int | None
        started_at: float | None
        ended_at: float | None
        exit_code: int | None
        signalled_at: float | None
        progress: RankReport

    class Summary(TypedDict):
        state: State
        ending: Ending | None
        detail: str | None
        ended_at: float | None
        ranks: list[RankStatus]
        survivors: list[int]
        warnings: list[str]
        is_stalled: bool
        lost_links: list[str]

    class _LaterTrainingKeys(TypedDict, total=False):
        # The step at which the output says that the training will end.
        total_steps: int | None
        # The last step that each rank's own output reported, by rank.
        rank_steps: dict[str, int]

    class Training(_LaterTrainingKeys):
        step: int | None
        furthest_step: int | None
        # As text, since JSON has no NaN.
        loss: str | None
        diverged: bool
        nan_since_step: int | None

    class NamedProcess(TypedDict):
        pid: int
        start_ticks: int
        boot_id: "str | None"
        user: str
        command: str
        age_s: float
        job: "str | None"

    class GroupProcess(TypedDict):
        pid: int
        start_ticks: int
        rank: int | None

    class ProcessGroup(TypedDict):
        """The fields of `model.foreign.ProcessGroup`."""

        launcher: str
        key: str
        master: str
        lacks_master: bool
        owner: str
        is_own: bool
        name: str
        argv: list[str]
        started_at: float
        launchers: list[GroupProcess]
        ranks: list[GroupProcess]
        gpus: list[int]
        outputs: list[str]

    class ProcessGroups(TypedDict):
        digest: int
        groups: list[ProcessGroup]
        has_slurm: bool
        utilization_pct: dict[str, float | None]

    class ProcessActivity(TypedDict):
        pid: int
        states: str
        cpu_share: float
        moved_bytes: int | None

    class OutputFile(TypedDict):
        path: str
        identity: str
        quiet_s: float

    class Activity(TypedDict):
        processes: list[ProcessActivity]
        files: list[OutputFile]

    class DumpedFrame(TypedDict):
        file: str
        line: int
        function: str

    class DumpedThread(TypedDict):
        name: str
        frames: list[DumpedFrame]

    class StackDump(TypedDict):
        pid: int
        threads: list[DumpedThread]
        error: str | None

    class SlurmJob(TypedDict):
        number: str
        name: str
        owner: str
        command: str
        state: str
        exit_code: int
        nodes: str
        started_at: float
        ended_at: float
        outputs: list[str]

    class Machine(TypedDict):
        hostname: str
        boot_id: str | None
        pid_namespace: str | None

    class _LaterStatusKeys(TypedDict, total=False):
        supervisor_start_ticks: int
        training: Training
        stop_requested: bool
        # How much was written to each segment of the log that is kept, by its number.
        segment_sizes: dict[str, int]

    class SupervisorStatus(Summary, _LaterStatusKeys):
        """What a supervisor answers, and keeps in status.json."""

        revision: int
        # The heartbeat, under its stored name.
        pulse: Heartbeat | None
        machine: Machine
        supervisor: int

    class Status(Summary):
        """What an agent tells the console."""

        # None before a supervisor has reported.
        revision: int | None
        heartbeat: Heartbeat | None
        training: Training | None
        stop_requested: bool

    # Between an agent and the supervisor that it starts.

    class SupervisorOrder(TypedDict):
        folder: tuple[str, str, int]
        environ: dict[str, str]
        detach: bool
        # The descriptor of the pipe to the recorder.
        feed: int

    class RecorderOrder(TypedDict):
        folder: tuple[str, str, int]
        feed: int
        gpus: Sequence[int]
        # Its source, where the node has NVML.
        pynvml: str
        detach: bool

    class SupervisorStart(TypedDict):
        error: str | None
        link_port: int | None

    # For torchrun's shim.

    class RankCommand(TypedDict):
        argv: Sequence[str]
        env: dict[str, str]
        cores: Sequence[int] | None

    # The link between supervisors. "news" is the job's outcome, with its node of origin, and "pulse" the heartbeat.

    class FollowerMessage(TypedDict):
        node: str
        news: tuple[OutcomeKind, str] | None
        done: bool
        decided: bool
        pulse: Heartbeat | None

    class LeaderMessage(TypedDict):
        news: tuple[OutcomeKind, str] | None
        saw_done: bool

    # The operations' arguments and replies.

    class Hello(TypedDict):
        hostname: str
        python: str
        python_version: str
        pid: int
        ssh_address: str | None
        user: str | None
        time: float

    class CheckCommand(TypedDict):
        id: str
        command: str
        timeout_s: float
        expect: str | None

    class ListingEntry(TypedDict):
        job: str
        attempt: int
        state: State | Literal["unknown"]
        has_survivors: bool
        is_diverged: bool
        # False where it was only prepared.
        is_committed: bool
        is_stalled: bool

    class Successor(TypedDict):
        job: str
        attempt: int

    class Vote(TypedDict):
        """A voter's state, which it also stores. A ballot is empty until there is one."""

        promised: list[int]
        accepted: list[int]
        value: str | None

    class Listing(TypedDict):
        digest: int
        successors: list[Successor]
        node_jobs: list[ListingEntry]
        # Why it has only those whose supervisors answer.
        error: str | None

    class LogRead(TypedDict):
        status: Status | None
        segment: int
        offset: int
        more: bool
        skipped: bool
        is_cut_before: bool
        is_cut_after: bool
        error: str | None

    class LogPiece(TypedDict):
        at: float
        text: str

    class Tails(TypedDict):
        ranks: dict[str, list[LogPiece]]

    class Recording(TypedDict):
        # `recording/rows.py` describes them.
        rows: list[dict[str, Any]]

    class FilePiece(TypedDict):
        id: str
        path: str
        offset: int
        size: int
        more: bool

    class FilesRead(TypedDict):
        files: list[FilePiece]
        errors: list[str]

    class Excerpt(TypedDict):
        path: str
        size: int
        modified_at: float
        is_cut: bool

    class Excerpts(TypedDict):
        files: list[Excerpt]
        errors: list[str]

    class Activation(TypedDict):
        error: str | None
        changed: dict[str, str]
        removed: list[str]
        python: str | None

    class ActiveJob(TypedDict):
        job: str
        name: str
        holds: Sequence[str]

    class Interface(TypedDict):
        name: str
        up: bool
        addresses: list[str]

    class Logind(TypedDict):
        settings: dict[str, str]
        user: str
        uid: int
        lingers: bool

    class Inspection(TypedDict):
        environ: dict[str, str]
        activation: Activation | None
        jobs: list[ActiveJob]
        interfaces: list[Interface] | None
        cpus: list[int]
        cores: list[int]
        amd_order: list[str]
        logind: Logind | None

    TargetKind = Literal["script", "module", "program", "nothing"]

    class Interpreter(TypedDict):
        version: str
        has_module: bool | None
        has_torch: bool
        torch_version: str | None
        has_deepspeed: bool

    class CommandTrial(TypedDict):
        cwd_error: str | None
        python: Interpreter | None
        python_error: str | None
        target_error: str | None
        target_is_missing: bool
        script_error: str | None
        only_in_cwd: bool
        has_ninja: bool
        log_dir_error: str | None

    class MasterProbe(TypedDict):
        error: str | None
        source: str | None

    class Fetched(TypedDict):
        attempts: dict[str, MasterProbe]
        own_name_addresses: list[str] | None

    class CheckedOut(TypedDict):
        is_new: bool
        written: int
        removed: int
        kept: list[str]
        lacks: list[str]

    class SetupEvent(TypedDict):
        exit_code: int | None
        output: str

    class NodeTools(TypedDict):
        programs: dict[str, str]
        jobs: list[str]
        mask: str | None
        busy_cpus: float | None
        amd_order: list[str]

    class BenchmarkCommand(TypedDict):
        argv: Sequence[str]
        env: dict[str, str]
        numa_node: int | None
        port: str | None
        listens: bool
        vital: bool
        gpus: Sequence[int]
        until_hot: bool

    class GpuLoad(TypedDict):
        temperature_c: float | None
        clock_mhz: float | None
        clock_reasons: list[str]

    class BenchmarkOutcome(TypedDict):
        exit_code: int | None
        output: str
        pid: int | None
        load: GpuLoad | None

    class BenchmarkEvent(TypedDict):
        ports: dict[str, int] | None
        outcomes: list[BenchmarkOutcome] | None

    class ControllerTrial(TypedDict):
        python: str
        result: dict[str, Any]

    # Encoded `ControllerNote`s, which nodes keep and never look into.
    NotesByName = dict[str, dict[str, Any]]

    class StoredNote(TypedDict):
        age_s: float
        note: dict[str, Any]

    class ControllerNotes(TypedDict):
        notes: dict[str, StoredNote]
        # For the controllers that were started on this node.
        has_ended: dict[str, bool]

    class Samples(TypedDict):
        """The blob holds `count` samples of these ports' adapters, oldest first."""

        devices: list[str]
        count: int

    class TcpServer(TypedDict):
        port: int
        addresses: list[str]

    class TcpRate(TypedDict):
        address: str
        bytes_per_s: float


# The table of operations. `rpc/client.py` says what each is for.
# fmt: off
@_operation("serve")
def hello(*, node: str) -> "Hello": ...
@_operation("serve")
def ping() -> float: ...

@_operation("probes.collect")
def read_facts(
    *, deadline_s: float, commands: "Sequence[CheckCommand]", paths: "Sequence[str]", log_keywords: "Sequence[str]"
) -> "Facts": ...
@_operation("probes.telemetry")
def stream_samples(*, interval_s: float, batch: int) -> "Events[Samples]": ...
@_operation("probes.telemetry")
def release_gpus(*, released: bool) -> None: ...

@_operation("preflight.node")
def inspect_node(*, cwd: str, venv_script: "str | None", with_cores: bool) -> "Inspection": ...
@_operation("preflight.trial")
def try_command(
    *, cwd: str, env: "Mapping[str, str]", unset: "Sequence[str]", python: "str | None", kind: "TargetKind",
    target: str, script: "str | None", log_dir: "str | None",
) -> "CommandTrial": ...
@_operation("preflight.lasting")
def leave_process(*, nonce: str) -> None: ...
@_operation("preflight.lasting")
def find_process(*, nonce: str) -> bool: ...
@_operation("preflight.master")
def offer_nonce(*, nonce: str, port: "int | None", or_another: bool) -> "int | None": ...
@_operation("preflight.master")
def withdraw_nonce(*, nonce: str) -> None: ...
@_operation("preflight.master")
def fetch_nonce(
    *, addresses: "Sequence[str]", port: int, nonce: str, limit_s: float, with_own_name: bool
) -> "Fetched": ...

@_operation("workspace.sharing")
def mark_folder(*, folder: "str | None", nonce: str) -> "str | None": ...
@_operation("workspace.sharing")
def unmark_folder(*, nonce: str) -> None: ...
@_operation("workspace.operations")
def find_lacking(*, job: str, snapshot: str) -> "list[str]": ...
@_operation("workspace.operations")
def store_objects(*, names: "Sequence[str]", sizes: "Sequence[int]") -> None: ...
@_operation("workspace.operations")
def read_objects(*, names: "Sequence[str]") -> "Reply[list[int]]": ...
@_operation("workspace.operations")
def check_out(*, job: str, snapshot: str, directory: str) -> "CheckedOut": ...
@_operation("workspace.operations")
def discard_workspace(*, job: str, directory: str) -> None: ...
@_operation("workspace.operations")
def remove_snapshots(*, job: str, directory: str) -> int: ...
@_operation("workspace.operations")
def find_paths(*, paths: "Sequence[str]") -> "list[str]": ...
@_operation("workspace.operations")
def digest_files(*, cwd: str, paths: "Sequence[str]") -> "dict[str, str]": ...
@_operation("workspace.setup")
def run_setup(
    *, job: str, argv: "Sequence[str]", cwd: str, env: "Mapping[str, str]", unset: "Sequence[str]", key: str,
    again: bool, container: "Container | None",
) -> "Events[SetupEvent]": ...
@_operation("workspace.setup")
def run_setup_command(
    *, argv: "Sequence[str]", cwd: str, env: "Mapping[str, str]", unset: "Sequence[str]"
) -> "int | None": ...

@_operation("containers.images")
def find_image(*, image: str, runtimes: "Sequence[str]") -> "Image": ...
@_operation("containers.images")
def pull_image(*, image: str, runtime: str, program: str) -> "Events[str]": ...
@_operation("containers.trial")
def try_container(*, wanted: "ContainerRequest") -> "ContainerTrial": ...
@_operation("containers.relay")
def call_in_container(*, container: "Container", op: str, arguments: "dict[str, Any]") -> Any: ...
@_operation("containers.inside")
def describe_container(*, socket_name: str) -> "ContainerView": ...

@_operation("jobs.starting")
def prepare_job(*, job: str, attempt: int, plan: "Plan", stay: bool) -> "int | None": ...
@_operation("jobs.starting")
def join_link(*, job: str, attempt: int, link_port: int) -> None: ...
@_operation("jobs.starting")
def commit_job(*, job: str, attempt: int) -> None: ...
@_operation("jobs.starting")
def roll_back_job(*, job: str, attempt: int) -> None: ...

@_operation("jobs.voter")
def cast_vote(*, job: str, attempt: int, ballot: "Sequence[int]", value: "str | None") -> "Vote": ...
@_operation("jobs.voter")
def keep_successor(*, job: str, attempt: int) -> None: ...

@_operation("jobs.operations")
def list_jobs(*, digest: "int | None") -> "Listing | None": ...
@_operation("jobs.operations")
def read_record(*, job: str, attempt: int) -> "Reply[None]": ...
@_operation("jobs.operations")
def read_spec(*, job: str, attempt: int) -> "Spec": ...
@_operation("jobs.operations")
def read_status(*, job: str, attempt: int) -> "Status": ...
@_operation("jobs.operations")
def read_log(
    *, job: str, attempt: int, position: "Sequence[int] | None", size: int, revision: "int | None", wait_s: float
) -> "Reply[LogRead]": ...
@_operation("jobs.operations")
def read_stacks(*, job: str, attempt: int) -> "dict[str, RankReport]": ...
@_operation("jobs.operations")
def end_job(*, job: str, attempt: int, ending: "Ending", detail: "str | None", force: bool) -> None: ...
@_operation("jobs.operations")
def dismiss_job(*, job: str, attempt: int) -> None: ...
@_operation("jobs.operations")
def remove_job(*, job: str) -> int: ...
@_operation("jobs.tails")
def read_tails(*, job: str, attempt: int, size_bytes: int) -> "Tails": ...
@_operation("recording.operations")
def read_recording(
    *, job: str, attempt: int, most_rows: int, since: "float | None", with_devices: bool, wait_s: float
) -> "Recording | None": ...
@_operation("jobs.files")
def read_files(
    *, pattern: str, offsets: "dict[str, int]", size: int, recent_bytes: "int | None", wait_s: float
) -> "Reply[FilesRead]": ...
@_operation("jobs.excerpts")
def read_excerpts(*, patterns: "list[str]", size_bytes: int) -> "Reply[Excerpts]": ...

@_operation("controllers")
def try_controller(*, pythons: "Sequence[str]", trial: "dict[str, Any]") -> "ControllerTrial": ...
@_operation("controllers")
def start_controller(*, job: str, name: str, python: str, order: "dict[str, Any]") -> str: ...
@_operation("controllers")
def exchange_notes(*, job: str, notes: "NotesByName") -> "ControllerNotes": ...
@_operation("controllers")
def remove_controllers(*, job: str) -> None: ...
@_operation("gpu_processes")
def describe_gpu_process(*, pid: int) -> "NamedProcess": ...
@_operation("gpu_processes")
def signal_gpu_process(*, pid: int, start_ticks: int, boot_id: "str | None", force: bool) -> bool: ...

@_operation("foreign.operations")
def list_process_groups(*, digest: "int | None", read_gpus: bool) -> "ProcessGroups | None": ...
@_operation("foreign.operations")
def read_activity(*, processes: "Sequence[GroupProcess]", paths: "Sequence[str]") -> "Activity": ...
@_operation("foreign.stacks")
def dump_stacks(*, processes: "Sequence[GroupProcess]") -> "list[StackDump]": ...
@_operation("foreign.slurm")
def list_ended_slurm_jobs() -> "list[SlurmJob]": ...

@_operation("deep.operations")
def lease_node(*, programs: "Sequence[str]") -> "Events[NodeTools]": ...
@_operation("deep.operations")
def run_benchmarks(*, commands: "Sequence[BenchmarkCommand]", deadline_s: float) -> "Events[BenchmarkEvent]": ...
@_operation("deep.operations")
def run_memory_benchmark(*, compiler: str, deadline_s: float) -> "Events[BenchmarkEvent]": ...
@_operation("deep.tcp")
def serve_tcp(*, token: str, deadline_s: float) -> "Events[TcpServer]": ...
@_operation("deep.tcp")
def receive_tcp(*, addresses: "Sequence[str]", port: int, token: str, seconds: float) -> "TcpRate": ...

# The commands of a supervisor's control socket, from agents.
@_command("status")
def status_command(*, revision: "int | None") -> "SupervisorStatus | None": ...
@_command("join")
def join_command(*, link_port: int) -> None: ...
@_command("commit")
def commit_command() -> None: ...
@_command("end")
def end_command(*, ending: "Ending", detail: "str | None", force: bool) -> None: ...
@_command("dismiss")
def dismiss_command() -> None: ...
@_command("record")
def record_command() -> str: ...
@_command("stacks")
def stacks_command() -> "dict[str, RankReport]": ...

# And from torchrun's shims. The last two get no answer.
@_command("claim_rank")
def claim_rank_command(*, local_rank: int) -> "RankCommand": ...
@_command("rank_started")
def rank_started_command(*, local_rank: int, pid: int) -> None: ...
@_command("rank_ended")
def rank_ended_command(*, local_rank: int, code: int, signalled: bool) -> None: ...

# And from the starter in a job's container. Only its claims get an answer.
@_command("container_started")
def container_started_command(*, environ: "dict[str, str]", python: "Sequence[str]") -> None: ...
@_command("claim_process")
def claim_process_command() -> "ProcessOrder | None": ...
@_command("process_started")
def process_started_command(*, rank: int, pid: int) -> None: ...
@_command("process_ended")
def process_ended_command(*, rank: int, code: int) -> None: ...
# fmt: on
