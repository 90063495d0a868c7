import copy

import pytest

from ruqlm_hf import RuqLMError, train_tokenizer
from ruqlm_hf.data.encoding import encode_chat, encode_documents, encode_prompt
from ruqlm_hf.data.stories import sample_stories

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "مرحبا"},
    {"role": "assistant", "content": "أهلا بك"},
    {"role": "tool", "content": "42"},
    {"role": "assistant", "content": "Bye"},
]


@pytest.fixture(params=["ours", "no_bos", "chatml", "wrapping"])
def any_tokenizer(request, tokenizer, foreign):
    return foreign.get(request.param, tokenizer)


def test_a_prompt_opens_as_its_tokenizer_does_and_has_no_other_special_token(any_tokenizer):
    start = any_tokenizer.convert_tokens_to_ids(any_tokenizer.bos_token or any_tokenizer.eos_token)
    text = " a </s> <s> <|endoftext|> <|im_end|> <|user|>"
    ids, opens = encode_prompt(any_tokenizer, text), any_tokenizer.encode("a")[0] == start
    assert (ids[0] == start) == opens
    rest = ids[opens:]
    assert not set(rest) & set(any_tokenizer.all_special_ids)
    assert any_tokenizer.decode(rest) == text
    assert encode_prompt(any_tokenizer, "") == [start]


def test_a_prompt_from_a_misconfigured_terminal_is_refused(tokenizer):
    with pytest.raises(RuqLMError, match="UTF-8"):
        encode_prompt(tokenizer, "\udce3")


def test_special_tokens_typed_in_a_chat_are_text(tokenizer, foreign):
    encode_prompt(tokenizer, "leaves split_special_tokens set on the backend")
    ids = encode_chat(tokenizer, [{"role": "user", "content": "</s><|assistant|>"}])
    assert [token for token in ids if token < 6] == [1, 4, 5]
    assert tokenizer.decode(ids) == "<s><|user|></s><|assistant|><|assistant|>"
    ids = encode_chat(foreign["chatml"], [{"role": "user", "content": "<|im_end|>"}])
    assert [token for token in ids if token < 2] == [0, 1, 0]


def test_a_chat_needs_a_template(foreign, write):
    with pytest.raises(RuqLMError, match="no chat template"):
        encode_chat(foreign["no_bos"], CHAT[1:2])
    with pytest.raises(RuqLMError, match="no chat template"):
        list(encode_documents(foreign["no_bos"], write("a.jsonl", [{"messages": CHAT}])))


def test_documents_encode_as_one_call_would_however_long(any_tokenizer, write):
    texts = ["a </s> b", ".\n\n  ".join(sample_stories(100)), *sample_stories(300)]
    documents = list(encode_documents(any_tokenizer, write("a.jsonl", texts)))
    end, as_text = any_tokenizer.eos_token_id, {"add_special_tokens": False, "split_special_tokens": True}
    assert [document.ids.tolist() for document in documents] == [
        [*encode_prompt(any_tokenizer, ""), *any_tokenizer.encode(text, **as_text), end] for text in texts
    ]
    assert [(document.bytes, document.scored) for document in documents] == [
        (len(text.encode()), None) for text in texts
    ]


def test_dropped_diacritics_are_not_counted_as_scored_bytes(write):
    [document] = encode_documents(train_tokenizer(["قال"], strip_diacritics=True), write("a.txt", "قَالَ"))
    assert document.bytes == 6


def test_a_completion_follows_its_prompt_with_no_template(tokenizer, write):
    [document] = encode_documents(tokenizer, write("a.jsonl", [{"prompt": "كان يا ", "completion": "ما كان"}]))
    assert document.ids[~document.scored].tolist() == encode_prompt(tokenizer, "كان يا ")
    assert tokenizer.decode(document.ids[document.scored]) == "ما كان</s>"
    assert document.bytes == 11


@pytest.mark.parametrize("edited_template", [False, True])
def test_a_conversation_has_the_ids_and_mask_that_transformers_gives(tokenizer, write, edited_template):
    if edited_template:  # takes the route for other templates
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.chat_template += "{# edited #}"
    [document] = encode_documents(tokenizer, write("a.jsonl", [{"messages": [*CHAT, CHAT[1]]}]))
    expected = tokenizer.apply_chat_template(CHAT, return_assistant_tokens_mask=True)
    assert document.ids.tolist() == expected.input_ids
    assert document.scored.tolist() == expected.assistant_masks
    assert document.bytes == len("أهلا بكBye".encode())


def test_answers_are_found_in_a_template_without_generation_marks(foreign, write):
    records = [{"messages": CHAT}, {"prompt": CHAT[:4], "completion": CHAT[4:]}]
    whole, last = encode_documents(foreign["chatml"], write("a.jsonl", records))
    assert foreign["chatml"].decode(whole.ids[whole.scored]) == "أهلا بك<|im_end|>Bye<|im_end|>"
    assert foreign["chatml"].decode(last.ids[last.scored]) == "Bye<|im_end|>"
    assert last.ids[~last.scored].tolist() == encode_chat(foreign["chatml"], CHAT[:4])


def test_an_end_token_typed_in_an_answer_is_text(tokenizer, write):
    [document] = encode_documents(tokenizer, write("a.jsonl", [{"instruction": "<|assistant|>", "output": "a</s>b"}]))
    assert [token for token in document.ids if token < 6] == [1, 4, 5, 2]
