"""Files written on the spot, and tokenizers built the way other projects build theirs."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from ruqlm_hf.data.stories import sample_stories
from tests.hub_standin import hub  # noqa: F401

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text, or a list of records as JSONL."""

    def save(name, content, encoding="utf-8"):
        if isinstance(content, list):
            content = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return save


@pytest.fixture(scope="session")
def foreign():
    """By name: `no_bos` (only an EOS), `chatml` (its own chat template) and `wrapping` (adds `<s>` and `</s>`)."""

    def build(specials, prefix_space=False, template=None, **settings):
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=400, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator(sample_stories(20), trainer)
        if template:
            ids = [(token, index) for index, token in enumerate(specials)]
            backend.post_processor = processors.TemplateProcessing(single=template, special_tokens=ids)
            backend.enable_truncation(8)
        return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)

    turn = ["<|im_start|>", "<|im_end|>"]
    return {
        "no_bos": build(["<|endoftext|>"], eos_token="<|endoftext|>"),
        "chatml": build(turn, bos_token=turn[0], eos_token=turn[1], chat_template=CHATML),
        "wrapping": build(["<s>", "</s>"], True, "<s> $A </s>", bos_token="<s>", eos_token="</s>"),
    }
