"""What the tests of other libraries' trainers share."""

import datasets
import huggingface_hub
import pytest


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """TRL reports each trainer that it builds."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.fixture
def settings(tmp_path):
    """Arguments for a short, quiet run in fp32, whose SGD step moves each weight by minus its gradient."""
    run = dict(output_dir=str(tmp_path / "run"), use_cpu=True, bf16=False, disable_tqdm=True, save_strategy="no")
    step = dict(optim="sgd", learning_rate=1.0, lr_scheduler_type="constant", max_grad_norm=0, max_steps=1)
    return run | step | dict(logging_steps=1, per_device_train_batch_size=4)


@pytest.fixture
def model(arch, tiny_model, tokenizer):
    return tiny_model(arch, vocab_size=len(tokenizer), max_position_embeddings=64)
