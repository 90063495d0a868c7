"""A saved folder runs without this package. One clean process does all the loading, and the tests read its notes."""

import ast
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

import ruqlm_hf
from tests.clean_process import run_clean

ARCHS = ("ruqlm", "nanoslm")
HEADS = ("Model", "ForCausalLM", "ForSequenceClassification", "ForTokenClassification")
IDS = torch.tensor([[1, 40, 41, 42, 43, 44, 45, 46]])
GREEDY = dict(max_new_tokens=40, do_sample=False, eos_token_id=None)  # which passes the context of 32
SCRIPT = f"""
import torch, transformers
from transformers import AutoConfig, AutoModelForCausalLM
torch.set_grad_enabled(False)
ids, notes = torch.tensor({IDS.tolist()}), {{}}

def load(folder, head="ForCausalLM", **options):
    auto = getattr(transformers, "AutoModel" + head.removeprefix("Model"))
    return auto.from_pretrained(folder, trust_remote_code=True, **options)

def describe(model):
    return type(model).__module__.split(".")[0], type(model).__name__, model(ids)[0]

for arch in {ARCHS}:
    for head in {HEADS}:
        model = load(f"{{arch}}-{{head}}", head)
        model.save_pretrained(f"again/{{arch}}-{{head}}")
        notes[arch, head] = describe(model), describe(load(f"again/{{arch}}-{{head}}", head))
        notes[arch, head, "from another"] = describe(load(f"again/{{arch}}-Model", head))

    model, widths = load(f"{{arch}}-run/checkpoint-1"), []
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: widths.append(inputs[0].shape[1]))
    notes[arch, "generated"] = model.generate(ids, **{GREEDY}), list(widths), model(ids).cache is not None

try:
    model.generate(ids, max_new_tokens=1, int8=True)
except ValueError as error:
    notes["int8"] = str(error)
notes["edited"] = [load(name)(ids).logits for name in ("edited/other", "edited/ruqlm-ForCausalLM", "ruqlm-ForCausalLM")]
config = AutoConfig.from_pretrained("config-alone", trust_remote_code=True)
notes["config alone"] = AutoModelForCausalLM.from_config(config, trust_remote_code=True).num_parameters()

folder = "ruqlm-ForCausalLM"
remote = load(folder)
lift_ban()
import ruqlm_hf
ours = AutoModelForCausalLM.from_pretrained(folder)
notes["after the import"] = describe(ours), describe(load(folder)), describe(remote)
notes["crossed"] = [
    model(ids).logits
    for model in (
        load(folder, config=remote.config),
        AutoModelForCausalLM.from_pretrained(folder, config=remote.config),
        ruqlm_hf.RuqLMForCausalLM.from_pretrained(folder, config=remote.config),
        type(remote).from_pretrained(folder, config=ours.config),
    )
]
torch.save(notes, "notes.pt")
"""


@pytest.fixture(scope="module")
def models(tiny_model):
    return {(arch, head): tiny_model(arch, head) for arch in ARCHS for head in HEADS}


