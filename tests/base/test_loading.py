"""A damaged model folder is an error, never a model with random weights."""

import json
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from ruqlm_base.errors import RuqLMError
from ruqlm_base.outputs import staged_folder
from ruqlm_base.sources import is_hub_id
from ruqlm_hf import loading
from ruqlm_hf.loading import choose_device, load_model

IDS = torch.tensor([[1, 40, 41, 42]])


@pytest.fixture
def folder(arch, tiny_model, tmp_path):
    tiny_model(arch).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def refusal(source):
    with pytest.raises(RuqLMError) as caught:
        load_model(source)
    assert str(source) in str(caught.value) and "\n" not in str(caught.value)
    return str(caught.value)


def edit_config(folder, **values):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | values))


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
def test_a_file_that_is_cut_anywhere_is_refused(folder, name):
    whole = (folder / name).read_bytes().rstrip(b"\n")
    for length in (0, 5, 100, len(whole) // 2, len(whole) - 1):
        (folder / name).write_bytes(whole[:length])
        assert ("truncated" if name == "model.safetensors" else f"cannot read {name}") in refusal(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    assert name in refusal(folder)


def test_a_clone_without_its_large_files_says_so(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert "git-lfs" in refusal(folder)


def test_shards_load_and_a_missing_one_or_a_broken_index_is_refused(tiny_model, tmp_path):
    model = tiny_model("ruqlm")
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    torch.testing.assert_close(load_model(tmp_path)(IDS).logits, model(IDS).logits)
    shard = max(tmp_path.glob("model-*"))
    shard.unlink()
    assert shard.name in refusal(tmp_path)
    for index in ("{", "{}"):
        (tmp_path / "model.safetensors.index.json").write_text(index)
        assert "cannot load the weights" in refusal(tmp_path)


def test_each_tensor_is_needed(folder):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    for name in [name for name in weights if ".0." not in name]:
        save_file({key: weights[key] for key in weights if key != name}, folder / "model.safetensors")
        assert "the weights lack" in refusal(folder)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (dict(num_hidden_layers=3), "lack model.layers.2"),
        (dict(num_hidden_layers=1), "unknown tensor model.layers.1"),
        (dict(vocab_size=97), "wrong shape for model.embed_tokens.weight"),
        (dict(tie_word_embeddings=False), "lack lm_head.weight"),
        (dict(hidden_size="32"), "hidden_size must be a positive integer"),
        (dict(num_attention_heads=5), "must divide"),
        (dict(dtype="float33"), "config.json is wrong"),
        (dict(rope_parameters=7), "config.json is wrong"),
        (dict(model_type="bert"), "type bert"),
        (dict(vocab_size=3_000_000), "too few for the model"),
        (dict(vocab_size=10**12), "GB of memory"),
        (dict(vocab_size=10**400), "GB of memory"),
        (dict(num_hidden_layers=10**9), "GB of memory"),
    ],
)
def test_a_config_that_does_not_fit_its_weights_or_the_machine_is_refused(folder, values, reason):
    edit_config(folder, **values)
    assert reason in refusal(folder)


@pytest.mark.parametrize("text", ["{}", "[]", "null", "7", '"text"', "[" * 100_000], ids=lambda text: text[:6])
def test_json_that_is_no_config_is_refused(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    assert "config.json" in refusal(tmp_path)


def test_a_config_with_a_byte_order_mark_is_refused_with_the_reason(folder):
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    assert "BOM" in refusal(folder)


@pytest.mark.skipif(not psutil.LINUX, reason="reads Linux's limits")
def test_a_cap_on_the_process_counts_as_the_machines_memory(folder, in_child):
    def capped():
        cap = psutil.Process().memory_info().vms + 10**8
        psutil.Process().rlimit(psutil.RLIMIT_AS, (cap, cap))
        psutil.Process().rlimit(psutil.RLIMIT_CPU, (5, 5))
        edit_config(folder, vocab_size=cap // 100)  # 128 bytes a row
        return refusal(folder)

    assert "GB of memory" in in_child(capped)


def test_a_containers_limit_counts_too(folder, monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "_CONTAINER_LIMIT", tmp_path / "memory.max")
    (tmp_path / "memory.max").write_text("max\n")
    assert load_model(folder).config.hidden_size == 32
    (tmp_path / "memory.max").write_text("1000\n")
    assert "GB of memory" in refusal(folder)


def test_a_head_of_its_own_is_kept_though_the_config_says_tied(arch, tiny_model, tmp_path):
    model = tiny_model(arch, tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    loaded = load_model(tmp_path)
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits)
    assert not loaded.config.tie_word_embeddings


def test_what_is_no_language_model_is_told_apart(tiny_model, tmp_path):
    tiny_model("ruqlm", "ForSequenceClassification").save_pretrained(tmp_path / "classifier")
    assert "RuqLMForSequenceClassification, not a language model" in refusal(tmp_path / "classifier")
    assert "ruqlm convert" in refusal(tmp_path / "classifier" / "model.safetensors")
    (tmp_path / "adapter_config.json").touch()
    assert "it is an adapter" in refusal(tmp_path)
    (tmp_path / "checkpoints").mkdir()
    assert "--resume" in refusal(tmp_path)


def test_loading_finishes_a_replacement_that_was_cut_short(folder, tmp_path):
    with staged_folder(tmp_path / "whole") as staging:
        shutil.copytree(folder, staging, dirs_exist_ok=True)
    (tmp_path / "out").mkdir()
    (tmp_path / "whole").rename(tmp_path / "out" / ".ruqlm-ready")
    torch.testing.assert_close(load_model(tmp_path / "out").state_dict(), load_model(folder).state_dict())


def test_a_mistyped_path_never_reaches_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for source in ("runs/dmeo", "dmeo", "./rnus/demo", "rnus/demo/", "rnus/a/b", "rnus/model.pt", "نماذج/demo"):
        assert not is_hub_id(source)
        assert refusal(source) == f"{source}: no such file or folder"
    assert not hub.requests


def test_a_name_that_could_be_either_is_reported_as_neither(hub):
    assert "no such folder, and no such model on the Hub" in refusal("rnus/demo")
    hub.seed("owner/empty", {"README.md": ""})
    assert "config.json" in refusal("owner/empty")


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta", ""])
def test_a_device_that_cannot_compute_is_refused(name):
    with pytest.raises(RuqLMError, match="is not available"):
        choose_device(name)
