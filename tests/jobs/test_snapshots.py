"""A snapshot's way into a node's store and working directory, with no connection between the two."""

import os
import subprocess
import threading
import zlib

import pytest

from clusterconsole.backends.agent.workspace.checkout import Checkout
from clusterconsole.backends.agent.workspace.store import Store
from clusterconsole.backends.core.errors import InputError
from clusterconsole.backends.launch import signature_cache
from clusterconsole.backends.launch import snapshot as snapshots
from clusterconsole.backends.launch.spec.from_flags import spec_from_keywords
from tests.support.trees import names_in, write_tree
from tests.support.waiting import wait_until


class Node:
    def __init__(self, folder):
        self.source = write_tree(folder / "source", "train.py")
        self.work = folder / "work/job"
        self.store = Store({"HOME": str(folder / "node")})

    def spec(self, *command, **keywords):
        return spec_from_keywords(list(command or ["train.py"]), {"sync": True, "cwd": self.source, **keywords})[0]

    def send(self):
        snapshot = snapshots.take_snapshot(self.spec())
        self.store.keep("job", snapshot.id)
        sent = []
        while lacking := self.store.lacks("job", snapshot.id):
            sent += lacking
            for name in lacking:
                self.store.add(name, zlib.compress(snapshot.objects[name]))
        return snapshot.id, sent

    def sync(self):
        return Checkout(self.store, str(self.work), threading.Event()).run(self.send()[0])


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_it_holds_what_git_would_add(node):
    write_tree(node.source, "-n $(x) *\n{}", "pkg/a.py", "pkg/a.log", "kept.log", "runs/1/out", "only/ignored.log")
    (node.source / os.fsdecode(b"\xff")).write_bytes(os.urandom(1_100_000))
    (node.source / ".gitignore").write_text("*.log\n/runs\n")
    (node.source / "empty").touch(0o755)
    (node.source / "link").symlink_to("pkg")
    for arguments in (["init", "-q"], ["add", "-f", "kept.log"]):
        subprocess.run(["git", "-C", node.source, *arguments], check=True)
    listed = subprocess.check_output(["git", "-C", node.source, "ls-files", "-coz", "--exclude-standard"])
    node.sync()
    assert set(names_in(node.work)) == {"pkg", *os.fsdecode(listed).split("\0")[:-1]}
    assert all(path.read_bytes() == (node.source / path.name).read_bytes() for path in node.work.glob("[!lp]*"))
    assert os.readlink(node.work / "link") == "pkg"
    assert os.access(node.work / "empty", os.X_OK) and not (node.work / "train.py").stat().st_mode & 0o111


def test_only_files_that_were_sent_and_that_the_job_has_not_changed_are_replaced_or_removed(node):
    write_tree(node.source, "edited", "gone/file", "both/edited", "both/gone", "touched", "lost", "was-file")
    node.sync()
    write_tree(node.work, "checkpoint.pt", "new")
    for name in ("both/edited", "both/gone"):
        (node.work / name).write_text("the job's")
    os.utime(node.work / "touched", (1, 1))
    (node.work / "lost").unlink()
    for name in ("gone/file", "both/gone", "was-file"):
        (node.source / name).unlink()
    write_tree(node.source, "was-file/inner")
    for name in ("edited", "both/edited", "touched", "new"):
        (node.source / name).write_text("second")
    result = node.sync()
    assert (result["kept"], result["written"], result["removed"]) == (["both/edited", "both/gone", "new"], 4, 2)
    assert {name: (node.work / name).read_text() for name in names_in(node.work) if (node.work / name).is_file()} == {
        **{name: name for name in ("train.py", "checkpoint.pt", "new", "lost", "was-file/inner")},
        **dict.fromkeys(("edited", "touched"), "second"),
        **dict.fromkeys(("both/edited", "both/gone"), "the job's"),
    }
    assert not (node.work / "gone").exists()


def test_a_private_file_stays_private_and_is_still_replaced_and_removed(node):
    write_tree(node.source, ".env", "later")
    (node.source / ".env").chmod(0o600)
    node.sync()
    assert (node.work / ".env").stat().st_mode & 0o777 == 0o600
    (node.source / ".env").write_text("TOKEN=new")
    (node.source / "later").chmod(0o600)
    node.sync()
    assert (node.work / ".env").read_text() == "TOKEN=new"
    assert [(node.work / name).stat().st_mode & 0o777 for name in (".env", "later")] == [0o600, 0o600]
    (node.source / ".env").unlink()
    assert node.sync()["removed"] == 1