@pytest.fixture(scope="module")
def notes(models, tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("remote")
    for (arch, head), model in models.items():
        model.save_pretrained(root / f"{arch}-{head}")
    for arch in ARCHS:
        settings = dict(max_steps=1, save_steps=1, learning_rate=0.0, use_cpu=True, disable_tqdm=True)
        rows = [{"input_ids": IDS[0], "labels": IDS[0]}]
        Trainer(tiny_model(arch), TrainingArguments(str(root / f"{arch}-run"), **settings), train_dataset=rows).train()
    for name in ("other", "ruqlm-ForCausalLM"):  # the second has the name of a folder that is loaded before it
        code = shutil.copytree(root / "ruqlm-ForCausalLM", root / "edited" / name) / "heads.py"
        code.write_text(code.read_text().replace("logits = self.lm_head(hidden)", "logits = -self.lm_head(hidden)"))
    ruqlm_hf.preset("ruq-0.7m").save_pretrained(root / "config-alone")
    run_clean(SCRIPT, root)
    return torch.load(root / "notes.pt")


@pytest.mark.parametrize("head", HEADS)
def test_every_head_loads_without_the_package_and_again_once_saved_there(notes, models, arch, head):
    model = models[arch, head]
    for package, name, output in notes[arch, head]:
        assert (package, name) == ("transformers_modules", type(model).__name__)
        torch.testing.assert_close(output, model(IDS)[0])


@pytest.mark.parametrize("head", HEADS)
def test_a_folder_offers_the_heads_that_it_was_not_saved_with(notes, models, arch, head):
    _, name, output = notes[arch, head, "from another"]
    assert name == type(models[arch, head]).__name__
    assert output.isfinite().all()


def test_a_trainer_checkpoint_generates_the_same_text_with_the_cache_on(notes, models, arch):
    tokens, widths, returns_cache = notes[arch, "generated"]
    assert tokens.tolist() == models[arch, "ForCausalLM"].generate(IDS, **GREEDY).tolist()
    assert widths[:25] == [8] + [1] * 24
    assert returns_cache


def test_the_copy_refuses_int8_by_name(notes):
    assert "int8=True needs the ruqlm-hf package" in notes["int8"]


def test_each_folder_runs_its_own_code(notes, models):
    logits = models["ruqlm", "ForCausalLM"](IDS).logits
    torch.testing.assert_close(notes["edited"], [-logits, -logits, logits])


def test_a_config_saved_alone_builds_its_model(notes):
    assert notes["config alone"] == 737_856


def test_the_package_takes_over_when_imported_after_a_remote_load(notes, models):
    assert [package for package, *_ in notes["after the import"]] == ["ruqlm_hf", "ruqlm_hf", "transformers_modules"]
    for *_, logits in notes["after the import"]:
        torch.testing.assert_close(logits, models["ruqlm", "ForCausalLM"](IDS).logits)


def test_either_side_takes_the_others_config(notes, models):
    torch.testing.assert_close(notes["crossed"], [models["ruqlm", "ForCausalLM"](IDS).logits] * 4)


@pytest.mark.parametrize("trust", [None, False, True])
def test_with_the_package_imported_a_folders_code_is_never_run(arch, tiny_model, trust, tmp_path):
    tiny_model(arch).save_pretrained(tmp_path)
    for file in tmp_path.glob("*.py"):
        file.write_text("raise RuntimeError")
    config = AutoConfig.from_pretrained(tmp_path, trust_remote_code=trust)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, config=config, trust_remote_code=trust)
    assert type(model).__module__ == f"ruqlm_hf.models.modeling_{arch}"


def test_the_code_imports_only_siblings_by_name_torch_transformers_and_the_standard_library():
    for file in Path(ruqlm_hf.models.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                assert node.level == 1 and file.with_name(f"{node.module}.py").is_file(), file.name
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                assert {name.split(".")[0] for name in names} <= {"torch", "transformers", *sys.stdlib_module_names}


def test_saving_never_replaces_a_script_of_the_users(tiny_model, tmp_path):
    model = tiny_model("ruqlm")
    (tmp_path / "loss.py").write_text("mine")
    model.save_pretrained(tmp_path / "checkpoint-1")
    for saved in (model, model.config):
        with pytest.raises(FileExistsError, match=r"would replace loss\.py"):
            saved.save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"loss.py", "checkpoint-1"}
    assert (tmp_path / "loss.py").read_text() == "mine"


def test_saving_replaces_an_earlier_model_of_either_architecture(tiny_model, tmp_path):
    for arch in ARCHS:
        tiny_model(arch).save_pretrained(tmp_path)
        assert AutoModelForCausalLM.from_pretrained(tmp_path).config.model_type == arch


def test_a_later_checkpoint_leaves_the_folder_above_it_alone(tiny_model, tmp_path):
    tiny_model("ruqlm").save_pretrained(tmp_path / "checkpoint-1")
    (tmp_path / "loss.py").write_text("mine")
    tiny_model("ruqlm").save_pretrained(tmp_path / "checkpoint-2")
    assert (tmp_path / "loss.py").read_text() == "mine"
