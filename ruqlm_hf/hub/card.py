"""Write a model's card: its metadata, shape, scores and a snippet that runs it."""

import html
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from ruqlm_base.sources import Source, is_hub_id
from ruqlm_base.terminal import printable

from ..models.configuration import DecoderConfig
from ..presets import count_parameters

CARD, PLOT = "README.md", "loss.png"

_LOCAL_SOURCE = 'source = "."  # the path of this folder'
_TRL_SOURCE = '"text-generation", model="None"'  # in the card that TRL writes for a run with no repository
_PARTS = {"ruqlm": "RMSNorm, rotary positions and SwiGLU", "nanoslm": "LayerNorm, learned positions and GELU"}
_SCORES = {
    "loss": ("Loss (nats a token)", ".4f"),
    "perplexity": ("Perplexity", ",.2f"),
    "bits_per_byte": ("Bits per byte", ".4f"),
    "tokens": ("Tokens scored", ",.0f"),
}
_SNIPPET = """\
```python
from transformers import AutoModelForCausalLM, AutoTokenizer

{source}
tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True)

{encode}
output = model.generate(**inputs, max_new_tokens=100)
print(tokenizer.decode({written}, skip_special_tokens=True))
```"""
_PLAIN = {
    "encode": 'prompt = ""  # give it a beginning, or let it choose one\n'
    "start = tokenizer.bos_token or tokenizer.eos_token\n"
    'inputs = tokenizer(start + prompt, add_special_tokens=False, return_tensors="pt")',
    "written": "output[0]",
}
_CHAT = {
    "encode": 'chat = [{"role": "user", "content": "مرحبا"}]\n'
    'inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")',
    "written": 'output[0, inputs["input_ids"].shape[1] :]',
}
# Markdown, HTML, table and maths marks, and what turns bare text into a link.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#$@]|:(?=//)|(?<=www)\.", re.IGNORECASE)


def write_card(
    folder: Source,
    config: DecoderConfig,
    *,
    name: str | None = None,
    scores: Mapping[str, float] | None = None,
    training: Mapping[str, Any] | None = None,
    sample: str | None = None,
    base_model: str | None = None,
    synthetic: bool = False,
    chat: bool = False,
) -> None:
    """Write `README.md` in a model's folder. It names no licence: that is the owner's to add.

    `name` is the title, by default the folder's name. `scores` are those on held-out text, and `training` maps labels
    to values. `synthetic` says that the model learned from the built-in sample stories.
    """
    folder = Path(folder)
    base_model = base_model if base_model and is_hub_id(base_model) else None
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=[config.model_type, "small-language-model", *["conversational"] * chat],
        language="ar" if synthetic else None,
        base_model=base_model,
    )
    blocks = [f"---\n{metadata.to_yaml()}\n---", _title(name or folder.resolve().name)]
    blocks += [_summary(config, base_model, synthetic), "## Use"]
    blocks += [
        "The model's code comes with its weights, and needs only `torch` and `transformers` 5.27. "
        "With the `ruqlm-hf` package, `import ruqlm_hf` takes the place of `trust_remote_code` and generates faster.",
        _SNIPPET.format(source=_LOCAL_SOURCE, **_CHAT if chat else _PLAIN),
    ]
    if sample:
        blocks += ["## Sample", _quotation(sample)]
    measured = {label: format(scores[key], form) for key, (label, form) in _SCORES.items() if scores and key in scores}
    if measured:
        blocks += ["## Scores", "Measured on held-out text. Only bits per byte can be compared between tokenizers."]
        blocks += [_table("Score", measured)]
    blocks += ["## Shape", _table("Part", _shape(config))]
    history = [_table("Setting", training)] if training else []
    if (folder / PLOT).is_file():
        history += [f"![Loss against training tokens]({PLOT})"]
    if history:
        blocks += ["## Training", *history]
    blocks += [
        "## Limits",
        "A model this small imitates its training text, and can quote it. It is no source of facts.",
    ]
    (folder / CARD).write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def card_for_repository(card: str, folder_name: str, repo: str) -> str:
    """A card as it is published: its snippet loads `repo`, and a title that only named the folder names that too."""
    card = card.replace(_LOCAL_SOURCE, f'source = "{repo}"', 1)
    card = card.replace(_TRL_SOURCE, f'"text-generation", model="{repo}", trust_remote_code=True', 1)
    title = re.compile(f"^{re.escape(_title(folder_name))}$", re.MULTILINE)
    return title.sub(lambda _: _title(repo.rpartition("/")[2]), card, count=1)


def _summary(config: DecoderConfig, base_model: str | None, synthetic: bool) -> str:
    text = (
        f"A {config.class_prefix} language model of {count_parameters(config):,} parameters: "
        f"a decoder with {_PARTS[config.model_type]}."
    )
    if base_model:
        text += f" It was fine-tuned from {_text(base_model)}."
    if synthetic:
        text += (
            " It learned from synthetic Arabic stories, filled in from templates. They are far more regular than real"
            " text, so its scores show only that training works."
        )
    return text


def _shape(config: DecoderConfig) -> dict[str, Any]:
    return {
        "Parameters": count_parameters(config),
        "Parameters without embeddings": count_parameters(config, embeddings=False),
        "Layers": config.num_hidden_layers,
        "Width": config.hidden_size,
        "Attention heads": config.num_attention_heads,
        "Key-value heads": config.num_key_value_heads,
        "Feed-forward width": config.intermediate_size,
        "Context, in tokens": config.max_position_embeddings,
        "Vocabulary": config.vocab_size,
        "Output head": "tied to the embedding" if config.tie_word_embeddings else "separate",
    }


def _title(name: str) -> str:
    return f"# {_text(name)}"


def _table(heading: str, rows: Mapping[str, Any]) -> str:
    cells = [(label, f"{value:,}" if type(value) is int else str(value)) for label, value in rows.items()]
    return "\n".join([f"| {heading} | Value |", "| --- | --- |", *(f"| {_text(a)} | {_text(b)} |" for a, b in cells)])


def _text(text: str) -> str:
    """One line of Markdown that shows `text` as it is."""
    return _MARKUP.sub(r"\\\g<0>", printable(" ".join(text.split())))


def _quotation(text: str) -> str:
    """One line of HTML: Markdown is not read inside it, and Arabic runs from the right."""
    lines = (html.escape(printable(line)).replace("$", "&#36;") for line in text.strip().splitlines())
    return f'<blockquote dir="auto">{"<br>".join(lines)}</blockquote>'
