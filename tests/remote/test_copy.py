import asyncio
import json
import os
import shutil
import stat

import pytest

from clusterconsole.backends.core.errors import InputError
from clusterconsole.backends.remote.listing import FILE, Listing
from tests.support.isolation import small_disk
from tests.support.transport import cluster_of
from tests.support.trees import names_in, write_tree
from tests.support.waiting import eventually


@pytest.fixture
def tree(tmp_path):
    top = tmp_path / "src"
    (top / "pkg/.deep").mkdir(parents=True)
    (top / "empty").mkdir(mode=0o750)
    for name, mode in (("run.sh", 0o755), ("pkg/.deep/key", 0o600), ("-n $(x) *\n{}", 0o664), ("x" * 200, 0o444)):
        (top / name).write_text(name)
        (top / name).chmod(mode)
        os.utime(top / name, (1e9, 1e9))
    (top / os.fsdecode(b"\xff")).write_bytes(os.urandom(700_001))
    (top / "link").symlink_to("pkg")
    (top / "dangling").symlink_to("/nowhere")
    return top


def snapshot(top):
    def describe(path):
        status = path.lstat()
        if stat.S_ISREG(status.st_mode):
            return status.st_mode, int(status.st_mtime), path.read_bytes()
        return os.readlink(path) if path.is_symlink() else status.st_mode

    return {path.relative_to(top): describe(path) for path in top.rglob("*")}


async def copy(lab, sources, destination, hosts=None, **options):
    async with cluster_of(hosts or lab.hosts, lab.ssh_config, transport=options.pop("transport", "auto")) as cluster:
        errors = await cluster.shell.copy(list(map(str, sources)), str(destination), cluster.names, **options)
    return {name: error.reason for name, error in errors.items() if error}


@pytest.mark.parametrize("transport", ["asyncssh", "ssh"])
async def test_a_tree_arrives_with_its_modes_times_and_links(lab, tree, transport):
    (tree / "empty").chmod(0o555)
    seen = []
    assert await copy(lab, [tree], f"~/{transport}/new", transport=transport, on_progress=seen.append) == {}
    # Now that it is a folder, the tree goes into it.
    assert await copy(lab, [tree], f"{transport}", transport=transport) == {}
    # A user other than root must get into the read-only folder again.
    assert await copy(lab, [tree], f"{transport}", lab.hosts[:1], transport=transport) == {}
    for host in lab.hosts:
        assert sorted(os.listdir(lab.home(host) / transport)) == ["new", "src"]
        assert snapshot(lab.home(host) / transport / "new") == snapshot(tree)
        assert snapshot(lab.home(host) / transport / "src") == snapshot(tree)
    assert seen[0].sent_bytes < seen[-1].sent_bytes == seen[-1].total_bytes


async def test_nodes_that_share_a_file_system_make_one_copy(lab, tree, tmp_path):
    assert await copy(lab, [tree], tmp_path / "shared/src", fanout=1) == {}
    assert await copy(lab, [tree], f"{tmp_path}/at-once/") == {}
    assert snapshot(tmp_path / "shared/src") == snapshot(tmp_path / "at-once/src") == snapshot(tree)

    (tmp_path / "shared/src/pkg/theirs").write_text("kept")
    (tree / "pkg/.deep/key").write_text("newer")
    with open(tmp_path / "shared/src/pkg/.deep/key") as in_use:
        assert await copy(lab, [tree], tmp_path / "shared") == {}
        assert in_use.read() == "pkg/.deep/key"
    (tmp_path / "shared/src/pkg/theirs").unlink()
    assert snapshot(tmp_path / "shared/src") == snapshot(tree)


async def test_a_source_that_is_its_own_destination_is_not_replaced_under_a_running_job(lab, tree, tmp_path):
    before, inode = snapshot(tree), (tree / "run.sh").stat().st_ino
    assert await copy(lab, [tree], tree.parent, fanout=1) == {}
    assert await copy(lab, [tree / "run.sh"], tree / "run.sh", ["node0001"]) == {}
    assert snapshot(tree) == before
    (tmp_path / "other").write_text("new")
    assert await copy(lab, [f"{tree}/.", tmp_path / "other"], tree, ["node0001"]) == {}
    assert (tree / "other").read_text() == "new"
    assert (tree / "run.sh").stat().st_ino == inode
    assert await copy(lab, [tree / "other"], tree / "twin", ["node0001"]) == {}
    assert (tree / "twin").read_text() == "new"


