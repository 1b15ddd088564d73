"""Whatever happens to the disk cache, the worst is that mlc compiles again."""

import errno
import gc
import os
import shutil
import subprocess
import sys
import threading
import time
from argparse import Namespace

import pytest
import torch

import mlc
from mlc.collector import collector_paused
from mlc.errors import KernelError, OptionError
from mlc.runtime import caching, cuda_toolchain, kernels
from mlc.tools.commands import cache

FILES = {"a.txt": "first", "b.txt": "second"}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MLC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def contents(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def put(name, text="x", age=0):
    path = caching.entry("things", name, lambda path: path.write_text(text))
    if age:
        os.utime(path.parent, (time.time() - age,) * 2)
    return path


def python(script, tmp_path):
    command = [sys.executable, "-c", f"from mlc.runtime import caching\n{script}"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def test_eight_processes_make_the_same_entries_at_once(root, tmp_path):
    script = """
print(flush=True), input()
for number in range(40):
    files = {name: f"{number}" * 5000 for name in "abc"}
    folder = caching.directory_of(files)
    assert {file.name: file.read_text() for file in folder.iterdir()} == files
    assert folder.is_relative_to(caching.root())
"""
    processes = [python(script, tmp_path) for _ in range(8)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [(p.communicate()[1], p.returncode) for p in processes] == [("", 0)] * 8
    assert len(caching.entries()) == len(os.listdir(root / "programs")) == 40


def test_a_process_killed_while_it_writes_leaves_no_entry(root, tmp_path):
    script = f"""
import os, shutil, signal
shutil.copystat = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)  # After the first file.
caching.directory_of({FILES})
"""
    process = python(script, tmp_path)
    process.communicate()
    assert process.returncode == -9
    assert os.listdir(root / "programs") and not caching.entries()
    assert contents(caching.directory_of(FILES)) == FILES
    caching.trim(caching.limit(), spared_seconds=0)
    assert len(caching.entries()) == len(os.listdir(root / "programs")) == 1


DAMAGES = {
    "changed": lambda folder: (folder / "a.txt").write_text("fist!"),
    "emptied": lambda folder: (folder / "a.txt").write_text(""),
    "lost file": lambda folder: (folder / "b.txt").unlink(),
    "lost folder": shutil.rmtree,
    "lost checksum": lambda folder: (folder.parent / "mlc.sha256").unlink(),
    "a file": lambda folder: (shutil.rmtree(folder.parent), folder.parent.write_text("old")),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_made_again(damage):
    DAMAGES[damage](folder := caching.directory_of(FILES))
    assert caching.directory_of(FILES) == folder and contents(folder) == FILES


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=errno.errorcode.get)
def test_what_cannot_be_saved_is_still_made_once(code, root, monkeypatch, caplog):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    put("old", "kept")
    monkeypatch.setattr(shutil, "copyfile", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    texts = [put(name, text).read_text() for text in "12" for name in ("old", "new", "newer")]
    assert texts == ["kept", "1", "1"] * 2
    assert os.listdir(root / "things") == ["old"]
    assert caplog.text.count(os.strerror(code)) >= 1 == caplog.text.count("nothing is saved")


def test_a_folder_that_cannot_be_made_is_no_error(root):
    root.write_text("a file")
    assert contents(caching.directory_of(FILES)) == FILES


def test_new_folders_are_private(root):
    put("one")
    assert [x.stat().st_mode & 0o777 for x in (root, root / "things")] == [0o700] * 2


@pytest.mark.parametrize("flaw", ["writable root", "readable kind", "owner"])
def test_nothing_is_read_or_written_where_others_have_access(flaw, root, monkeypatch, caplog):
    put("one", "planted")
    if flaw == "owner":
        monkeypatch.setattr(os, "getuid", lambda: root.stat().st_uid + 1)
    else:
        root.chmod(0o777) if flaw == "writable root" else (root / "things").chmod(0o755)
    path = put("one", "made")
    assert path.read_text() == "made" and not path.is_relative_to(root)
    assert ("another user" if flaw == "owner" else "chmod") in caplog.text


def test_the_longest_unused_entries_make_room(monkeypatch):
    monkeypatch.setenv("MLC_CACHE_MB", "1")
    for number in range(30):
        put(str(number), f"{number:100000}", age=1000 - number)
        assert caching.find("things", "0")
    names = [entry.folder.name for entry in caching.entries()]
    assert names == [*map(str, range(21, 30)), "0"]


def test_the_limit_must_be_a_number(monkeypatch):
    monkeypatch.setenv("MLC_CACHE_MB", "2G")
    with pytest.raises(OptionError, match="MLC_CACHE_MB must be"):
        put("one")


def test_the_command_shows_and_clears_only_the_caches_own_files(root, capsys):
    put("one", "x" * 2**20)
    caching.write_files(root / "notes" / "mine", FILES)
    cache.main(Namespace(clear=False))
    words = " ".join(capsys.readouterr().out.split())
    assert words == f"{root}: 1 entries, 1.0 of at most 2048 MB things 1 entries 1.0 MB"
    cache.main(Namespace(clear=True))
    assert "0 entries" in capsys.readouterr().out and not os.listdir(root / "things")
    assert contents(root / "notes" / "mine") == FILES


def test_a_loaded_program_outlives_a_cleared_cache(root):
    built = mlc.lower(torch.sin, (torch.randn(4),)).build()
    shutil.rmtree(root)
    assert [cubin[:4] for cubin in built.cubins().values()] == [b"\x7fELF"]


def test_kernels_compile_in_the_background_and_a_failure_waits_for_the_caller(root, monkeypatch):
    attempts, began = [], threading.Event()

    def fail(name, *_):
        attempts.append(name)
        began.set()
        raise KernelError("no room")

    monkeypatch.setattr(kernels, "arch_of", lambda device: 90)
    monkeypatch.setattr(cuda_toolchain, "_compile", fail)
    found = mlc.lower(torch.sin, (torch.randn(4),)).build()._executable.kernels
    found.prepare(torch.device("cuda:0"))
    assert began.wait(60)
    with pytest.raises(KernelError, match="no room"):
        found.binaries(90)
    assert len(attempts) == 2 and gc.isenabled()


def test_the_collector_resumes_when_the_last_of_two_crossed_pauses_ends():
    first, second = collector_paused(), collector_paused()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert not gc.isenabled()
    second.__exit__(None, None, None)
    assert gc.isenabled()
