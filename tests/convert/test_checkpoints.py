"""Native checkpoints, in the forms that people bring."""

import argparse
import dataclasses
import json
import os
import pathlib
import sys
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from ruqlm_hf import RuqLMError, convert_checkpoint, load_model
from ruqlm_hf.convert.checkpoint import read_checkpoint
from ruqlm_hf.convert.native import from_native

GOLDEN = pathlib.Path(__file__).parents[1] / "golden"
NAMES = ["ruqlm_tied", "ruqlm_gqa_untied", "nanoslm"]


def assert_golden(model, name="ruqlm_tied"):
    expected = load_file(GOLDEN / f"{name}.expected.safetensors")
    torch.testing.assert_close(model(expected["input_ids"]).logits, expected["logits"], atol=1e-5, rtol=1e-5)


@pytest.fixture
def convert(tmp_path):
    def run(content, name="run.pt", **options):
        torch.save(content, tmp_path / name)
        return convert_checkpoint(tmp_path / name, tmp_path / "out", **options)

    return run


@pytest.mark.parametrize("name", NAMES)
def test_the_command_writes_a_folder_with_the_native_logits(cli, tmp_path, name):
    result = cli("convert", GOLDEN / f"{name}.pt", "--out", tmp_path / "out")
    assert result.code == 0 and "ForCausalLM" in result.out and "no tokenizer" in result.err
    model = load_model(tmp_path / "out")
    assert_golden(model, name)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (name != "ruqlm_gqa_untied")
    assert model.generation_config.eos_token_id is None


@pytest.mark.parametrize(
    ("weights_key", "args_key", "prefix", "file"),
    [
        ("model", "args", "_orig_mod.module.", "a.pt"),
        ("state_dict", "model_args", "module._orig_mod.", "b.pth"),
        ("model_state_dict", "config", "module.", "نموذج [1].BIN"),
    ],
)
def test_wrappers_and_prefixes(convert, native, weights_key, args_key, prefix, file):
    state, args = native("ruqlm_gqa_untied")
    content = {weights_key: {prefix + k: v for k, v in state.items()}, args_key: args, "optimizer": {"state": {}}}
    assert_golden(convert(content, file), "ruqlm_gqa_untied")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("form", ["namespace", "__main__", "package"])
def test_arguments_pickled_as_objects(native, tmp_path, monkeypatch, form, zipped):
    state, args = native("ruqlm_gqa_untied")
    if form == "namespace":
        stored = argparse.Namespace(**args, lr=3e-4, data=pathlib.Path("corpus.txt"))
    else:
        module = "__main__" if form == "__main__" else "json.decoder"
        cls = dataclasses.make_dataclass("ModelArgs", list(args), namespace={"__module__": module})
        cls.__module__ = module
        monkeypatch.setattr(sys.modules[module], "ModelArgs", cls, raising=False)
        stored = cls(**args)
    content = {"model": state, "args": stored, "best": np.float64(1.5), "rng": np.arange(3), "torch": torch.__version__}
    torch.save(content, tmp_path / "run.pt", _use_new_zipfile_serialization=zipped)
    monkeypatch.undo()
    assert_golden(convert_checkpoint(tmp_path / "run.pt", tmp_path / "out"), "ruqlm_gqa_untied")


@pytest.mark.parametrize(("name", "dropped"), [(NAMES[0], "tok_emb"), (NAMES[0], "lm_head"), ("nanoslm", "head")])
def test_safetensors_keeps_one_of_the_tied_names(native, tmp_path, name, dropped):
    state, args = native(name)
    del state[f"{dropped}.weight"]
    save_file(state, tmp_path / "model.safetensors", {"args": json.dumps(args)})
    assert_golden(convert_checkpoint(tmp_path, tmp_path / "out"), name)


@pytest.mark.parametrize(("file", "encoding"), [("run.json", "utf-16"), ("config.json", "utf-8-sig")])
def test_arguments_in_a_json_file_beside(convert, native, tmp_path, file, encoding):
    state, args = native("ruqlm_gqa_untied")
    (tmp_path / file).write_text(
        json.dumps({"model_args": args | {"norm_eps": "1e-3", "n_heads": 6.0}}), encoding=encoding
    )
    assert_golden(convert(state), "ruqlm_gqa_untied")


