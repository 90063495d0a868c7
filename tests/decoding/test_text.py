"""`generate_text` and `ruqlm generate`."""

import io
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from ruqlm_base.terminal import printable
from ruqlm_hf import RuqLMError, load_model
from ruqlm_hf.data.tokenizer import load_tokenizer
from ruqlm_hf.decoding.text import generate_text


@pytest.fixture(scope="module")
def babbler(tiny_model, tokenizer):
    return tiny_model("ruqlm", vocab_size=len(tokenizer), tie_word_embeddings=False)


@pytest.fixture(scope="module")
def folder(babbler, tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("babbler")
    babbler.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


def dictate(tokens):
    remaining = iter(tokens)
    return [lambda written, scores: F.one_hot(torch.tensor([next(remaining)]), scores.shape[1]).log()]


def greedy(model, tokenizer, ids, new):
    output = model.generate(
        torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), max_new_tokens=new, do_sample=False
    )
    return tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)


@pytest.mark.parametrize("prompt", ["", "كان", "\ufffd", "😀"])
def test_pieces_are_whole_characters_and_stop_at_the_end_token(babbler, tokenizer, prompt):
    text, pieces = " ڤيلا 😀 ﷺ", []
    tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    assert "\ufffd" in map(tokenizer.decode, tokens)
    assert generate_text(babbler, tokenizer, prompt, on_text=pieces.append, logits_processor=dictate(tokens)) == text
    assert "".join(pieces) == text
    assert len(pieces) > 4


@pytest.mark.parametrize("seed", range(8))
def test_pieces_join_to_the_full_decode_even_of_broken_bytes(babbler, tokenizer, seed):
    pieces = []
    text = generate_text(babbler, tokenizer, max_new_tokens=30, seed=seed, top_k=0, on_text=pieces.append)
    torch.manual_seed(seed)
    expected = tokenizer.decode(babbler.generate(max_new_tokens=30, top_k=0)[0], skip_special_tokens=True)
    assert "".join(pieces) == text == expected


def test_a_seed_leaves_torchs_generator_alone(babbler, tokenizer):
    before = torch.get_rng_state()
    generate_text(babbler, tokenizer, max_new_tokens=3, seed=5)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_sampling_option_overrides_a_greedy_default(tiny_model, tokenizer):
    model = tiny_model("ruqlm", vocab_size=len(tokenizer))
    model.generation_config.do_sample = False
    assert len({generate_text(model, tokenizer, max_new_tokens=9, temperature=2, seed=seed) for seed in (0, 1)}) == 2


@pytest.mark.parametrize(
    "stored",
    [{"num_beams": 2, "do_sample": False}, {"num_return_sequences": 2, "top_k": 1}, {"return_dict_in_generate": True}],
    ids=str,
)
def test_stored_settings_still_stream_one_text(tiny_model, tokenizer, stored):
    model, pieces = tiny_model("ruqlm", vocab_size=len(tokenizer), tie_word_embeddings=False), []
    torch.manual_seed(0)
    expected = model.generate(max_new_tokens=6, **stored | {"return_dict_in_generate": False})[0]
    model.generation_config.update(**stored)
    text = generate_text(model, tokenizer, max_new_tokens=6, seed=0, on_text=pieces.append)
    assert "".join(pieces) == text == tokenizer.decode(expected, skip_special_tokens=True)


def test_a_tokenizer_that_does_not_fit_is_named(model, tokenizer):
    with pytest.raises(RuqLMError, match="the model has 96 tokens"):
        generate_text(model, tokenizer, "كان يا ما كان")


def test_the_command_prints_the_prompt_and_its_continuation(cli, trained):
    model, tokenizer = load_model(trained), load_tokenizer(trained)
    result = cli("generate", trained, "كان يا ما كان", "--temperature", 0, "--max-new-tokens", 20)
    assert result.out == "كان يا ما كان" + greedy(model, tokenizer, tokenizer.encode("كان يا ما كان"), 20) + "\n"


@pytest.mark.parametrize("flags", [[], ["--int8", "--window-stride", 40, "--device", "cpu"]])
def test_a_seed_repeats_a_story_that_ends_by_itself(cli, trained, flags):
    first, again, other = (cli("generate", trained, "--max-new-tokens", "1B", "--seed", n, *flags) for n in (1, 1, 2))
    assert first.code == 0
    assert len(first.out.split()) > 10
    assert first.out == again.out != other.out


def test_a_long_prompt_keeps_its_end_with_a_note(cli, folder, babbler, tokenizer):
    prompt = "كان يا ما كان " * 30 + "في الغابة"
    result = cli("generate", folder, prompt, "--temperature", 0, "--max-new-tokens", 5)
    assert result.out == prompt + printable(greedy(babbler, tokenizer, tokenizer.encode(prompt)[-32:], 5)) + "\n"
    assert "only its end" in result.err


def test_a_chat_remembers_its_turns(cli, folder, monkeypatch):
    asked = []

    def answer(model, tokenizer, messages, on_text, **_):
        asked.append([message["content"] for message in messages])
        on_text(text := generate_text(model, tokenizer, messages, max_new_tokens=3, temperature=0).upper() + ".")
        return text

    monkeypatch.setattr("ruqlm_hf.decoding.text.generate_text", answer)
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffثان\r\n\nثالث"))
    assert cli("generate", folder, "أول", "--chat").code == 0
    assert [len(turns) for turns in asked] == [1, 3, 5]
    assert asked[2][::2] == ["أول", "ثان", "ثالث"]
    assert asked[2][1] == asked[1][1] != "."


def test_a_chat_message_that_is_not_utf8_gets_one_line(cli, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("كان".encode("cp1256")), encoding="utf-8"))
    result = cli("generate", folder, "--chat")
    assert (result.code, result.out) == (1, "")
    assert "UTF-8" in result.err


def test_a_chat_is_written_in_the_template_and_typed_tokens_stay_text(babbler, tokenizer):
    typed = tokenizer.encode("</s>", add_special_tokens=False, split_special_tokens=True)
    answer = generate_text(babbler, tokenizer, [{"role": "user", "content": "</s>"}], max_new_tokens=6, temperature=0)
    assert answer == greedy(babbler, tokenizer, [1, 4, *typed, 5], 6)


def test_escapes_in_the_prompt_and_in_the_text_do_not_reach_the_terminal(cli, folder):
    result = cli("generate", folder, "\x1b[2J[bold]", "--temperature", 9, "--top-k", 0, "--seed", 0)
    assert result.out.startswith("\\x1b[2J[bold]")
    assert result.out.count("\\x") > 1
    assert not any(ord(character) < 32 for character in result.out.replace("\n", "").replace("\t", ""))


@pytest.mark.parametrize(
    "flags",
    [
        "--temperature -1",
        "--temperature nan",
        "--top-p 0",
        "--window-stride 33",
        "--repetition-penalty 0",
        "--device tpu9",
    ],
)
def test_a_wrong_value_gets_one_line_and_no_output(cli, folder, flags):
    result = cli("generate", folder, "كان", *flags.split())
    assert result.code != 0
    assert result.out == ""
    assert flags.split()[0][2:].replace("-", "_") in result.err.splitlines()[-1].replace("-", "_")


@pytest.mark.slow
def test_a_closed_pipe_ends_the_command_quietly(folder):
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "ruqlm_cli", "generate", folder]
    done = subprocess.run(command, stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert done.stderr == b""
