"""Memory stays flat, and what is past a limit is refused."""

import gzip
import subprocess
import sys
import tracemalloc

import pytest

from ruqlm_hf import RuqLMError, read_documents
from ruqlm_hf.data import records, tables
from ruqlm_hf.data.corpus import Corpus

OVERSIZED = [("a.jsonl", '{"text": "fine"}\n{"text": "', "a"), ("a.csv", "text\n", "a"), ("a.csv", 'text\n"', "a\n")]


@pytest.mark.parametrize("name, item", [("a.txt", "word {0} "), ("a.json", '{{"text": "{0} ' + "word " * 99 + '"}},')])
def test_reading_ten_times_as_much_takes_no_more_memory(write, monkeypatch, name, item):
    monkeypatch.setattr(records, "_BATCH_CHARACTERS", 50_000)
    peaks = []
    for size in (1_000_000, 10_000_000):
        path = write(name, "[" + "".join(item.format(f"{i:07}") for i in range(size // (len(item) + 4))) + '"end"]')
        tracemalloc.start()
        corpus = Corpus.from_sources(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert corpus.bytes > 0.9 * size
    assert peaks[1] < peaks[0] + 2_000_000


def test_a_workbook_with_too_much_text_is_refused(tmp_path, monkeypatch):
    from openpyxl import Workbook

    book = Workbook()
    book.active.append(["a" * 30_000])
    book.save(tmp_path / "a.xlsx")
    monkeypatch.setattr(tables, "MAX_WORKBOOK", 30_000)
    with pytest.raises(RuqLMError, match="save it as CSV"):
        list(read_documents(tmp_path / "a.xlsx"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
@pytest.mark.parametrize("name, start, filler", OVERSIZED)
def test_a_record_of_4_gb_is_refused_under_caps_on_memory_and_cpu_time(write, tmp_path, name, start, filler):
    import resource

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    block = (filler * 10**7).encode()
    path = write(name + ".gz", gzip.compress(start.encode()) + gzip.compress(block) * 400)
    command = [sys.executable, "-m", "ruqlm_cli", "tokenizer", path, "--out", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "line 2" in result.stderr
    assert "longer than 64,000,000 characters" in result.stderr