def test_another_runs_json_file_is_ignored_with_a_note(convert, native, tmp_path, caplog):
    state, args = native()
    (tmp_path / "args.json").write_text(json.dumps({"n_heads": 2, "rope_theta": 5.0}))
    assert_golden(convert({"model": state, "args": args}))
    assert "ignored that file" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"), [('{"n_heads": 2}', "against the stored 4"), ("{", "not valid JSON"), ("[]", "holds none")]
)
def test_a_json_file_that_was_named_must_fit(convert, native, tmp_path, content, message):
    state, args = native()
    (tmp_path / "shape.json").write_text(content)
    with pytest.raises(RuqLMError, match=message):
        convert({"model": state, "args": args}, args_file=tmp_path / "shape.json")


def test_a_checkpoint_saved_on_a_gpu(native, tmp_path, monkeypatch):
    state, args = native()
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    torch.save({"model": state, "args": args}, tmp_path / "run.pt")
    assert b"cuda:3" in (tmp_path / "run.pt").read_bytes()
    assert_golden(convert_checkpoint(tmp_path / "run.pt", tmp_path / "out"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_saved_as_fp32_unless_asked(convert, native, tmp_path, dtype):
    state = {name: tensor.to(dtype) for name, tensor in native()[0].items()}
    for options, stored in (({}, torch.float32), ({"dtype": dtype, "force": True}, dtype)):
        convert(state, n_heads=4, **options)
        weight = load_file(tmp_path / "out/model.safetensors")["model.layers.1.self_attn.k_proj.weight"]
        assert weight.dtype == stored and torch.equal(weight.to(dtype), state["blocks.1.attn.wk.weight"])


def test_a_weight_that_overflows_the_chosen_dtype_is_refused(convert, native):
    state, _ = native()
    state["norm.weight"][0] = 1e5
    with pytest.raises(RuqLMError, match=r"model\.norm\.weight: not finite in float16"):
        convert(state, n_heads=4, dtype="fp16")


def test_the_head_count_is_asked_for_and_the_defaults_are_printed(cli, native, tmp_path):
    torch.save(native()[0], tmp_path / "run.pt")
    command = ("convert", tmp_path / "run.pt", "--out", tmp_path / "out")
    refused = cli(*command)
    assert refused.code == 1 and "run.pt" in refused.err and "--n-heads" in refused.err
    done = cli(*command, "--n-heads", 4, "--max-seq-len", 32)
    assert "rope_theta=10000.0, norm_eps=1e-05, dropout=0.0" in done.err and "max_seq_len" not in done.err
    assert_golden(load_model(tmp_path / "out"))


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("ruqlm_tied", {"d_model": 64}, "d_model=64, but the weights have 32"),
        ("ruqlm_tied", {"n_layers": 3}, "n_layers=3, but the weights have 2"),
        ("ruqlm_tied", {"n_kv_heads": 2}, "n_kv_heads=2, but the weights have 4"),
        ("ruqlm_tied", {"n_heads": 5}, "n_heads=5 does not divide"),
        ("ruqlm_tied", {"n_heads": 32}, "must be even"),
        ("ruqlm_tied", {"rope_theta": -1}, "rope_theta must be"),
        ("ruqlm_tied", {"rope_theta": float("nan")}, "rope_theta must be"),
        ("ruqlm_tied", {"norm_eps": "small"}, "must be a positive number"),
        ("ruqlm_gqa_untied", {"n_heads": 4}, "the keys are 16 wide"),
        ("ruqlm_gqa_untied", {"tie_embeddings": True}, "lm_head.weight differs"),
        ("nanoslm", {"ctx_len": 64}, "ctx_len=64, but the weights have 32"),
    ],
)
def test_stored_arguments_that_contradict_the_weights(convert, native, name, wrong, message):
    state, args = native(name)
    with pytest.raises(RuqLMError, match=message):
        convert({"model": state, "args": args | wrong})


def test_a_flag_overrides_what_is_stored_except_the_head_count(convert, native, caplog):
    state, args = native()
    assert convert({"model": state, "args": args}, max_seq_len=64).config.max_position_embeddings == 64
    assert "in place of the stored 32" in caplog.text
    with pytest.raises(RuqLMError, match="n_heads=4, not 2"):
        convert({"model": state, "args": args}, n_heads=2, force=True)
    with pytest.raises(RuqLMError, match="NanoSLM has no argument rope_theta"):
        convert(native("nanoslm")[0], n_heads=4, rope_theta=5.0, force=True)


