"""Read another launcher's command line, as far as to tell its options from the script's."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

TORCHRUN, ACCELERATE, DEEPSPEED = "torchrun", "accelerate", "deepspeed"

_PROGRAMS = {"torchrun": TORCHRUN, "deepspeed": DEEPSPEED, "accelerate": ACCELERATE, "accelerate-launch": ACCELERATE}
_MODULES = {
    "torch.distributed.run": TORCHRUN,
    "torch.distributed.launch": TORCHRUN,
    "accelerate.commands.launch": ACCELERATE,
    "accelerate.commands.accelerate_cli": ACCELERATE,
    "deepspeed.launcher.runner": DEEPSPEED,
}
_PYTHON = re.compile(r"python[0-9.]*")
# Those of its options that take no value.
_PYTHON_SWITCHES = re.compile(r"-[bBdEiIOPqsSuv]+")
_WITH_SUBCOMMAND = ("accelerate", "accelerate.commands.accelerate_cli")
_SHORT = {"-m": "module", "-q": "quiet", "-h": "help", "-H": "hostfile", "-i": "include", "-e": "exclude"}
# The options without a value. Every other takes one.
_SWITCHES = {
    TORCHRUN: ("standalone", "run_path", "use_env", "virtual_local_rank"),
    DEEPSPEED: (
        *("no_local_rank", "no_ssh", "no_ssh_check", "force_multi", "save_pid", "bind_cores_to_rank", "quiet"),
        "elastic_training",
    ),
    ACCELERATE: (
        *("quiet", "cpu", "multi_gpu", "tpu", "ipex", "enable_cpu_affinity", "same_network", "debug", "downcast_bf16"),
        *("use_deepspeed", "use_fsdp", "use_parallelism_config", "use_megatron_lm", "tpu_cluster", "no_tpu_cluster"),
        *("dynamo_use_fullgraph", "dynamo_use_dynamic", "dynamo_use_regional_compilation", "tpu_use_sudo"),
        "fp8_use_autocast_during_eval",
    ),
}
# The options that say where and how many processes run, which is ours to say.
PLACEMENT = {
    TORCHRUN: (
        *("nnodes", "nproc_per_node", "node_rank", "master_addr", "master_port", "standalone", "local_addr"),
        *("rdzv_backend", "rdzv_endpoint"),
    ),
    DEEPSPEED: (
        *("hostfile", "include", "exclude", "num_nodes", "num_gpus", "num_accelerators", "node_rank", "master_addr"),
        *("master_port", "launcher", "launcher_args", "no_ssh", "no_ssh_check", "force_multi", "ssh_port"),
    ),
    ACCELERATE: (
        *("num_machines", "num_processes", "machine_rank", "main_process_ip", "main_process_port", "rdzv_backend"),
        *("same_network", "gpu_ids", "deepspeed_multinode_launcher"),
    ),
}


@dataclass(frozen=True, slots=True)
class Option:
    # In full, with underscores and no dashes.
    name: str
    value: str | None
    words: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class LauncherCommand:
    launcher: str
    # The words up to the launcher's options, such as `accelerate launch`.
    program: tuple[str, ...]
    options: tuple[Option, ...]
    # With its arguments.
    script: tuple[str, ...]

    @property
    def values(self) -> dict[str, str | None]:
        return {option.name: option.value for option in self.options}

    def with_placement(self, placement: Mapping[str, object]) -> tuple[str, ...]:
        """Give the command with these options in place of the user's own placement. A value of None is a switch."""
        ours = [f"--{name}" if value is None else f"--{name}={value}" for name, value in placement.items()]
        kept = [word for option in self.options if option.name not in PLACEMENT[self.launcher] for word in option.words]
        return (*self.program, *ours, *kept, *self.script)

    def overridden(self, placement: Mapping[str, object]) -> list[str]:
        """List the user's placement options that `placement` changes or leaves out, as they were typed."""
        return [
            shlex.join(option.words)
            for option in self.options
            if option.name in PLACEMENT[self.launcher]
            and (option.name not in placement or str(placement[option.name]) != str(option.value))
        ]


def read_command(command: Sequence[str], is_module: bool = False) -> LauncherCommand | None:
    """Take a launcher's command line apart. None if it is no launcher, or names no script."""
    start, name = _program(command, is_module)
    launcher = _PROGRAMS.get(name) or _MODULES.get(name)
    if name in _WITH_SUBCOMMAND:
        if tuple(command[start : start + 1]) != ("launch",):
            return None
        start += 1
    if not launcher:
        return None
    options, at = [], start
    while at < len(command) and command[at].startswith("-") and command[at] != "--":
        options.append(_option(launcher, command[at : at + 2]))
        at += len(options[-1].words)
    if not any(word != "--" for word in command[at:]):
        return None
    return LauncherCommand(launcher, tuple(command[:start]), tuple(options), tuple(command[at:]))


def script_behind(command: Sequence[str], is_module: bool = False) -> str | None:
    """Give the .py file that a command's interpreter or launcher is to run, if its path is sure to be read as typed."""
    words: Sequence[str] = ()
    if launcher := read_command(command, is_module):
        if launcher.values.keys().isdisjoint(("module", "no_python")):
            words = [word for word in launcher.script if word != "--"]
    elif command and not is_module and _PYTHON.fullmatch(os.path.basename(command[0])):
        words = list(itertools.dropwhile(_PYTHON_SWITCHES.fullmatch, command[1:]))
    return words[0] if words and re.fullmatch(r"[^-~$][^$]*\.py", words[0]) else None


def _program(command: Sequence[str], is_module: bool) -> tuple[int, str]:
    """Give the number of words that name the program or module, and its name."""
    name = os.path.basename(command[0]) if command else ""
    if is_module or not _PYTHON.fullmatch(name):
        return 1, name
    at = 2 if tuple(command[1:2]) == ("-u",) else 1
    return (at + 2, command[at + 1]) if len(command) > at + 1 and command[at] == "-m" else (1, name)


def _option(launcher: str, words: Sequence[str]) -> Option:
    switches = (*_SWITCHES[launcher], "module", "no_python", "help")
    word = words[0]
    if word.startswith("--"):
        typed, equals, value = word[2:].partition("=")
        name = _completed(typed.replace("-", "_"), {*switches, *PLACEMENT[launcher], "config_file"})
        is_attached = bool(equals)
    else:
        name, value = _SHORT.get(word[:2], word[:2]), word[2:].removeprefix("=")
        is_attached = len(word) > 2
    if is_attached:
        return Option(name, value, (word,))
    # In `--node_rank $RANK --nnodes 2`, the user's shell may have had no $RANK.
    if name in switches or len(words) == 1 or words[1].startswith("--"):
        return Option(name, None, (word,))
    return Option(name, words[1], tuple(words))


def _completed(typed: str, names: Collection[str]) -> str:
    """As in argparse, the start of an option's name stands for it."""
    matches = [name for name in names if name.startswith(typed)]
    return matches[0] if len(matches) == 1 else typed
