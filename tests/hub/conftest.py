import pytest

from ruqlm_hf.hub.card import write_card
from tests.hub_standin import hub  # noqa: F401


@pytest.fixture
def save(tiny_model, tokenizer, tmp_path):
    """Saves a model as training leaves it, and returns it with its folder."""

    def call(arch="ruqlm", head="ForCausalLM", name="demo", **card):
        model, folder = tiny_model(arch, head, vocab_size=len(tokenizer)), tmp_path / name
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        (folder / "loss.png").write_bytes(b"\x89PNG")
        write_card(folder, model.config, **card)
        return model, folder

    return call
