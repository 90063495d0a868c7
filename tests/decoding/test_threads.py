"""Threads, signals, forks, other CPUs and the cache of compiled code."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

ROOT = Path(__file__).parents[2]
GREEDY = {"do_sample": False, "eos_token_id": None}


def helpers():
    return [thread for thread in threading.enumerate() if thread.name == "ruqlm-kernel"]


@pytest.fixture(scope="module")
def large(tiny_model):
    """Large enough for its steps to be shared among threads."""
    return tiny_model("ruqlm", hidden_size=256, intermediate_size=512, vocab_size=2000, tie_word_embeddings=False)


def test_threads_generate_from_one_model_at_once(large, kernel, ids, threads):
    prompts = ids(6, 1, 5)
    expected = [kernel(large, prompt, max_new_tokens=30).tolist() for prompt in prompts]
    with threads(2), ThreadPoolExecutor(3) as pool:
        outputs = pool.map(lambda prompt: large.generate(prompt, max_new_tokens=30, **GREEDY).tolist(), prompts)
        assert list(outputs) == expected


def test_torchs_thread_count_is_respected(large, kernel, ids, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    for helper in helpers():
        helper.join()
    for count in (1, 3):
        started = set()
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        monkeypatch.setattr("ruqlm_hf.decoding.session._serve", lambda *given, seen=started: seen.add(given[-1]))
        kernel(large, ids(1, 3), max_new_tokens=2)
        for helper in helpers():
            helper.join()
        assert len(started) == count - 1


def test_idle_helpers_end_while_a_slow_streamer_holds_the_call(large, kernel, ids, threads):
    streamer = SimpleNamespace(put=lambda _: [helper.join() for helper in helpers()], end=lambda: None)
    with threads(2):
        output = kernel(large, ids(1, 3), max_new_tokens=3, streamer=streamer)
    assert torch.equal(output, kernel(large, ids(1, 3), max_new_tokens=3))


def test_the_caller_does_all_the_work_when_no_thread_starts(large, kernel, ids, threads, monkeypatch):
    expected = kernel(large, ids(1, 3), max_new_tokens=9)

    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with threads(4):
        assert torch.equal(kernel(large, ids(1, 3), max_new_tokens=9), expected)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_ctrl_c_stops_an_endless_call(large, kernel, ids):
    expected = kernel(large, ids(1, 3), max_new_tokens=9)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            kernel(large, ids(1, 3), max_new_tokens=10**9)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert torch.equal(kernel(large, ids(1, 3), max_new_tokens=9), expected)


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_data_loader_worker_uses_the_kernel(large, kernel, ids, threads):
    with threads(2):
        expected = kernel(large, ids(1, 3), max_new_tokens=9).tolist()
        loader = torch.utils.data.DataLoader(
            ids(1, 3),
            num_workers=1,
            multiprocessing_context="fork",
            collate_fn=lambda rows: kernel(large, rows[0][None], max_new_tokens=9).tolist(),
        )
        assert list(loader) == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["generic", "haswell"])
def test_the_code_for_narrower_cpus_gives_the_same_results(cpu, tmp_path):
    if cpu == "haswell" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("needs AVX2")
    features = "+avx2,+fma" if cpu == "haswell" else ""
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    files = [Path(__file__).with_name(name) for name in ("test_kernel.py", "test_sampling.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "not trained", *files]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="sets the user's cache folder as Linux does")
def test_a_read_only_install_compiles_once_into_the_users_cache(tmp_path):
    for package in ("ruqlm_hf", "ruqlm_base"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "ruqlm_hf/decoding/kernel/__pycache__").touch()  # a file in its place stops root too
    (tmp_path / "blocked").touch()
    script = (
        "import sys, torch, ruqlm_hf; assert 'numba' not in sys.modules; torch.manual_seed(0);"
        "model = ruqlm_hf.RuqLMForCausalLM(ruqlm_hf.preset('ruq-0.7m'));"
        "print(model.generate(max_new_tokens=9, int8=True))"
    )

    def run(cache):
        environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
        environment["XDG_CACHE_HOME"] = str(tmp_path / cache)
        output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=tmp_path)
        return output, {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.nbc")}

    first = run("cache")
    assert first[1]
    assert run("cache") == first == run("blocked")
