"""`generate` on the stock loop and on the kernel, against one plain forward pass a token."""

import copy
import threading

import pytest
import torch
from transformers import DynamicCache, GenerationConfig, StaticCache, TextIteratorStreamer, pipeline

from ruqlm_hf.models.generation import WindowedGenerationMixin, evaluating

CONTEXT = 12
GREEDY = {"do_sample": False, "eos_token_id": None}


@pytest.fixture(params=["stock", "kernel"])
def loop(request, monkeypatch):
    monkeypatch.delenv("RUQLM_KERNEL", raising=False)
    if request.param == "stock":
        monkeypatch.setattr(WindowedGenerationMixin, "fast_decoder", None)


@pytest.fixture
def model(tiny_model, arch):
    # Untied, or a random model would only repeat its last token.
    return tiny_model(arch, max_position_embeddings=CONTEXT, tie_word_embeddings=False)


@torch.no_grad()
def plain_greedy(model, row, new, stride=1):
    row, window = list(row), list(row)
    for _ in range(new):
        while len(window) > model.config.max_position_embeddings:
            del window[:stride]
        token = int(model(torch.tensor([window]), use_cache=False).logits[0, -1].argmax())
        row.append(token)
        window.append(token)
    return row


def prompt(length, seed=0):
    return torch.randint(6, 96, (1, length), generator=torch.Generator().manual_seed(seed))


def left_padded(*lengths):
    rows = [prompt(length, seed)[0].tolist() for seed, length in enumerate(lengths)]
    ids = torch.tensor([[0] * (max(lengths) - len(row)) + row for row in rows])
    return rows, {"input_ids": ids, "attention_mask": (ids != 0).long()}


def test_greedy_tokens_are_the_native_ones_far_past_the_context(golden, loop):
    expected = golden.expected["greedy"]
    assert torch.equal(golden.model.generate(expected[:, :8], max_new_tokens=64, **GREEDY), expected)


@pytest.mark.parametrize("stride", [1, 5, CONTEXT])
def test_each_padded_row_gets_its_own_window(model, loop, stride):
    rows, inputs = left_padded(2, 9, 15)
    output = model.generate(**inputs, max_new_tokens=16, window_stride=stride, **GREEDY)
    assert output[:, -16:].tolist() == [plain_greedy(model, row, 16, stride)[-16:] for row in rows]