FAULTS = {
    "missing": lambda tensor: None,
    "misshapen": lambda tensor: tensor[None],
    "NaN or infinite": lambda tensor: tensor.flatten().index_fill(0, torch.tensor(3), torch.nan).view_as(tensor),
    "not floating-point": lambda tensor: tensor.to(torch.int8),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["ruqlm_gqa_untied", "nanoslm"])
def test_a_fault_in_any_tensor_is_named(native, name, fault):
    state, args = native(name)
    for key in (key for key in state if not key.startswith("blocks.0")):
        if (name, fault) == ("nanoslm", "missing") and key in ("tok_emb.weight", "head.weight"):
            continue  # tied, so the other one stands in
        damaged = {k: v for k, v in (state | {key: FAULTS[fault](state[key])}).items() if v is not None}
        with pytest.raises(RuqLMError, match=f"{fault}.*{key}"):
            from_native(damaged, args)


def test_an_extra_tensor_is_named_and_no_folder_is_left(convert, native, tmp_path):
    with pytest.raises(RuqLMError, match=r"run\.pt: unexpected tensors: blocks\.0\.attn\.wq\.bias"):
        convert(native()[0] | {"blocks.0.attn.wq.bias": torch.zeros(32)}, n_heads=4)
    assert os.listdir(tmp_path) == ["run.pt"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"transformer.h.0.attn.c_attn.weight": torch.ones(2, 2)}, "GPT-2 or nanoGPT"),
        ({"model.layers.0.self_attn.q_proj.weight": torch.ones(2, 2)}, "name its folder"),
        ({"blocks.0.attn.qkv.weight": torch.ones(2, 2)}, "another architecture, with blocks.0.attn.qkv"),
        ({"step": 3, "optimizer": {}}, "no weights.*step, optimizer"),
        ([torch.ones(2, 2)], "holds a list"),
        (torch.nn.Linear(2, 2), "pickled torch.nn.modules.linear.Linear"),
    ],
)
def test_other_checkpoints_are_described(convert, content, message):
    with pytest.raises(RuqLMError, match=message):
        convert(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "Git LFS pointer"),
        (b"", "empty"),
        (b"GGUF\x03\x00\x00\x00", "a GGUF file"),
        (b"\n<!DOCTYPE html><html>", "a web page"),
        (b"hello", "neither a PyTorch checkpoint nor"),
        ((GOLDEN / "nanoslm.pt").read_bytes()[:-900], "truncated"),
        ((GOLDEN / "nanoslm.expected.safetensors").read_bytes()[:-900], "truncated"),
    ],
    ids=range(7),
)
def test_other_files_are_described(cli, tmp_path, content, message):
    (tmp_path / "run.pt").write_bytes(content)
    result = cli("convert", tmp_path / "run.pt", "--out", tmp_path / "out")
    assert result.code == 1 and message in result.err and len(result.err.splitlines()) == 1
    assert not (tmp_path / "out").exists()


def test_a_zip_of_a_checkpoint_is_described(tmp_path):
    with zipfile.ZipFile(tmp_path / "run.zip", "w") as archive:
        archive.write(GOLDEN / "nanoslm.pt", "nanoslm.pt")
    with pytest.raises(RuqLMError, match="unpack it first"):
        convert_checkpoint(tmp_path / "run.zip", tmp_path / "out")


def test_a_checkpoint_never_runs_code(convert, native, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(RuqLMError, match=r"mkdir.*could run code"):
        convert({"model": native()[0], "args": MakesAFolder()})
    assert not (tmp_path / "ran").exists()


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_a_changed_byte_is_refused_or_harmless(tmp_path_factory, native, where, change):
    content = bytearray((GOLDEN / "nanoslm.pt").read_bytes())
    content[int(where * len(content))] ^= change
    file = tmp_path_factory.getbasetemp() / "changed.pt"
    file.write_bytes(content)
    try:
        tensors, _ = read_checkpoint(file)
    except RuqLMError:
        return
    torch.testing.assert_close(tensors, dict(native("nanoslm")[0]), atol=0, rtol=0)
