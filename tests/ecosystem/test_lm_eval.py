"""lm-eval's `hf` model, on local tasks."""

import math

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset

pytestmark = pytest.mark.slow

ROWS = [
    {"text": "ذهب الولد إلى", "endings": ["الحديقة", "قطة صغيرة"], "answer": 0},
    {"text": "رأت البنت في الصباح", "endings": ["إلى", "عصفورا"], "answer": 1},
]


def task(name, output_type, metric, **fields):
    data = dict(custom_dataset=lambda **_: {"test": Dataset.from_list(ROWS)}, test_split="test")
    return dict(task=name, output_type=output_type, metric_list=[{"metric": metric}], **data, **fields)


def log_probability(model, ids, start):
    ids = torch.tensor(ids)
    return -F.cross_entropy(model(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="sum").item()


def test_choices_perplexity_and_generation_agree_with_the_model_itself(model, tokenizer, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    writing = dict(doc_to_target="text", generation_kwargs=dict(until=["\n\n"], max_gen_toks=6, do_sample=False))
    tasks = [
        task("choose", "multiple_choice", "acc", doc_to_text="text", doc_to_choice="endings", doc_to_target="answer"),
        task("write", "generate_until", "exact_match", doc_to_text="text", **writing),
    ]
    options = dict(device="cpu", batch_size=2, bootstrap_iters=0, task_manager=TaskManager(include_defaults=False))
    report = simple_evaluate("hf", {"pretrained": str(tmp_path)}, tasks, **options)
    # For perplexity, lm-eval puts <s> first itself, and would score the tokenizer's as a second one.
    read = task("read", "loglikelihood_rolling", "bits_per_byte", doc_to_text="", doc_to_target="text")
    rolling = simple_evaluate("hf", {"pretrained": str(tmp_path), "add_bos_token": False}, [read], **options)

    nats = 0
    for row, chose, wrote in zip(ROWS, report["samples"]["choose"], report["samples"]["write"], strict=True):
        prompt = tokenizer(row["text"]).input_ids
        whole = [tokenizer(f"{row['text']} {ending}").input_ids for ending in row["endings"]]
        expected = [log_probability(model, ids, len(prompt)) for ids in whole]
        assert [score for score, _ in chose["filtered_resps"]] == pytest.approx(expected, rel=1e-4)
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :]
        assert wrote["filtered_resps"] == [tokenizer.decode(tokens, skip_special_tokens=True)]
        nats -= log_probability(model, prompt, 1)
    size = sum(len(row["text"].encode()) for row in ROWS)
    assert rolling["results"]["read"]["bits_per_byte,none"] == pytest.approx(nats / size / math.log(2), rel=1e-4)
