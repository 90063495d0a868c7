"""Fixtures that the whole suite shares."""

import gc
import json
import os
from pathlib import Path
from types import SimpleNamespace

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the suite runs a process a core
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from safetensors.torch import load_file

import ruqlm_hf
from ruqlm_cli.main import run

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

GOLDEN = Path(__file__).parent / "golden"
GOLDEN_ARGS = json.loads((GOLDEN / "args.json").read_text())


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RUQLM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _quick_collections():
    """Each run of Trainer collects garbage, and would spend most of its time on the imported libraries' objects."""
    gc.freeze()


@pytest.fixture(params=list(GOLDEN_ARGS))
def golden(request):
    """A native checkpoint as one of our models, with what the native code computed from it."""
    from ruqlm_hf.convert.native import from_native

    name = request.param
    model = from_native(torch.load(GOLDEN / f"{name}.pt", weights_only=True), GOLDEN_ARGS[name]).eval()
    expected = load_file(GOLDEN / f"{name}.expected.safetensors")
    return SimpleNamespace(name=name, args=GOLDEN_ARGS[name], model=model, expected=expected)


@pytest.fixture(scope="session")
def tiny_model():
    """Builds a small model with weights at a trained scale: fresh ones would hide most faults."""

    def build(arch, head="ForCausalLM", seed=0, **config):
        prefix = {"ruqlm": "RuqLM", "nanoslm": "NanoSLM"}[arch]
        shape = dict(vocab_size=96, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=48)
        config = shape | dict(max_position_embeddings=32, dropout=0.0) | config
        torch.manual_seed(seed)
        model = getattr(ruqlm_hf, prefix + head)(getattr(ruqlm_hf, f"{prefix}Config")(**config))
        with torch.no_grad():
            for name, weight in model.named_parameters():
                if weight.ndim == 1:
                    weight += 0.3 * torch.randn_like(weight)
                else:
                    weight.copy_(torch.randn_like(weight) * weight.shape[1] ** -0.5 * (0.7 if "embed" in name else 1.5))
        return model.eval()

    return build


@pytest.fixture(params=["ruqlm", "nanoslm"])
def arch(request):
    return request.param


@pytest.fixture(scope="session")
def tokenizer():
    from ruqlm_hf.data.stories import sample_stories
    from ruqlm_hf.data.tokenizer import train_tokenizer

    return train_tokenizer(sample_stories(200), vocab_size=512)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, _private_cache):
    """The folder of a small model that has learned the sample stories. The suite's processes train it once."""
    from ruqlm_hf.data.corpus import Corpus
    from ruqlm_hf.data.stories import sample_stories

    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "trained"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "config.json").exists():
            corpus = Corpus.from_texts(sample_stories(1500))
            ruqlm_hf.train_model(corpus, folder, preset="ruq-0.7m", tokens=200_000, context=160, progress=False)
    return folder


@pytest.fixture
def cli(capsys):
    """Runs a `ruqlm` command line in this process."""

    def call(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return call
