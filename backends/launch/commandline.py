"""The command line that makes the same launch."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Iterator

from clusterconsole.backends.hosts.host import Selection
from clusterconsole.backends.launch import restated
from clusterconsole.backends.launch.envflags import ENV_FLAGS
from clusterconsole.backends.launch.secrets import masked_argv
from clusterconsole.backends.launch.spec import EnvAction, EnvEdit, LaunchSpec
from clusterconsole.backends.transport.target import TransportOptions

_NODE_FLAGS = {"hostfile": "-H", "nodes": "-w"}
_FLAG_OF_EDIT = {meaning: flag for flag, meaning in ENV_FLAGS.items()}


def command_line(
    spec: LaunchSpec, selection: Selection | None = None, transport: TransportOptions | None = None
) -> str:
    """It holds no secret: a variable's is taken from the shell, and an argument's is masked."""
    words = ["clusterconsole", "deepspeed" if spec.deepspeed else "launch"]
    for key, value in restated.node_choice(selection).items() if selection else ():
        words += [_NODE_FLAGS.get(key) or _flag(key), value]
    for flag, value in (*(_transport_flags(transport) if transport else ()), *_spec_flags(spec)):
        words += [flag, value]
    switches = {
        "--bind-cores": spec.bind_cores and not spec.core_list,
        "--no-hook": not spec.hook,
        "--no-python": spec.no_python,
        "--no-local-rank": spec.deepspeed and not spec.local_rank_argument,
        "--local-rank-argument": spec.local_rank_argument and not spec.deepspeed,
        "--module": spec.module,
        "--": any(word.startswith("-") for word in spec.command[:1]),
    }
    return shlex.join([*words, *(flag for flag, is_on in switches.items() if is_on), *masked_argv(spec.command)])


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _transport_flags(options: TransportOptions) -> Iterator[tuple[str, str]]:
    values = {
        "-F": options.ssh_config,
        "-l": options.user,
        "--ssh-port": options.port,
        "--transport": None if options.transport == "auto" else options.transport,
        "--connect-timeout": options.connect_timeout_s,
    }
    yield from ((flag, str(value)) for flag, value in values.items() if value)
    yield from (("-o", option) for option in options.ssh_options)


def _spec_flags(spec: LaunchSpec) -> Iterator[tuple[str, str]]:
    edits, secrets = restated.own_edits(spec)
    yield "--cwd", spec.cwd
    yield from ((_flag(key), value) for key, value in restated.settings(spec).items())
    yield from (("--ignore", check) for check in spec.ignore)
    yield from (("--forward-env", pattern) for pattern in dict.fromkeys([*spec.forward_env, *secrets]))
    yield from map(_edit_flag, edits)
    for override in spec.overrides:
        for key, value in dataclasses.asdict(override).items():
            if value and key != "nodes":
                yield "--override", f"{override.nodes}:{key}={value}"
    yield from (("--override", f"{nodes}:devices={slots}") for nodes, slots in restated.device_groups(spec).items())


def _edit_flag(edit: EnvEdit) -> tuple[str, str]:
    target = f"{edit.nodes}:{edit.name}" if edit.nodes else edit.name
    if edit.action is EnvAction.UNSET:
        return "--unset", target
    if flag := _FLAG_OF_EDIT.get((edit.action, edit.expand)):
        return flag, f"{target}={edit.value}"
    # No flag both joins and expands, so the joining is written out.
    if edit.action is EnvAction.PREPEND:
        return "--expand-env", f"{target}={edit.value}${{{edit.name}:+:${edit.name}}}"
    value = "${HOME}" + edit.value[1:] if edit.value.partition("/")[0] == "~" else edit.value
    return "--expand-env", f"{target}=${{{edit.name}:+${edit.name}:}}{value}"
