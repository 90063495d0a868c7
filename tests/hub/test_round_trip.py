"""Push in each of three ways, then load by the repository's name in a process that lacks this package."""

import torch
from transformers import Trainer, TrainingArguments

from ruqlm_hf import push_model
from tests.clean_process import run_clean

IDS = torch.tensor([[1, 40, 41, 42]])
SCRIPT = """
import contextlib, os, re, torch, transformers
from huggingface_hub import ModelCard

def logits(name, head):
    transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=True)
    model = getattr(transformers, "AutoModel" + head).from_pretrained(name, trust_remote_code=True)
    return model(torch.tensor({ids})).logits

def run_snippet(card):
    torch.manual_seed(0)
    exec(re.search("```python\\n(.*?)```", ModelCard.load(card).text, re.DOTALL)[1], names := {{}})
    return names["output"].tolist()

found = {{name: logits(name, head) for name, head in {heads}.items()}}
written = [run_snippet("owner/ruqlm"), run_snippet("owner/nanoslm")]
with contextlib.chdir("ruqlm"):
    written.append(run_snippet("README.md"))
torch.save((found, written), "found.pt")
"""


def test_every_push_loads_by_name_and_each_cards_snippet_runs(hub, save, tokenizer, tmp_path):
    heads, expected = {}, {}

    def expect(name, model, head="ForCausalLM"):
        heads[name], expected[name] = head, model.eval()(IDS).logits

    for arch in ("ruqlm", "nanoslm"):
        model, folder = save(arch, name=arch, chat=arch == "nanoslm")
        push_model(folder, f"owner/{arch}")
        expect(f"owner/{arch}", model)

        classifier, _ = save(arch, "ForTokenClassification", name=f"{arch}-tags")
        classifier.push_to_hub(f"owner/{arch}-tags", private=True)
        tokenizer.push_to_hub(f"owner/{arch}-tags")
        expect(f"owner/{arch}-tags", classifier, "ForTokenClassification")

        settings = dict(max_steps=1, save_steps=1, learning_rate=0.01, use_cpu=True, disable_tqdm=True)
        arguments = TrainingArguments(str(tmp_path / f"{arch}-run"), push_to_hub=True, **settings)
        trainer = Trainer(model, arguments, None, [{"input_ids": IDS[0], "labels": IDS[0]}], None, tokenizer)
        trainer.train()
        message, files = hub.models[f"owner/{arch}-run"].commits[0]
        assert message == "Training in progress, step 1"
        hub.seed(f"owner/{arch}-midway", files)
        trainer.push_to_hub()
        expect(f"owner/{arch}-midway", model)
        expect(f"owner/{arch}-run", model)

    printed = run_clean(SCRIPT.format(ids=IDS.tolist(), heads=heads), tmp_path)
    found, (plain, chat, local) = torch.load(tmp_path / "found.pt")
    torch.testing.assert_close(found, expected)
    assert plain == local and plain[0][0] == tokenizer.bos_token_id
    question, answer = tokenizer.decode(chat[0]).split("<|assistant|>", 1)
    assert question == "<s><|user|>مرحبا" and answer
    assert tokenizer.decode(plain[0], skip_special_tokens=True).split()[0] in printed