@pytest.mark.parametrize(
    "options", [{"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 2}]
)
@pytest.mark.parametrize("lengths", [(3, 7), (5, 14)])
def test_the_kind_of_cache_changes_nothing(model, loop, options, lengths):
    rows, inputs = left_padded(*lengths)
    output = model.generate(**inputs, max_new_tokens=10, window_stride=3, **GREEDY, **options)
    assert output[:, -10:].tolist() == [plain_greedy(model, row, 10, 3)[-10:] for row in rows]


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.filterwarnings("ignore:.*past_key_values")
def test_generation_continues_from_a_returned_cache(model, loop, name, static):
    rows, inputs = left_padded(2, 4)
    ids, cache = inputs["input_ids"], StaticCache(model.config, CONTEXT) if static else DynamicCache()
    for new in (2, 3, 6, 4):  # inside the context, across its end, and past it
        mask = torch.ones_like(ids)
        mask[0, :2] = 0
        output = model.generate(
            ids, attention_mask=mask, max_new_tokens=new, return_dict_in_generate=True, **{name: cache}, **GREEDY
        )
        ids = output.sequences
        assert output.cache is cache
        assert cache.get_seq_length() == min(ids.shape[1] - 1, CONTEXT)
    assert ids[:, 4:].tolist() == [plain_greedy(model, row, 15)[-15:] for row in rows]


def test_a_given_cache_is_read_and_a_returned_one_serves_forward(model, loop):
    ids, other = prompt(6), prompt(4, seed=1)
    with torch.no_grad():
        cache = model(other).cache
    output = model.generate(ids, cache=cache, max_new_tokens=3, return_dict_in_generate=True, **GREEDY)
    expected = plain_greedy(model, [*other[0].tolist(), *ids[0, 4:].tolist()], 3)
    assert output.sequences[0, 6:].tolist() == expected[6:]
    with torch.no_grad():
        step = model(output.sequences[:, -1:], cache=output.cache).logits[0, -1]
        torch.testing.assert_close(step, model(torch.tensor([expected])).logits[0, -1], atol=1e-5, rtol=1e-5)


def test_only_new_tokens_may_follow_a_cache_inside_the_context(model, loop):
    ids = prompt(6)
    with torch.no_grad():
        cache = model(ids[:, :4]).cache
    output = model.generate(ids[:, 4:], attention_mask=torch.ones(1, 6), cache=cache, max_new_tokens=3, **GREEDY)
    assert output[0].tolist() == plain_greedy(model, ids[0].tolist(), 3)[4:]


def test_a_prompt_of_embeddings_is_windowed_too(model):
    embeds = model.get_input_embeddings()(ids := prompt(9))
    output = model.generate(inputs_embeds=embeds, max_new_tokens=9, window_stride=2, **GREEDY)
    assert output[0].tolist() == plain_greedy(model, ids[0].tolist(), 9, 2)[9:]


@pytest.mark.parametrize("stride", [1, 4])
def test_beam_scores_are_those_of_plain_passes_past_the_context(model, stride):
    rows, inputs = left_padded(5, 8)
    options = {"num_beams": 3, "length_penalty": 0.0, "return_dict_in_generate": True, "output_scores": True}
    output = model.generate(**inputs, max_new_tokens=10, window_stride=stride, **options, **GREEDY)
    for window, written, score in zip(rows, output.sequences[:, 8:].tolist(), output.sequences_scores, strict=True):
        expected = 0.0
        for token in written:
            del window[: stride * (len(window) > CONTEXT)]
            expected += model(torch.tensor([window])).logits[0, -1].log_softmax(-1)[token].item()
            window.append(token)
        assert score.item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("new", [6, 16])
@pytest.mark.parametrize("drafts", ["assistant", "short assistant", "lookup", "early exit"])
def test_drafts_never_change_the_greedy_text(tiny_model, model, loop, new, drafts):
    assistant = tiny_model("nanoslm", seed=1, max_position_embeddings=32 if drafts == "assistant" else 7)
    options = {"prompt_lookup_num_tokens": 3} if drafts == "lookup" else {"assistant_model": assistant}
    options = {"assistant_early_exit": 1} if drafts == "early exit" else options
    ids = prompt(3).repeat(1, 2)
    output = model.generate(ids, max_new_tokens=new, window_stride=1, **options, **GREEDY)
    assert output[0].tolist() == plain_greedy(model, ids[0].tolist(), new)


def test_rows_stop_at_their_own_end_and_are_padded(model, loop):
    rows, inputs = left_padded(3, 3)
    free = [plain_greedy(model, row, 8)[3:] for row in rows]
    ends = [free[0][1], free[1][5]]
    cut = [row[: 1 + min(index for index, token in enumerate(row) if token in ends)] for row in free]
    output = model.generate(**inputs, max_new_tokens=8, do_sample=False, eos_token_id=ends, pad_token_id=5)
    assert output[:, 3:].tolist() == [row + [5] * (max(map(len, cut)) - len(row)) for row in cut]


def test_sampled_sequences_differ_and_repeat_under_a_seed(model, loop):
    def draw(seed):
        torch.manual_seed(seed)
        return model.generate(prompt(3), max_new_tokens=14, num_return_sequences=4, eos_token_id=None)

    first = draw(1)
    assert len(set(map(tuple, first.tolist()))) == 4
    assert torch.equal(first, draw(1))
    assert not torch.equal(first, draw(2))


@pytest.mark.parametrize("zero", [{"temperature": 0}, {"generation_config": GenerationConfig(temperature=0.0)}])
def test_temperature_zero_is_greedy(model, loop, zero):
    output = model.generate(prompt(3), max_new_tokens=6, eos_token_id=None, **zero)
    assert output[0].tolist() == plain_greedy(model, prompt(3)[0].tolist(), 6)


def test_dropout_is_off_and_each_module_gets_its_mode_back(tiny_model, arch, loop):
    model = tiny_model(arch, dropout=0.5, tie_word_embeddings=False)
    expected = plain_greedy(model, prompt(3)[0].tolist(), 8)
    model.train().model.layers[0].eval()
    modes = [module.training for module in model.modules()]
    assert model.generate(prompt(3), max_new_tokens=8, **GREEDY)[0].tolist() == expected
    with pytest.raises(ValueError, match="no_such"):
        model.generate(prompt(3), no_such=1)
    assert [module.training for module in model.modules()] == modes


def test_training_mode_returns_only_after_the_last_of_overlapping_calls(model):
    first, second = evaluating(model.train()), evaluating(model)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert not model.training
    second.__exit__(None, None, None)
    assert model.training


def test_the_cache_is_used_though_trainer_turned_it_off(model):
    model.config.use_cache = model.generation_config.use_cache = False
    widths = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    model.generate(prompt(3), max_new_tokens=3, **GREEDY)
    model.generate(prompt(3), max_new_tokens=3, use_cache=False, **GREEDY)
    assert widths == [3, 1, 1, 3, 4, 5]


def test_a_stride_costs_a_full_pass_only_when_the_window_moves(model):
    widths = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    model.generation_config.window_stride = 3
    model.generate(prompt(CONTEXT), max_new_tokens=6, **GREEDY)
    assert widths == [12, 10, 1, 1, 10, 1]


@pytest.mark.parametrize("stride", [0, -1, CONTEXT + 1, 1.5])
def test_an_impossible_stride_is_refused(model, stride):
    with pytest.raises(ValueError, match="window_stride"):
        model.generate(prompt(3), max_new_tokens=1, window_stride=stride)


def test_int8_is_refused_by_name_without_the_kernel(model, monkeypatch):
    with pytest.raises(ValueError, match="int8"):
        model.generate(prompt(3), max_new_tokens=1, num_beams=2, int8=True)
    monkeypatch.setattr(WindowedGenerationMixin, "fast_decoder", None)
    with pytest.raises(ValueError, match="int8"):
        model.generate(prompt(3), max_new_tokens=1, int8=True)


@pytest.fixture
def writer(tiny_model, tokenizer, arch):
    return tiny_model(arch, vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, tie_word_embeddings=False)


def test_streamers_and_stop_strings(writer, tokenizer, loop):
    ids = tokenizer("كان", return_tensors="pt").input_ids
    written = plain_greedy(writer, ids[0].tolist(), 16)
    streamer = TextIteratorStreamer(tokenizer)
    options = {"max_new_tokens": 16, **GREEDY}
    thread = threading.Thread(target=writer.generate, args=(ids,), kwargs={"streamer": streamer, **options})
    thread.start()
    assert "".join(streamer) == tokenizer.decode(written)
    thread.join()

    stop = next(word for token in written[5:] if len(word := tokenizer.decode(token).strip()) > 2 and word.isalpha())
    length = next(n for n in range(ids.shape[1] + 1, 99) if stop in tokenizer.decode(written[:n]))
    assert writer.generate(ids, stop_strings=stop, tokenizer=tokenizer, **options)[0].tolist() == written[:length]


def test_pipeline_takes_prompts_batches_and_chats(writer, tokenizer, loop):
    def expected(ids):
        return tokenizer.decode(plain_greedy(writer, ids, 12, 2)[-12:], skip_special_tokens=True)

    pipe = pipeline("text-generation", writer, tokenizer=copy.deepcopy(tokenizer), device="cpu")
    options = {"max_new_tokens": 12, "window_stride": 2, **GREEDY}
    texts = ["كان", "في يوم من الأيام"]
    results = pipe(texts, batch_size=2, return_full_text=False, **options)
    assert [result[0]["generated_text"] for result in results] == [expected(tokenizer.encode(text)) for text in texts]
    chat = [{"role": "user", "content": "كان"}]
    answer = expected(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
    assert pipe(chat, **options)[0]["generated_text"] == [*chat, {"role": "assistant", "content": answer}]
