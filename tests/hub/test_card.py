"""The model card, as a Markdown reader and the Hub's client see it."""

import html
import re

import pytest
from huggingface_hub import ModelCard
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from tokenizers import processors
from transformers import AutoTokenizer

from ruqlm_hf import preset
from ruqlm_hf.hub.card import card_for_repository, write_card

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKS = ["`", "```", "*", "_", "|", "\\", "#", "~~", "\n", "\n\n", "\n---\n", " ", "$$", "&amp;", "قصة", "a"]
LINKS = ["<script>", "</blockquote>", "<!--", "![a](b)", "[a]: b", "<http://a.b>", 'source = "."']


def card(folder, config="ruq-5m", **options):
    write_card(folder, preset(config), **options)
    return ModelCard.load(folder / "README.md")


def test_the_card_has_metadata_the_shape_and_the_scores(tmp_path):
    (tmp_path / "loss.png").touch()
    scores = dict(loss=2.0, perplexity=7.389, bits_per_byte=0.51234, tokens=12_345, documents=3)
    found = card(tmp_path, name="حكايات", scores=scores, training={"Tokens": 20_000_000}, base_model="owner/base")
    assert found.data.to_dict() == {
        "base_model": "owner/base",
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["ruqlm", "small-language-model"],
    }
    rows = ["Parameters | 5,310,720", "Width | 256", "Perplexity | 7.39", "Bits per byte | 0.5123"]
    for part in ["# حكايات\n", "(loss.png)", "Tokens scored | 12,345", "Tokens | 20,000,000", *rows]:
        assert part in found.text


def test_a_card_claims_nothing_that_it_was_not_given(tmp_path):
    found = card(tmp_path, "nano-1m", base_model=str(tmp_path / "base"))
    assert found.data.to_dict().keys() == {"library_name", "pipeline_tag", "tags"}
    assert re.findall("^## (.*)", found.text, re.MULTILINE) == ["Use", "Shape", "Limits"]
    assert "1,345,792" in found.text and str(tmp_path) not in found.content and "synthetic" not in found.text


def test_a_model_of_the_sample_stories_says_that_they_are_synthetic(tmp_path):
    assert "synthetic Arabic stories" in card(tmp_path, synthetic=True).text


def test_the_snippet_runs_with_a_tokenizer_that_adds_no_start_token(save, monkeypatch):
    monkeypatch.chdir(save()[1])
    tokenizer = AutoTokenizer.from_pretrained(".")
    tokenizer.backend_tokenizer.post_processor, tokenizer.bos_token = processors.ByteLevel(), None
    tokenizer.save_pretrained(".")
    assert AutoTokenizer.from_pretrained(".")("").input_ids == []
    snippet = re.search("```python\n(.*?)```", ModelCard.load("README.md").text, re.DOTALL)[1]
    exec(snippet.replace("trust_remote_code=True", "trust_remote_code=False"), names := {})
    assert names["output"][0, 0] == tokenizer.eos_token_id and names["output"].shape[1] > 1


@given(st.lists(st.sampled_from(MARKS + LINKS), max_size=8).map(lambda parts: f"x{''.join(parts)}x"))
@example("".join(MARKS + LINKS))
@example("a\\|b #")
def test_a_users_text_stays_text(tmp_path_factory, text):
    def page(text):
        found = card(tmp_path_factory.getbasetemp(), name=text, sample=text, training={text: text})
        return found.data.to_dict(), MARKDOWN.render(found.text)

    (metadata, shown), (plain_metadata, plain) = page(text), page("x")
    assert metadata == plain_metadata
    assert re.findall("<[^>]*>", shown.replace("<br>", "")) == re.findall("<[^>]*>", plain)
    assert html.unescape(re.search("<h1>(.*)</h1>", shown)[1]) == " ".join(text.split())
    assert html.unescape(shown).count(f"<td>{' '.join(text.split())}</td>") == 2
    assert html.unescape(re.search('"auto">(.*)</blockquote>', shown)[1].replace("<br>", "\n")) == text.strip()


@pytest.mark.parametrize(("name", "title"), [("my_run", "# tales"), ("My tales", "# My tales")])
def test_a_published_card_loads_the_repository_and_keeps_a_chosen_title(tmp_path, name, title):
    published = card_for_repository(card(tmp_path, name=name).content, "my_run", "owner/tales")
    assert {title, 'source = "owner/tales"'} <= set(published.splitlines())
    assert "this folder" not in published