async def test_a_repeated_copy_never_lands_in_two_places(lab, tree):
    tree.chmod(0o750)
    assert await copy(lab, [tree], "app", ["node0001"]) == {}
    with pytest.raises(InputError, match=r"app is a folder on node0001, but not on node\[0002-0003\]"):
        await copy(lab, [tree], "app")
    assert not (lab.home("node0002") / "app").exists()
    assert await copy(lab, [f"{tree}/."], "app") == {}
    for host in lab.hosts:
        assert snapshot(lab.home(host) / "app") == snapshot(tree)
        assert (lab.home(host) / "app").stat().st_mode == tree.stat().st_mode


async def test_dots_after_a_link_lead_where_they_do_for_cp(lab, tree, tmp_path):
    (tmp_path / "hop").symlink_to(tree / "pkg/.deep")
    assert await copy(lab, [tree / "run.sh"], f"{tmp_path}/hop/../", ["node0001"]) == {}
    assert (tree / "pkg/run.sh").exists()


async def test_a_file_and_a_folder_never_replace_each_other(lab, tree, tmp_path):
    (tmp_path / "out/run.sh").mkdir(parents=True)
    (tmp_path / "out/pkg").write_text("mine")
    os.mkfifo(tmp_path / "out/pipe")
    before = snapshot(tmp_path / "out")
    assert "run.sh" in (await copy(lab, [tree / "run.sh"], tmp_path / "out", ["node0001"]))["node0001"]
    assert "is not a folder" in (await copy(lab, [tree / "pkg"], tmp_path / "out", ["node0001"]))["node0001"]
    assert "neither" in (await copy(lab, [tree / "run.sh"], tmp_path / "out/pipe", ["node0001"]))["node0001"]
    assert snapshot(tmp_path / "out") == before


@pytest.mark.parametrize("mishap", ["cancelled", "source changes"])
@pytest.mark.parametrize("transport", ["asyncssh", "ssh"])
async def test_a_transfer_that_is_cut_short_leaves_the_old_file(lab, tmp_path, mishap, transport):
    source, out = tmp_path / "weights", tmp_path / "out"
    source.write_bytes(bytes(20_000_000))
    out.mkdir()
    (out / "weights").write_text("old")

    def interfere(progress):
        if 10_000_000 < progress.sent_bytes < 10_300_000:
            copying.cancel() if mishap == "cancelled" else os.truncate(source, 15_000_000)

    copying = asyncio.create_task(copy(lab, [source], out, ["node0001"], on_progress=interfere, transport=transport))
    await asyncio.wait([copying])
    reason = f"{source} changed while it was being copied, so this node got nothing. --ignore can leave it out"
    assert copying.cancelled() or copying.result() == {"node0001": reason}
    await eventually(lambda: os.listdir(out) == ["weights"], "the clean-up")
    assert (out / "weights").read_text() == "old"


@pytest.mark.slow
async def test_a_full_disk_is_named_and_left_as_it_was(lab, tree, tmp_path):
    with small_disk(tmp_path / "disk", "256k") as disk:
        assert "tar: " in (await copy(lab, [tree], disk, ["node0001"]))["node0001"]
        assert os.listdir(disk) == []


