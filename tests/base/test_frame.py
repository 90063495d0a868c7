"""The command's frame, in real processes. None of them imports torch."""

import os
import pkgutil
import subprocess
import sys

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from ruqlm_base.errors import RuqLMError, import_extra
from ruqlm_base.terminal import printable
from ruqlm_cli import commands
from ruqlm_cli.options import count

NAMES = [module.name for module in pkgutil.iter_modules(commands.__path__)]
MISTYPED = [
    "convert absent.pt --out new",
    "eval absent taken/file.txt",
    "eval taken absent.txt",
    "export absent --format gguf --out new.gguf",
    "export taken --format guff --out new.gguf",
    "export taken --format stock --out taken",
    "generate absent",
    "push absent owner/name",
    "push owner/absent owner/name",
    "rope --plot taken/file.txt",
    "sweep absent.txt --out new",
    "tokenizer absent.txt --out new",
    "train absent.txt --out new",
    "train --out new --from absent",
    "train --out new --tokens many",
    "trian",
]
WITH_A_COMMAND = """
from ruqlm_cli.console import show
from ruqlm_cli.main import app, main

@app.command()
def say(times: int):
    for _ in range(times):
        show("قصة [bold] \\x1b[2J")

@app.command()
def fail(kind: str):
    raise {"memory": MemoryError, "interrupt": KeyboardInterrupt}[kind]

main()
"""


def start(*arguments, encoding="utf-8", **streams):
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    streams = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE) | streams
    return subprocess.Popen([sys.executable, "-c", WITH_A_COMMAND, *arguments], env=environment, **streams)


def test_help_and_mistakes_load_no_heavy_library(tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "file.txt").touch()
    helps, flags = ["", "--help", *(f"{name} --help" for name in NAMES)], [f"{name} --wrong" for name in NAMES]
    script = f"""
import sys
from ruqlm_cli.main import run
for line in {helps + flags + MISTYPED}:
    assert (run(line.split()) == 0) == (line in {helps}), line
    assert not sys.modules.keys() & {{"torch", "transformers", "numpy", "huggingface_hub"}}, line
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [line[:7] for line in done.stderr.splitlines()] == ["error: "] * len(flags + MISTYPED)
    assert os.listdir(tmp_path) == ["taken"]


@pytest.mark.parametrize("arguments", [["say", "1"], ["say", "100000"], ["--help"]])
def test_a_closed_pipe_ends_it_in_silence(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    process = start(*arguments, stdout=writing)
    os.close(writing)
    assert process.communicate()[1] == b""


def test_a_pipe_gets_utf8_and_no_escape_sequence_whatever_the_locale():
    assert start("say", "1", encoding="cp1252").communicate() == ("قصة [bold] \\x1b[2J\n".encode(), b"")


@pytest.mark.parametrize(("encoding", "word"), [("ascii", rb"\u0642\u0635\u0629"), ("cp1256", b"\xde\xd5\xc9")])
def test_a_terminal_that_is_not_utf8_gets_what_it_can_show(encoding, word):
    screen, terminal = pytest.importorskip("pty").openpty()
    process = start("say", "1", encoding=encoding, stdout=terminal)
    assert (process.communicate()[1], process.returncode) == (b"", 0)
    assert os.read(screen, 1000).rstrip() == word + rb" [bold] \x1b[2J"
    os.close(screen)
    os.close(terminal)


def test_a_file_name_is_shown_as_text_even_if_it_is_not_utf8():
    _, said = start("generate", b"[red]\x1b]0;x\x07\xff").communicate()
    assert said == rb"error: [red]\x1b]0;x\x07\udcff: no such file or folder" + b"\n"


@pytest.mark.parametrize(("kind", "status", "said"), [("interrupt", 130, b""), ("memory", 1, b"error: out of memory")])
def test_ctrl_c_and_a_lack_of_memory_leave_no_traceback(kind, status, said):
    process = start("fail", kind)
    assert process.communicate()[1].split(b";")[0].strip() == said
    assert process.returncode == status


@given(st.text())
def test_printable_text_keeps_all_but_control_characters(text):
    controls = {chr(code) for code in [*range(32), *range(127, 160)]} - {"\t", "\n"}
    assert not controls & set(printable(text))
    assert (printable(text) == text) == controls.isdisjoint(text)


def test_counts_take_suffixes_and_refuse_the_rest():
    assert [count(text) for text in ("500", "64k", "2.5M", "1B", "1_000", "٢k")] == [
        500,
        64_000,
        2_500_000,
        10**9,
        1000,
        2000,
    ]
    for text in ("0", "-1", "", "1G", "k", "nan", "1,5"):
        with pytest.raises(typer.BadParameter):
            count(text)


def test_a_missing_extra_says_how_to_install_it():
    with pytest.raises(RuqLMError, match=r'absent_module is not installed.*pip install "\.\[gguf\]"'):
        import_extra("absent_module", "gguf")
