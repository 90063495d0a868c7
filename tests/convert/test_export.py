"""The native and stock exports, and the guards that every format shares."""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ruqlm_hf import RuqLMError, convert_checkpoint, export_model

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT.parent / "shared/reference"
FORMATS = ["native", "stock", "gguf", "onnx"]
LINEAR = {"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0}


@pytest.mark.parametrize("name", ["ruqlm_tied", "ruqlm_gqa_untied", "nanoslm"])
def test_there_and_back_through_the_scripts_is_bit_identical(native, tmp_path, monkeypatch, name):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    for script, source, out in (
        ("native_to_hf", ROOT / f"tests/golden/{name}.pt", tmp_path / "hf"),
        ("hf_to_native", tmp_path / "hf", tmp_path / "back.pt"),
    ):
        monkeypatch.setattr(sys, "argv", [script, str(source), "--out", str(out)])
        with pytest.raises(SystemExit, match="0"):
            runpy.run_path(str(ROOT / f"conversion/{script}.py"), run_name="__main__")
    (state, args), back = native(name), torch.load(tmp_path / "back.pt", weights_only=True)
    assert list(back) == ["model", "args"] and args.items() <= back["args"].items()
    torch.testing.assert_close(back["model"], dict(state), atol=0, rtol=0)


@pytest.mark.skipif(not REFERENCE.is_dir(), reason="the native code is not here")
def test_the_native_classes_load_the_export_strictly(golden, tmp_path):
    stored = torch.load(export_model(golden.model, "native", tmp_path / "run.pt"), weights_only=True)
    code = runpy.run_path(str(REFERENCE / f"{golden.model.config.model_type}_native.py"))
    args = stored["args"]
    model = code["NanoSLM"](**args) if golden.name == "nanoslm" else code["RuqLM"](code["ModelArgs"](**args))
    model.load_state_dict(stored["model"], strict=True)
    torch.testing.assert_close(model.eval()(golden.expected["input_ids"])[0], golden.expected["logits"])


def test_stock_gives_the_native_logits_with_no_code_of_ours(golden, tmp_path):
    folder = export_model(golden.model, "stock", tmp_path / "stock")
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert type(model).__name__ == ("GPT2LMHeadModel" if golden.name == "nanoslm" else "LlamaForCausalLM")
    assert not any(report.values()) and not list(folder.glob("*.py"))
    assert "auto_map" not in (folder / "config.json").read_text()
    logits = model(golden.expected["input_ids"]).logits
    torch.testing.assert_close(logits, golden.expected["logits"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("arch", "config"),
    [("ruqlm", {"rope_parameters": LINEAR}), ("nanoslm", {"tie_word_embeddings": False, "layer_norm_eps": 0.01})],
)
def test_stock_keeps_what_the_native_code_lacks(tiny_model, tmp_path, arch, config):
    model, ids = tiny_model(arch, **config), torch.randint(96, (2, 32))
    exported = AutoModelForCausalLM.from_pretrained(export_model(model, "stock", tmp_path / "stock"))
    torch.testing.assert_close(exported(ids).logits, model(ids).logits, atol=1e-5, rtol=0)


def test_stock_states_rope_for_transformers_4_too(tiny_model, tmp_path):
    export_model(tiny_model("ruqlm", rope_parameters=LINEAR), "stock", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (300.0, 2.0)


@pytest.mark.parametrize(
    ("arch", "config", "message"),
    [
        ("ruqlm", {"rope_parameters": LINEAR}, "linear RoPE scaling"),
        ("nanoslm", {"tie_word_embeddings": False}, "untied"),
        ("nanoslm", {"layer_norm_eps": 0.01}, "layer_norm_eps"),
    ],
)
def test_native_refuses_what_it_cannot_represent(tiny_model, tmp_path, arch, config, message):
    with pytest.raises(RuqLMError, match=message):
        export_model(tiny_model(arch, **config), "native", tmp_path / "run.pt")
    assert not os.listdir(tmp_path)


def test_a_classification_head_is_refused_by_name(saved, tiny_model, tmp_path):
    model = tiny_model("ruqlm", "ForSequenceClassification")
    for source in (model, saved(model)):
        with pytest.raises(RuqLMError, match="RuqLMForSequenceClassification"):
            export_model(source, "stock", tmp_path / "out")


def test_a_model_in_memory_is_exported_as_it_is_and_left_alone(tiny_model, tmp_path):
    model = tiny_model("ruqlm").to(torch.bfloat16).train()
    model.lm_head.weight = torch.nn.Parameter(2 * model.lm_head.weight)
    stored = torch.load(export_model(model, "native", tmp_path / "run.pt", dtype="bf16"), weights_only=True)
    assert stored["args"]["tie_embeddings"] is False
    assert torch.equal(stored["model"]["lm_head.weight"], 2 * stored["model"]["tok_emb.weight"])
    assert model.training and model.dtype == stored["model"]["norm.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--format", "gguf"], "has no tokenizer"),
        (["--format", "onnx"], "has no tokenizer"),
        (["--format", "stock", "--int8"], "--int8 is for gguf and onnx"),
        (["--format", "onnx", "--dtype", "f16"], "--dtype does not go with onnx"),
        (["--format", "gguf", "--with-runtime"], "is for --format onnx"),
        (["--format", "tflite"], "tflite"),
    ],
)
def test_a_wrong_request_is_refused_and_writes_nothing(cli, saved, tiny_model, tmp_path, options, message):
    result = cli("export", saved(tiny_model("ruqlm")), "--out", tmp_path / "out", *options)
    assert result.code and message in result.err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("extra", "module"), [("gguf", "gguf"), ("onnx", "onnx"), ("onnx", "onnxscript")])
