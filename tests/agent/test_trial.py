"""A node's trial of a job's folders."""

from clusterconsole.backends.agent.preflight.trial import try_command
from clusterconsole.backends.agent.request import Agent, Request


def test_a_relative_log_folder_is_tried_where_the_supervisor_would_make_it(tmp_path):
    (tmp_path / "file").touch()
    request = Request(Agent(lambda _: None, {}), 1, b"")
    found = try_command(request, "/", {}, [], None, "program", "sh", None, str(tmp_path.relative_to("/") / "file/logs"))
    assert found["log_dir_error"] == f"{tmp_path}/file is not a folder"


def test_a_program_whose_interpreter_is_missing_is_not_missing_itself(tmp_path):
    (tmp_path / "run").write_text("#!/nowhere/sh\n")
    (tmp_path / "run").chmod(0o755)
    request = Request(Agent(lambda _: None, {}), 1, b"")
    found, absent = (
        try_command(request, str(tmp_path), {}, [], None, "program", name, None, None) for name in ("./run", "./no")
    )
    assert (found["target_error"], found["target_is_missing"]) == ("needs /nowhere/sh, which does not exist", False)
    assert absent["target_is_missing"]