def test_a_folder_that_became_a_link_is_not_followed(node, tmp_path):
    write_tree(node.source, "data/a", "data/deep/b")
    node.sync()
    (node.work / "data").rename(tmp_path / "elsewhere")
    (node.work / "data").symlink_to(tmp_path / "elsewhere")
    (node.source / "data/a").unlink()
    write_tree(node.source, "data/deep/c")
    assert "data/deep/c" in node.sync()["kept"]
    assert names_in(tmp_path / "elsewhere") == ["a", "deep", "deep/b"]


def test_a_replaced_file_is_newer_to_the_second_so_that_python_compiles_it_again(node):
    node.sync()
    before = int((node.work / "train.py").stat().st_mtime)
    (node.source / "train.py").write_text("TRAIN.PY")
    node.sync()
    assert int((node.work / "train.py").stat().st_mtime) > before


def test_one_edit_needs_three_objects_and_a_damaged_one_is_asked_for_again(node):
    write_tree(node.source, *(f"pkg/{n}.py" for n in range(200)))
    node.send()
    (node.source / "pkg/7.py").write_text("edited")
    _, sent = node.send()
    assert len(sent) == 3
    with open(os.path.join(node.store.path, "objects", sent[-1]), "wb"):
        pass
    assert node.sync()["lacks"] == sent[-1:] and not (node.work / "pkg/7.py").exists()
    assert node.sync()["written"] == 1 and (node.work / "pkg/7.py").read_text() == "edited"


def test_a_file_that_is_known_is_not_read_and_no_edit_hides_behind_its_size_and_time(node, monkeypatch):
    monkeypatch.setattr(signature_cache, "SETTLED_NS", 0)
    script, first = node.source / "train.py", snapshots.take_snapshot(node.spec())
    second, before = snapshots.take_snapshot(node.spec()), script.stat()
    assert second.id == first.id and dict(second.objects) == dict(first.objects)

    def edit():
        script.write_text("TRAIN.PY")
        os.utime(script, ns=(before.st_atime_ns, before.st_mtime_ns))
        return script.stat().st_ctime_ns != before.st_ctime_ns

    wait_until(edit, "the file system's clock to move")
    with pytest.raises(InputError, match="changed while it was being sent"):
        dict(second.objects)
    assert b"TRAIN.PY" in snapshots.take_snapshot(node.spec()).objects.values()


def test_past_a_limit_it_is_refused_with_the_largest_files_or_the_fullest_folders(node, monkeypatch):
    for name, mib in (("small.pt", 57), ("large.pt", 200)):
        (node.source / name).touch()
        os.truncate(node.source / name, mib * 2**20)
    with pytest.raises(InputError, match=r"at most 256 MiB.*\n +200 MiB  large.pt\n +57 MiB  small.pt\n"):
        snapshots.describe(node.spec())
    assert snapshots.describe(node.spec(sync_ignore="*.pt")).startswith("1 file (")
    write_tree(node.source, *(f"images/{n}" for n in range(30)))
    monkeypatch.setattr(snapshots, "MAX_ENTRIES", 20)
    with pytest.raises(InputError, match=r"at most 20 files.*\n +18  images\n"):
        snapshots.describe(node.spec())


def test_working_directories_inside_the_source_are_not_sent(node):
    write_tree(node.source, "r[u]ns/job/checkpoint.pt")
    assert list(snapshots.list_files(node.spec(sync_to=node.source / "r[u]ns"))) == ["train.py"]


def test_the_keys_in_a_home_are_not_sent(node, monkeypatch):
    monkeypatch.setenv("HOME", str(node.source))
    write_tree(node.source, ".ssh/id_ed25519")
    with pytest.raises(InputError, match=r"would send ~/\.ssh"):
        snapshots.take_snapshot(node.spec())
    assert list(snapshots.list_files(node.spec(sync_ignore=".ssh"))) == ["train.py"]


@pytest.mark.parametrize(("script", "said"), [("no.py", "there is no"), ("../x.py", "outside"), ("i.py", "is ignored")])
@pytest.mark.parametrize("before", [(), ("python", "-u"), ("torchrun", "--nnodes", "2")])
def test_a_script_that_would_not_be_sent_is_refused(node, before, script, said):
    write_tree(node.source, "i.py")
    with pytest.raises(InputError, match=said):
        snapshots.describe(node.spec(*before, script, sync_ignore="i.py"))