def test_the_command_reports_each_node(cli, lab, tree, tmp_path):
    os.mkfifo(tree / "pipe")
    (tmp_path / "hosts").write_text("node0001\nnobody@node0002\n")
    result = cli("copy", "--json", "-F", lab.ssh_config, "src", "src/run.sh", "two")
    assert result.returncode == 1
    assert [(node["copied"], node["error"]) for node in json.loads(result.stdout)["nodes"]] == [
        (True, None),
        (False, "login refused for nobody"),
    ]
    assert "src/pipe" in result.stderr
    assert sorted(os.listdir(lab.home("node0001") / "two")) == ["run.sh", "src"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("missing", "x"), "missing: cannot read"),
        (("src", "./src/", "x"), "two sources"),
        (("src", ""), "is empty"),
        (("--ignore", "!", "src", "x"), "cannot read a pattern"),
        (("--ignore", "s*", "src", "x"), "every source is ignored"),
        (("src", "gpu01:/opt"), "without NODE:"),
        (("src", "~ana/x"), "or ~USER"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(cli, tree, arguments, message):
    result = cli("copy", "-w", "localhost", *arguments)
    assert result.returncode == 2
    assert message in result.stderr


async def test_only_what_differs_is_sent_again(lab, tree, tmp_path):
    out, node = tmp_path / "out/src", ["node0001"]
    assert await copy(lab, [tree], f"{out.parent}/", node) == {}
    inodes = {path: path.lstat().st_ino for path in out.rglob("*")}
    # Neither its size nor its time gives this edit away.
    (tree / "pkg/.deep/key").write_text("PKG/.deep/key")
    os.utime(tree / "pkg/.deep/key", (1e9, 1e9))
    (tree / "run.sh").chmod(0o700)
    seen = []
    assert await copy(lab, [tree], f"{out.parent}/", node, on_progress=seen.append) == {}
    assert snapshot(out) == snapshot(tree)
    assert {path.name for path, inode in inodes.items() if path.lstat().st_ino != inode} == {"key", "run.sh"}
    assert seen[-1].unchanged == {"node0001": 3}
    for unchanged in (0, 1):
        assert await copy(lab, [tree / "run.sh"], out / "renamed", node, on_progress=seen.append) == {}
        assert seen[-1].unchanged == {"node0001": unchanged}


def test_delete_acts_only_inside_copied_folders_and_spares_what_is_ignored(cli, lab, tmp_path):
    source = write_tree(tmp_path / "app", "a.py", "big.pt", ".env")
    (source / ".gitignore").write_text(".env\nruns/\n")
    out = write_tree(tmp_path / "out", "beside", "app/-old\n", "app/gone/deep/x", "app/runs/1", "app/old/m.pt")
    (out / "app/link").symlink_to(write_tree(tmp_path / "elsewhere", "kept"))
    flags = "--gitignore", "--ignore", "*.pt", "--delete", "--json"
    result = cli("copy", "-F", lab.ssh_config, "-w", "node[0001-0003]", *flags, "app", out)
    assert result.returncode == 0, result.stderr
    assert names_in(out / "app") == [".gitignore", "a.py", "old", "old/m.pt", "runs", "runs/1"]
    assert (out / "beside").exists() and (tmp_path / "elsewhere/kept").exists()
    assert max(node["deleted"] for node in json.loads(result.stdout)["nodes"]) == 3


async def test_delete_never_clears_a_home_or_a_source(lab, tree):
    node, before = ["node0001"], snapshot(tree)
    assert "whole home" in (await copy(lab, [f"{tree}/."], "~", node, delete=True))["node0001"]
    assert "remove a source" in (await copy(lab, [f"{tree}/pkg/."], tree, node, delete=True))["node0001"]
    assert await copy(lab, [f"{tree}/."], tree, node, delete=True) == {}
    await eventually(lambda: not list(tree.glob(".clusterconsole-*")), "the refused copy to clear up")
    assert snapshot(tree) == before


def test_what_is_removed_while_a_folder_is_listed_is_left_out_and_so_is_the_folder_of_another_copy(
    tmp_path, monkeypatch
):
    top = write_tree(tmp_path / "src", ".train.py.swp", "saving/model.pt", "train.py", ".clusterconsole-9wo3LIaG/half")
    real_listdir = os.listdir

    def listdir(path):
        if path.endswith("/saving/"):
            shutil.rmtree(path)
        names = real_listdir(path)
        (top / ".train.py.swp").unlink(missing_ok=True)
        return names

    monkeypatch.setattr(os, "listdir", listdir)
    assert [name for name, entry in Listing([f"{top}/."]).entries.items() if entry.kind == FILE] == ["train.py"]
    write_tree(top, "saving/model.pt")
    with pytest.raises(InputError, match="No such file"):
        Listing([f"{top}/saving"])


def test_a_node_that_cannot_compare_gets_everything(cli, tree, tmp_path, monkeypatch):
    tools = write_tree(tmp_path / "tools", "sha256sum")
    (tools / "sha256sum").write_text("#!/bin/sh\nexit 127\n")
    (tools / "sha256sum").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    out = tmp_path / "out"
    shutil.copytree(tree, out, symlinks=True)
    assert "Copied 5 files" in cli("copy", "-w", "localhost", "src/.", out).stderr
    assert snapshot(out) == snapshot(tree)
    assert "--delete needs GNU find" in cli("copy", "-w", "localhost", "--delete", "src/.", out).stderr
