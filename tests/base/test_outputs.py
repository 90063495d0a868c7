"""No fault damages an old result, or leaves a half-written one that looks whole."""

import itertools
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from ruqlm_base.errors import RuqLMError
from ruqlm_base.outputs import check_file, check_folder, locked, recover, staged_file, staged_folder

OLD = {"config.json": "old", "tokenizer.json": "old", "weights": "old", "dropped": "old", "onnx/graph": "old"}
NEW = {"config.json": "new", "tokenizer.json": "new", "weights": "new", "added": "new", "onnx/other": "new"}


def write(out, files, force=False):
    with staged_folder(out, force) as staging:
        for name, text in files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(text)
    return True


def visible(folder):
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in files.items() if "/." not in f"/{name}"}


def stopped_at(point, how, function):
    """`function`, with a signal just before its `point`th change to the disk."""

    def run():
        changes = itertools.count()

        def hook(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if (writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")) and next(changes) == point:
                signal.raise_signal(how)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(hook)
        return function()

    return run


@pytest.mark.parametrize(
    ("how", "before"),
    [("SIGKILL", OLD), *(pytest.param(*case, marks=pytest.mark.slow) for case in [("SIGKILL", {}), ("SIGINT", OLD)])],
)
def test_a_stop_at_any_point_leaves_the_old_folder_or_the_new(in_child, tmp_path, how, before):
    endings = []
    for point in itertools.count():
        out = tmp_path / str(point)
        if before:
            write(out, before)
        if in_child(stopped_at(point, getattr(signal, how), lambda out=out: write(out, NEW, force=True))) is True:
            break
        left = visible(out)
        assert "config.json" not in left or left in (before, NEW)
        assert "tokenizer.json" not in left or left | {"config.json": left["weights"]} in (before, NEW)

        rewritten = shutil.copytree(out, tmp_path / f"{point}-again") if out.exists() else out
        recover(out)
        endings.append(visible(out))
        write(rewritten, OLD, force=True)
        assert set(os.listdir(rewritten)) == {name.split("/")[0] for name in OLD} | {".ruqlm-files.json"}
        assert visible(rewritten) == OLD
    kept = endings.count(before)
    assert kept > 5 and endings[kept:].count(NEW) == len(endings) - kept > 5


def test_a_killed_writer_leaves_the_old_file_and_no_obstacle(in_child, tmp_path):
    def append(text):
        with staged_file(tmp_path / "out", force=True) as partial, partial.open("a") as file:
            file.write(text)
        return True

    for point in itertools.count():
        append("old")
        assert os.listdir(tmp_path) == ["out"] and (tmp_path / "out").read_text() == "old"
        if in_child(stopped_at(point, signal.SIGKILL, lambda: append("new"))):
            break
        assert (tmp_path / "out").read_text() in ("old", "new")
    assert point > 2


@pytest.mark.parametrize("library", ["python", "safetensors", "tokenizers", "torch"])
@pytest.mark.parametrize("staged", [staged_folder, staged_file])
def test_a_disk_that_fills_is_named_and_costs_nothing(in_child, tokenizer, tmp_path, library, staged):
    resource, out = pytest.importorskip("resource"), tmp_path / "out"
    weights = {"weight": torch.zeros(10_000)}
    writer = {
        "python": lambda file: file.write_bytes(bytes(40_000)),
        "safetensors": lambda file: save_file(weights, file),
        "tokenizers": lambda file: tokenizer.backend_tokenizer.save(str(file)),
        "torch": lambda file: torch.save(weights, file),
    }[library]

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        with staged(out, force=True) as target:
            writer(target / "weights" if target.is_dir() else target)

    write(out, OLD) if staged is staged_folder else out.write_text("old")
    before = visible(tmp_path), set(tmp_path.rglob("*"))
    error = in_child(fill)
    assert isinstance(error, RuqLMError)
    assert str(error) in (f"cannot write {out}: {why}" for why in ("File too large", "the disk may be full"))
    assert (visible(tmp_path), set(tmp_path.rglob("*"))) == before


@pytest.mark.parametrize(("check", "out"), [(check_folder, "."), (check_folder, "a/b"), (check_file, "a/b.gguf")])
def test_an_unwritable_place_is_refused_before_any_work(in_child, tmp_path, check, out):
    def as_a_plain_user():
        os.chdir(tmp_path)
        if os.getuid() == 0:  # root may write anywhere
            os.setuid(65534)
        check(out)

    tmp_path.chmod(0o555)
    error = in_child(as_a_plain_user)
    tmp_path.chmod(0o755)
    assert isinstance(error, RuqLMError) and "read-only" in str(error)


def test_an_output_of_the_wrong_kind_is_refused_even_with_force(tmp_path):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    for check, name, reason in [
        (check_folder, "file", "is a file"),
        (check_folder, "file/inner", "file is not a folder"),
        (check_file, "file/inner", "file is not a folder"),
        (check_file, ".", "is a folder"),
        (check_file, "pipe", "a device or a pipe"),
        (check_folder, "caf\udce9", "not valid Unicode"),  # how Python hands over a name in Latin-1
    ]:
        with pytest.raises(RuqLMError, match=reason):
            check(tmp_path / name, force=True)


def test_a_failed_first_write_leaves_no_folder(tmp_path):
    with pytest.raises(ZeroDivisionError), staged_folder(tmp_path / "out") as staging:
        (staging / "config.json").write_text(str(1 / 0))
    assert not os.listdir(tmp_path)


def test_only_force_replaces_a_result(tmp_path):
    write(tmp_path, OLD)
    (tmp_path / ".DS_Store").touch()
    with pytest.raises(RuqLMError, match="pass --force"):
        write(tmp_path, NEW)
    assert visible(tmp_path) == OLD
    write(tmp_path, NEW, force=True)
    assert visible(tmp_path) == NEW


@pytest.mark.parametrize("name", ["thesis.tex", ".env", "onnx/mine"])
def test_force_refuses_a_folder_of_ours_that_holds_a_file_of_the_users(tmp_path, name):
    write(tmp_path, OLD)
    (tmp_path / name).write_text("mine")
    with pytest.raises(RuqLMError, match=f"holds {name}, which ruqlm did not write"):
        write(tmp_path, NEW, force=True)
    assert (tmp_path / name).read_text() == "mine" and OLD.items() <= visible(tmp_path).items()


@pytest.mark.parametrize("manifest", [None, "", "[]", '{"files": 3}'])
def test_force_refuses_a_model_that_we_cannot_show_to_be_ours(tmp_path, manifest):
    (tmp_path / "config.json").write_text("mine")
    if manifest is not None:
        (tmp_path / ".ruqlm-files.json").write_text(manifest)
    with pytest.raises(RuqLMError, match="did not write"):
        write(tmp_path, NEW, force=True)
    assert visible(tmp_path) == {"config.json": "mine"}


def test_a_file_that_the_user_adds_during_a_run_is_kept(tmp_path):
    with staged_folder(tmp_path) as staging:
        (staging / "README.md").write_text("ours")
        (tmp_path / "README.md").write_text("mine")
    assert visible(tmp_path) == {"README.md": "ours", "README.md.yours": "mine"}


def test_a_link_to_a_folder_stays_a_link(tmp_path):
    write(tmp_path / "real", OLD)
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link", NEW, force=True)
    assert (tmp_path / "link").is_symlink() and visible(tmp_path / "real") == NEW


def test_the_current_folder_can_be_the_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(".", OLD)
    write(".", NEW, force=True)
    assert visible(Path()) == NEW


@pytest.mark.parametrize("staged", [staged_folder, staged_file])
def test_a_second_writer_is_turned_away_and_harms_nothing(in_child, tmp_path, staged):
    def enter():
        with staged(tmp_path / "out", force=True):
            pass

    with staged(tmp_path / "out") as target:
        (target / "file" if target.is_dir() else target).write_text("first")
        with ThreadPoolExecutor() as pool:
            errors = in_child(enter), pool.submit(enter).exception()
        assert all("another run is writing" in str(error) for error in errors)
    assert list(visible(tmp_path).values()) == ["first"]


def test_racing_writers_never_hold_one_folder_together(tmp_path):
    inside, turns = threading.Lock(), []

    def race(_):
        for _ in range(150):
            with suppress(RuqLMError), locked(tmp_path / "out") as folder:
                turns.append(inside.acquire(blocking=False))
                os.listdir(folder)
                inside.release()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(race, range(4)))
    assert turns and all(turns)


def test_weights_are_as_readable_as_the_files_beside_them(tmp_path):
    with staged_folder(tmp_path) as staging:
        save_file({"weight": torch.zeros(1)}, staging / "model.safetensors")
        (staging / "config.json").touch()
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode
