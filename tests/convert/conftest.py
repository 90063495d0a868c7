"""Checkpoints, saved models and outside programs for the tests of converting and exporting."""

import contextlib
import json
import logging
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import ruqlm_hf
from ruqlm_hf.data.stories import sample_stories
from ruqlm_hf.data.tokenizer import save_tokenizer, train_tokenizer

ROOT = Path(__file__).parents[2]
TEXTS = [
    "كان يا ما كان، في قديم الزمان، أرنب صغير يحب الجزر.",
    "ذَهَبَ الطِّفْلُ إِلَى الْمَدْرَسَةِ صَبَاحًا، وَقَرَأَ قِصَّةً جَمِيلَةً.",
    "Once upon a time, there was a fox. It's small, and they'LL see  it's\tclever!\n\nThe end.  ",
    "In 2024, 1234567 people paid 3.50 each; عام ١٤٤٥ دفع ٣٫٥ ريال،   42 مرة.",
    "مرحبا 😀👍🏽 👨‍👩‍👧 ﷺ ـــ 中文 café\r\n",
]


@pytest.fixture(autouse=True)
def _notes(caplog):
    caplog.set_level(logging.INFO, "ruqlm_hf")


@pytest.fixture(scope="session")
def texts():
    """Plain and vocalised Arabic, English, digits and emoji."""
    return TEXTS


@pytest.fixture(scope="session")
def native():
    """Gives a golden state dict and its constructor arguments, fresh each time."""

    def read(name="ruqlm_tied"):
        golden = ROOT / "tests/golden"
        return torch.load(golden / f"{name}.pt", weights_only=True), json.loads((golden / "args.json").read_text())[
            name
        ]

    return read


@pytest.fixture
def saved(tmp_path):
    """Saves a model, and perhaps a tokenizer, as a folder."""

    def save(model, tokenizer=None, name="model"):
        model.save_pretrained(tmp_path / name)
        if tokenizer is not None:
            save_tokenizer(tokenizer, tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture(scope="session")
def third_party():
    """Gives a bare tokenizer as a training script leaves it, closing every text with the EOS."""

    def train(specials=("<s>", "<pad>", "</s>", "<unk>"), prefix_space=True):
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=320, special_tokens=list(specials), initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator(sample_stories(10), trainer)
        if "<s>" in specials:
            backend.post_processor = processors.TemplateProcessing(
                "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
            )
        return backend

    return train


@pytest.fixture(scope="session")
def wide_tokenizer():
    """Has merges across vowel marks, digits and emoji, so a different splitting gives different ids."""
    return train_tokenizer([*sample_stories(300), *TEXTS * 20], vocab_size=1024)


@pytest.fixture(scope="session")
def storyteller(wide_tokenizer):
    """Gives a small model, grouped-query if RuqLM, trained until it writes whole Arabic words."""
    trained = {}

    def train(arch):
        if arch not in trained:
            torch.manual_seed(0)
            shape = dict(vocab_size=len(wide_tokenizer), d_model=64, n_layers=2, n_heads=4, ffn_dim=128, ctx_len=64)
            model = (
                ruqlm_hf.RuqLMForCausalLM(ruqlm_hf.RuqLMConfig(**shape, n_kv_heads=2, rope_theta=500.0))
                if arch == "ruqlm"
                else ruqlm_hf.NanoSLMForCausalLM(ruqlm_hf.NanoSLMConfig(**shape, dropout=0.0))
            )
            stream = torch.tensor([x for ids in wide_tokenizer(list(sample_stories(600))).input_ids for x in [*ids, 2]])
            optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
            for _ in range(250):
                rows = stream[torch.randint(len(stream) - 64, (12, 1)) + torch.arange(64)]
                model(rows, labels=rows).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            trained[arch] = model.eval()
        return trained[arch]

    return train


@pytest.fixture(scope="session")
def _traces():
    return {}


@pytest.fixture(scope="module")
def trace(_traces):
    """Tracing is slow, so a module that uses this traces each model once a session. Models are told by their logits."""
    from ruqlm_hf.convert import onnx_graph

    def once(model, trace=onnx_graph.trace):
        key = model(torch.arange(8)[None]).logits.detach().numpy().tobytes()
        if key not in _traces:
            _traces[key] = trace(model)
        return _traces[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx_graph, "trace", once)
        yield once


@pytest.fixture(scope="session")
def program():
    """Finds an outside program. Without it a test is skipped, except in CI, where it fails."""

    def find(*names):
        path = os.pathsep.join([str(ROOT / ".tools/llama.cpp/bin"), os.environ["PATH"]])
        found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
        if found is None:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"no {names[0]}: run .ci/install-tools")
        return found

    return find


@pytest.fixture
def server(tmp_path):
    """Starts a program on a free loopback port, and gives a function that posts JSON to it."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    @contextlib.contextmanager
    def start(*command, **options):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]

        def ask(path, **body):
            data = json.dumps(body).encode() if body else None
            request = urllib.request.Request(
                f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"}
            )
            with direct.open(request, timeout=300) as response:
                return json.load(response)

        log = tmp_path / f"{port}.log"
        with log.open("wb") as output:
            arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
            process = subprocess.Popen(arguments, stdout=output, stderr=output, **options)
        try:
            deadline = time.monotonic() + 600
            while True:
                assert process.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
                with contextlib.suppress(urllib.error.URLError, ConnectionError):
                    ask("/health")
                    break
                time.sleep(0.1)
            yield ask
        finally:
            process.kill()
            process.wait()

    return start
