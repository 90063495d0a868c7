"""The ONNX export, in onnxruntime."""

import copy
import json
import logging
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ruqlm_hf import RuqLMError, export_model
from ruqlm_hf.convert.onnx_int8 import quantise
from ruqlm_hf.data.stories import sample_stories

pytestmark = pytest.mark.usefixtures("trace")

QUANTISED = ["model_quantized", "model_int8"]
VARIANTS = {
    "ruqlm": ("ruqlm", {"num_hidden_layers": 2}),
    "grouped-untied": ("ruqlm", {"num_key_value_heads": 2, "tie_word_embeddings": False, "rms_norm_eps": 0.01}),
    "yarn": ("ruqlm", {"num_key_value_heads": 1, "rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
    "nanoslm": ("nanoslm", {"layer_norm_eps": 0.01}),
}


def open_session(graph):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(graph, options)


def run(session, ids, mask=None, cuts=()):
    """The logits of a batch that is fed in pieces, each with the cache of those before."""
    ids = np.asarray(ids)
    mask = np.ones_like(ids) if mask is None else np.asarray(mask)
    positions, pieces = (mask.cumsum(1) - 1).clip(0), []
    cache = {x.name: np.zeros((len(ids), x.shape[1], 0, x.shape[3]), np.float32) for x in session.get_inputs()[3:]}
    for start, end in zip([0, *cuts], [*cuts, ids.shape[1]], strict=True):
        feed = {
            "input_ids": ids[:, start:end],
            "attention_mask": mask[:, :end],
            "position_ids": positions[:, start:end],
        }
        logits, *present = session.run(
            ["logits", *(x.replace("past_key_values", "present") for x in cache)], feed | cache
        )
        cache = dict(zip(cache, present, strict=True))
        pieces.append(torch.from_numpy(logits))
    return torch.cat(pieces, 1)


def q8_0(tensor):
    """Round as llama.cpp does."""
    kind, width = gguf.GGMLQuantizationType.Q8_0, tensor.shape[-1]
    padded = F.pad(tensor.detach(), (0, -width % 32)).numpy()
    return torch.from_numpy(gguf.dequantize(gguf.quantize(padded, kind), kind))[..., :width]


def assert_as_close_as_q8_0(logits, model, ids, round_inputs):
    rounded, exact = copy.deepcopy(model), model(ids).logits
    for module in rounded.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.weight.data = q8_0(module.weight)
        if isinstance(module, torch.nn.Linear) and round_inputs:
            module.register_forward_pre_hook(lambda _, inputs: q8_0(inputs[0]))
    assert (logits - exact).norm() < 1.5 * (rounded(ids).logits - exact).norm()


@pytest.fixture(scope="module", params=VARIANTS)
def exported(request, trace, tiny_model, tokenizer, tmp_path_factory):
    arch, config = VARIANTS[request.param]
    model = tiny_model(arch, vocab_size=512, **{"num_hidden_layers": 1} | config)
    folder = export_model(model, "onnx", tmp_path_factory.mktemp("onnx"), tokenizer=tokenizer, int8=True)
    return model, folder, open_session(folder / "onnx/model.onnx")


def test_the_graph_gives_the_native_logits(trace, golden):
    logits = run(open_session(trace(golden.model).SerializeToString()), golden.expected["input_ids"])
    torch.testing.assert_close(logits, golden.expected["logits"], atol=1e-4, rtol=0)


@given(st.lists(st.integers(0, 19), min_size=1, max_size=3), st.sets(st.integers(1, 19), max_size=5), st.booleans())
def test_batches_padding_and_cached_steps_match_each_row_alone(exported, paddings, cuts, left):
    model, _, session = exported
    ids = torch.randint(512, (len(paddings), 20), generator=torch.Generator().manual_seed(len(cuts)))
    real = torch.arange(20) >= torch.tensor(paddings)[:, None]
    real = real if left else real.flip(1)
    logits = run(session, ids, real.long(), sorted(cuts))
    assert logits.isfinite().all()
    for row, keep, got in zip(ids, real, logits, strict=True):
        torch.testing.assert_close(got[keep], model(row[keep][None]).logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", QUANTISED)
def test_int8_is_close_and_a_row_does_not_depend_on_its_batch(exported, name):
    model, folder, _ = exported
    session = open_session(folder / f"onnx/{name}.onnx")
    ids = torch.randint(512, (4, 20), generator=torch.Generator().manual_seed(0))
    together = run(session, ids)
    assert_as_close_as_q8_0(together, model, ids, round_inputs=name == "model_int8")
    torch.testing.assert_close(run(session, ids[2:3])[0], together[2], atol=1e-4, rtol=0)


def test_the_files_are_valid_and_store_each_weight_once(exported):
    model, folder, _ = exported
    for name, width in (("model", 4), ("model_quantized", 1), ("model_int8", 1)):
        graph = onnx.load(folder / f"onnx/{name}.onnx")
        onnx.checker.check_model(graph, full_check=True)
        matrices = [x for x in graph.graph.initializer if len(x.dims) > 1]
        assert sum(len(x.raw_data) for x in matrices) < 1.2 * width * model.num_parameters()
        assert {x.type.tensor_type.shape.dim[0].dim_param for x in graph.graph.input} == {"batch_size"}
    assert json.loads((folder / "config.json").read_text())["model_type"] in ("llama", "gpt2")


def test_the_files_hold_no_metadata_and_no_path(exported):
    for file in exported[1].glob("onnx/*.onnx"):
        graph = onnx.load(file)
        body = graph.graph
        parts = [graph, body, *body.node, *body.initializer, *body.input, *body.output, *body.value_info]
        assert not any(part.metadata_props or part.doc_string for part in parts)
        assert not any(x.encode() in file.read_bytes() for x in ("site-packages", "ruqlm_hf", "layers.py"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linear", "llama3"])
def test_the_other_scalings_trace_from_a_model_in_training_and_leave_it_alone(tiny_model, tokenizer, tmp_path, kind):
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
    rope = {"rope_type": kind, "factor": 2.0} | (bands if kind == "llama3" else {})
    model = tiny_model("ruqlm", vocab_size=512, num_hidden_layers=1, dropout=0.5, rope_parameters=rope)
    ids = torch.randint(512, (2, 20))
    expected, config = model(ids).logits, model.config.to_dict()
    export_model(model.train(), "onnx", tmp_path, tokenizer=tokenizer, int8=True)
    assert model.training and model.config.to_dict() == config and model.config._attn_implementation == "sdpa"
    assert torch.equal(model.eval()(ids).logits, expected) and not logging.root.manager.disable
    logits = run(open_session(tmp_path / "onnx/model.onnx"), ids, cuts=[5, 6])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_command_prints_nothing_of_the_exporters(saved, tiny_model, tokenizer, tmp_path):
    source = saved(tiny_model("ruqlm", vocab_size=512, num_hidden_layers=1), tokenizer)
    command = [Path(sys.executable).with_name("ruqlm"), "export", source, "--format", "onnx", "--int8", "--out", "web"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("web: onnx") and done.stdout.count("\n") == 1
    tracing, page = done.stderr.splitlines()
    assert "tracing the model" in tracing and "--with-runtime" in page


def test_the_runtime_needs_npm(tiny_model, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuqLMError, match="npm, which is not installed"):
        export_model(
            tiny_model("ruqlm", vocab_size=512), "onnx", tmp_path / "web", tokenizer=tokenizer, with_runtime=True
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTISED)
def test_int8_keeps_a_trained_models_perplexity(storyteller, wide_tokenizer, tmp_path, arch, name):
    export_model(storyteller(arch), "onnx", tmp_path, tokenizer=wide_tokenizer, int8=True)
    ids = torch.tensor([x for row in wide_tokenizer(list(sample_stories(80, seed=7))).input_ids for x in [*row, 2]])
    ids = ids[: len(ids) // 64 * 64].view(-1, 64)
    exact, rounded = storyteller(arch)(ids).logits, run(open_session(tmp_path / f"onnx/{name}.onnx"), ids)
    before, after = (F.cross_entropy(x[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).exp() for x in (exact, rounded))
    assert before < 20 and abs(after / before - 1) < 0.01
    assert (exact.argmax(-1) == rounded.argmax(-1)).float().mean() > 0.9


@pytest.mark.parametrize("precision", ["q8", "int8"])
def test_an_outlier_in_the_activations_does_not_ruin_the_rest(trace, tiny_model, precision):
    """Larger trained models have a few such channels. This one is a thousand times the rest, and feeds nothing."""
    model = tiny_model("ruqlm", intermediate_size=1024, num_hidden_layers=1)
    ids = torch.randint(96, (2, 20), generator=torch.Generator().manual_seed(0))
    for layer in model.model.layers:
        layer.mlp.up_proj.weight.data[0] *= 1000
        layer.mlp.down_proj.weight.data[:, 0] = 0
    logits = run(open_session(quantise(trace(model), precision).SerializeToString()), ids)
    assert_as_close_as_q8_0(logits, model, ids, round_inputs=precision == "int8")
