"""A made-up cluster with its jobs, and the answers that the use cases would give about it. Nothing in it varies."""

import dataclasses
import math
import time

from clusterconsole.backends.diagnosis.verdict import CauseClass, Confidence, Verdict
from clusterconsole.backends.fleet.state import JobBrief
from clusterconsole.backends.health.result import CheckStatus
from clusterconsole.backends.launch.env.layers import Environment
from clusterconsole.backends.launch.findings import Finding
from clusterconsole.backends.launch.plan import LaunchPlan, NodePlan, RankPlan
from clusterconsole.backends.launch.preview import DeviceCell, DeviceState, NodePreview, NodeRole, Preview
from clusterconsole.backends.launch.spec.model import EnvAction, EnvEdit, LaunchSpec
from clusterconsole.backends.logs.lines import LogChunk
from clusterconsole.backends.model.job_report import (
    Activity,
    AttemptReport,
    JobReport,
    Metric,
    Phase,
    Progress,
    TimeSplit,
)
from clusterconsole.backends.model.job_status import Ending, JobState, JobStatus, NodeJobStatus, RankStatus
from tests.support.fleets import FACTS, fleet_of, job_on, node, problem, watched

NAMES = [f"gpu{number:02}" for number in range(1, 13)]
FAILED_ID, FOREIGN_ID = "k3x9q2ab", "slurm-4711"
FAILED_NODES = NAMES[4:6]
XID = "GPU 2: uncorrectable memory error (Xid 48)"

SPEC = LaunchSpec(
    ("train.py", "--lr", "3e-4"),
    cwd="/home/ml/run",
    python="/opt/venv/bin/python",
    max_restarts=3,
    env=(
        EnvEdit("NCCL_DEBUG", EnvAction.SET, "WARN", "you"),
        EnvEdit("HF_TOKEN", EnvAction.SET, "hunter2", "your shell"),
        EnvEdit("NCCL_IB_HCA", EnvAction.SET, "^mlx5_4", "you", nodes="gpu[09-10]"),
    ),
)

NOW = 1_800_000_000.0

# By the screen's name: the keys that lead to it, with what shows after each burst of them.
ROUTES = {
    "fleet": [("", "gpu06")],
    "health": [("2", "Xid 48")],
    "node": [("\r", "mlx5_7")],
    "matrix": [("V", "USERS")],
    "charts": [("V", "USERS"), ("\r", "TEMPERATURE")],
    "launch": [("3", "Ready")],
    "jobs": [("4", "goodput")],
    "job": [("4", "finetune"), ("\r", "end of log")],
    "foreign_job": [("4", "finetune"), ("j\r", "end of log")],
    "logfile": [("4", "finetune"), ("ltrain.log\r", "end of log"), ("/loss 2.[12]\r", "match 1 of")],
}


