"""The kernel's choice of tokens, held to transformers' own processors."""

import math

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper

from ruqlm_hf import RuqLMError

SCORES = {"return_dict_in_generate": True, "output_scores": True}
SETTINGS = [
    {"temperature": 1.0, "top_k": 0},
    {"temperature": 0.5, "top_k": 7},
    {"temperature": 1.7, "top_k": 0, "top_p": 0.3},
    {"top_k": 0, "min_p": 0.2},
    {"top_k": 300},
    {"top_k": 20, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 3.0},
    {"top_k": 5, "repetition_penalty": 0.3},
    {"top_k": 10, "typical_p": 0.5, "no_repeat_ngram_size": 1},
    {"top_p": 0.0},
]


@pytest.fixture(scope="module")
def wide(tiny_model):
    return tiny_model("ruqlm", vocab_size=501, num_hidden_layers=1, tie_word_embeddings=False)


def fixed(logits):
    return [lambda written, scores: torch.tensor(logits).expand_as(scores)]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_draws_follow_the_stock_distribution(wide, kernel, stock, settings):
    prompt = torch.tensor([[9]])
    prompt = torch.cat([wide(prompt).logits[:, -1].topk(2).indices, prompt], 1)
    options = {"max_new_tokens": 1, "do_sample": True, **settings}
    expected = stock(wide, prompt, **options, **SCORES).scores[0][0].softmax(-1)
    torch.manual_seed(0)
    counts = kernel(wide, prompt, num_return_sequences=4000, **options)[:, -1].bincount(minlength=501)
    assert not counts[expected == 0].any()
    assert counts[expected > 0.005].all()
    # Kolmogorov-Smirnov at the 0.1% level, from the likeliest token down, where a wrong temperature shows most.
    order = expected.argsort(descending=True)
    assert (counts / 4000 - expected)[order].cumsum(0).abs().max() < 1.95 / math.sqrt(4000)


@pytest.mark.parametrize(
    "settings", [*SETTINGS, {"top_k": 3, "min_new_tokens": 15, "eos_token_id": [*range(200)]}], ids=str
)
def test_a_seed_gives_the_same_text_when_transformers_applies_the_processors(wide, kernel, ids, settings):
    mask = torch.ones(6, 5)
    mask[1, :3] = 0
    options = {"attention_mask": mask, "max_new_tokens": 20, "do_sample": True, **settings}
    torch.manual_seed(0)
    expected = kernel(wide, ids(6, 5), **options, **SCORES).sequences
    torch.manual_seed(0)
    assert torch.equal(kernel(wide, ids(6, 5), **options), expected)


def test_greedy_is_exact_where_int8_cannot_tell_the_tokens_apart(tiny_model, kernel, stock, ids):
    model = tiny_model("ruqlm", vocab_size=501, tie_word_embeddings=False)
    model.lm_head.weight.data = model.lm_head.weight.data[:1] + 0.004 * model.lm_head.weight.data
    expected = stock(model, ids(2, 3), max_new_tokens=16)
    assert torch.equal(kernel(model, ids(2, 3), max_new_tokens=16), expected)
    assert not torch.equal(kernel(model, ids(2, 3), max_new_tokens=16, int8=True), expected)


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_k": 0, "top_p": 0.6}, {"do_sample": False}], ids=str)
def test_ties_are_settled_as_in_transformers(tiny_model, kernel, stock, settings):
    model = tiny_model("ruqlm", vocab_size=8)
    options = {"max_new_tokens": 1, "do_sample": True, "temperature": 1.0, **settings}
    options["logits_processor"] = fixed([0.0, 1, 1, -1, 1, 1, 1, 1])
    torch.manual_seed(0)
    drawn, expected = (run(model, torch.full((300, 1), 3), **options)[:, 1].unique() for run in (kernel, stock))
    assert torch.equal(drawn, expected)


@pytest.mark.parametrize("top_k", [0, 2])
@pytest.mark.parametrize("logits", [[math.nan, 0, 0, 1], [math.inf, 0, 0, 1], [-math.inf] * 4], ids=str)
def test_logits_that_give_no_distribution_are_an_error(tiny_model, kernel, logits, top_k):
    with pytest.raises(RuqLMError, match="no token can be drawn"):
        model = tiny_model("ruqlm", vocab_size=4)
        kernel(
            model, torch.tensor([[3]]), max_new_tokens=1, do_sample=True, top_k=top_k, logits_processor=fixed(logits)
        )


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("name", ["lm_head", "model.layers.0.mlp.up_proj"])
def test_a_nan_weight_is_not_rounded_away(model, kernel, ids, name, int8):
    model.get_submodule(name).weight.data[7, 3] = math.nan
    with pytest.raises(RuqLMError, match="NaN"):
        kernel(model, ids(1, 3), max_new_tokens=9, do_sample=True, top_k=2, int8=int8)


def test_a_tiny_temperature_is_greedy(model, kernel, stock, ids):
    drawn = kernel(model, ids(1, 3), max_new_tokens=9, do_sample=True, temperature=1e-300)
    assert torch.equal(drawn, stock(model, ids(1, 3), max_new_tokens=9))


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[11], [12, 13]]},
        {"repetition_penalty": 2.0, "min_length": 9, "eos_token_id": [*range(40, 200)]},
        {"logits_processor": [TopKLogitsWarper(3, filter_value=9.0), TemperatureLogitsWarper(2.0)]},
        {"prefix_allowed_tokens_fn": lambda row, written: [row + 4, len(written)]},
        {"stopping_criteria": [lambda written, scores: written[:, -1] % 3 == 0]},
        {"stopping_criteria": [lambda written, scores: written[:, -1] % 3 == 0], "eos_token_id": 2},
        {"guidance_scale": 1.5},
    ],
    ids=range(7),
)
def test_other_processors_and_criteria_run_on_the_fast_step(model, kernel, stock, ids, options):
    prompt = ids(1 if "guidance_scale" in options else 3, 4)
    expected = stock(model, prompt, max_new_tokens=12, **options, **SCORES)
    assert torch.equal(kernel(model, prompt, max_new_tokens=12, **options), expected.sequences)
    scores = kernel(model, prompt, max_new_tokens=12, **options, **SCORES).scores
    torch.testing.assert_close(scores, expected.scores, atol=1e-4, rtol=0)