def test_a_missing_extra_gets_the_install_command(tiny_model, tmp_path, monkeypatch, extra, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(RuqLMError, match=rf'pip install "\.\[{extra}\]"'):
        export_model(tiny_model("ruqlm"), extra, tmp_path / "out")


def test_force_never_replaces_the_source(tmp_path):
    convert_checkpoint(ROOT / "tests/golden/nanoslm.pt", tmp_path)
    with pytest.raises(RuqLMError, match="would replace the source"):
        export_model(tmp_path, "stock", tmp_path / "sub/..", force=True)
    with pytest.raises(RuqLMError, match="would replace the source"):
        export_model(tmp_path, "native", tmp_path / "model.safetensors", force=True)
    with pytest.raises(RuqLMError, match="would replace the source"):
        convert_checkpoint(tmp_path, tmp_path, dtype="float16", force=True)


@pytest.mark.usefixtures("trace")
@pytest.mark.parametrize("format", [*FORMATS, "convert"])
def test_a_full_disk_leaves_the_old_result_whole(cli, saved, tiny_model, tokenizer, tmp_path, format):
    resource = pytest.importorskip("resource")
    command = ["convert"] if format == "convert" else ["export", "--format", format]
    command += [saved(tiny_model("ruqlm", vocab_size=512), tokenizer), "--out", tmp_path / "to/out"]

    def files():
        return {path: path.read_bytes() for path in (tmp_path / "to").rglob("*") if path.is_file()}

    assert cli(*command).code == 0
    assert "--force" in cli(*command).err
    before, limits = files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        result = cli(*command, "--force")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert result.code == 1 and f"cannot write {tmp_path / 'to/out'}" in result.err
    assert files() == before


@pytest.mark.slow
def test_transformers_serve_answers_a_chat_from_the_stock_export(server, storyteller, wide_tokenizer, tmp_path, arch):
    folder = export_model(storyteller(arch), "stock", tmp_path / "stock", tokenizer=wide_tokenizer)
    messages = [{"role": "user", "content": "كان هناك أرنب"}]
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    expected = storyteller(arch).generate(ids, do_sample=False, max_new_tokens=12)[0, ids.shape[1] :]
    command = [Path(sys.executable).with_name("transformers"), "serve", folder, "--device", "cpu"]
    with server(*command, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as ask:
        answer = ask("/v1/chat/completions", model=str(folder), messages=messages, max_tokens=12, temperature=0)
    text = answer["choices"][0]["message"]["content"].strip()
    assert text and text == wide_tokenizer.decode(expected, skip_special_tokens=True).strip()