def fleet():
    now = time.time()
    troubles = {"gpu06": [problem("gpu_xid", XID)], "gpu09": [problem("hw_ib", "mlx5_4 runs at 200 Gb/s", "warn")]}
    readings = {name: watched(util=0, temp=35, sent_gbps=0) for name in NAMES}
    readings |= {name: watched(util=lambda gpu, second: 88 + (gpu + second) % 9) for name in NAMES[:4]}
    readings["gpu02"] = watched(temp=lambda gpu, second: 66 + second // 2 if gpu == 1 else 65)
    jobs = (
        dataclasses.replace(job_on(NAMES[:2]), id="m7c4w8de"),
        dataclasses.replace(job_on(NAMES[2:4], "ops", "eval-sweep"), id=FOREIGN_ID, launcher="slurm"),
        JobBrief(
            FAILED_ID, "finetune", JobState.FAILED, tuple(FAILED_NODES), now - 900, now - 300, "gpu-ecc", owner="ml"
        ),
    )
    running = {name: (job,) for job in jobs if not job.state.ended for name in job.nodes}
    nodes = [node(name, *troubles.get(name, ()), jobs=running.get(name, ())) for name in NAMES]
    return fleet_of(nodes, readings, jobs=jobs[::-1])


def status():
    began, ended = time.time() - 900, time.time() - 300

    def node_job(place, name):
        ranks = tuple(
            RankStatus(rank, rank % 4, 4000 + rank, began, ended, 1 if rank == 6 else -15, None if rank == 6 else ended)
            for rank in range(4 * place, 4 * place + 4)
        )
        return NodeJobStatus(name, JobState.FAILED, ranks, (Ending.PEER_FAILED, Ending.RANK_FAILED)[place], None, ended)

    node_jobs = tuple(node_job(place, name) for place, name in enumerate(FAILED_NODES))
    return JobStatus(FAILED_ID, "finetune", 0, began, began, "train.py --lr 3e-4", node_jobs, is_caught_up=True)


def verdict(job_id, attempt=None):
    if job_id != FAILED_ID:
        return Verdict(job_id, JobState.RUNNING, "Every rank is making progress.")
    return Verdict(
        job_id,
        JobState.FAILED,
        "Rank 6 met an uncorrectable memory error on GPU 2 of gpu06.",
        cause="gpu-ecc",
        cause_class=CauseClass.HARDWARE,
        rank=6,
        node="gpu06",
        confidence=Confidence.HIGH,
        evidence=("rank 6: RuntimeError: CUDA error: uncorrectable ECC error encountered", f"gpu06: {XID}"),
        advice="Exclude the node, and have the GPU reset.",
        victims=(0, 1, 2, 3, 4, 5, 7),
        blamed_nodes=("gpu06",),
    )


def loss_at(step):
    return 2 + 2 * math.exp(-step / 100)


def log(names=FAILED_NODES):
    began = time.time() - 900
    chunks = [LogChunk(names[rank // 4], rank, began, b"loading the checkpoint\n") for rank in range(8)]
    for step in range(10, 301, 10):
        line = f"step {step} loss {loss_at(step):.3f} tokens/s {41000 + step % 70}\n"
        chunks.append(LogChunk(names[0], 0, began + 2 * step - 5, line.encode()))
    error = b"RuntimeError: CUDA error: uncorrectable ECC error encountered\n"
    return [*chunks, LogChunk(names[1], 6, began + 600, error)]


def overview(job):
    began, ended = job.started_at, job.started_at + 600
    attempt = AttemptReport(1, job.nodes, job.state, "gpu-ecc", began, ended, ended, node="gpu06", last_step=300)
    phases = (Phase(Activity.STARTUP, began, began + 15), Phase(Activity.TRAINING, began + 15, ended))
    metrics = tuple(
        Metric(1, began + 2 * step, step, loss_at(step), 41000.0, "tokens/s") for step in range(10, 301, 10)
    )
    split, progress = TimeSplit(15.0, 585.0, 0.0, 0.0, 0.0), Progress(300, 1000, 2.0)
    return JobReport(
        job.id, job.name, job.state, began, 600.0, 0.975, split, 0.0, progress, (attempt,), phases, metrics, ()
    )


def preview(spec, selection=None, **options):
    environment = Environment({"HOME": "/home/ml", "PATH": "/usr/local/bin:/usr/bin"})
    for edit in spec.env:
        if not edit.nodes:
            environment.apply(edit)
    for name, value in {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "WORLD_SIZE": "32", "MASTER_PORT": "29500"}.items():
        environment.set(name, value)
    cells = tuple(DeviceCell(gpu.index, DeviceState.USED, True, gpu) for gpu in FACTS.gpus)
    used, argv = NAMES[6:10], (spec.python, "-u", *spec.command)
    nodes = {name: NodePreview(name, NodeRole.USED, None, cells, environment) for name in used}
    nodes["gpu06"] = NodePreview("gpu06", NodeRole.SKIPPED, XID)
    nodes["gpu11"] = NodePreview("gpu11", NodeRole.SPARE, None, cells, environment)

    def node_plan(place, name):
        ranks = (RankPlan(8 * place + n, n, argv, {"RANK": str(8 * place + n), "LOCAL_RANK": str(n)}) for n in range(8))
        return NodePlan(name, place, spec.cwd, environment.changes(), (), tuple(ranks))

    plan = LaunchPlan(spec, "p2v6n5fg", 0, "gpu07", 29500, tuple(node_plan(*each) for each in enumerate(used)))
    findings = (
        Finding("hw_ib", CheckStatus.WARN, "mlx5_4 runs at 200 Gb/s", nodes=("gpu09",)),
        Finding("script", CheckStatus.PASS, "the directory and the command are on every node"),
    )
    return Preview(spec, plan, findings, (f"Skipped: gpu06 ({XID})",), nodes)


# By the use case's name. A stream is a list.
ANSWERS = {
    "plan": preview,
    "why": verdict,
    "status": lambda job_id: status(),
    "stacks": lambda job_id: [],
    "follow": lambda job_id, **options: [*log(), status()],
    "follow_file": lambda pattern, names: log(),
    "logs": lambda job_id, **options: log(NAMES[2:4]),
    "overview": overview,
    "last_minutes": lambda verdict, job: None,
    "refresh_jobs": lambda: None,
}


def answering(name, *, stream):
    """Make a use case that gives the made-up answer."""

    def call(backend, *arguments, **options):
        return ANSWERS[name](*arguments, **options)

    async def events(backend, *arguments, **options):
        for event in call(backend, *arguments, **options):
            yield event

    return events if stream else call
