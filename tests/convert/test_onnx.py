"""The ONNX export, in onnxruntime."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ruqlm_hf import RuqLMError, export_model
from ruqlm_hf.convert.onnx_graph import build_graph
from ruqlm_hf.data.stories import sample_stories

VARIANTS = {
    "ruqlm": ("ruqlm", {}),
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


@pytest.fixture(scope="module", params=VARIANTS)
def exported(request, tiny_model, tokenizer, tmp_path_factory):
    arch, config = VARIANTS[request.param]
    model = tiny_model(arch, vocab_size=512, **config)
    folder = export_model(model, "onnx", tmp_path_factory.mktemp("onnx"), tokenizer=tokenizer, int8=True)
    return model, folder, open_session(folder / "onnx/model.onnx")


def test_the_graph_gives_the_native_logits(golden):
    logits = run(open_session(build_graph(golden.model).SerializeToString()), golden.expected["input_ids"])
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


def test_int8_is_close_and_a_row_does_not_depend_on_its_batch(exported):
    model, folder, _ = exported
    session = open_session(folder / "onnx/model_quantized.onnx")
    ids = torch.randint(512, (4, 20), generator=torch.Generator().manual_seed(0))
    together, exact = run(session, ids), model(ids).logits
    assert (together - exact).norm() < 0.1 * exact.norm()
    torch.testing.assert_close(run(session, ids[2:3])[0], together[2], atol=1e-4, rtol=0)


def test_the_files_are_valid_and_store_each_weight_once(exported):
    model, folder, _ = exported
    for name, width in (("model", 4), ("model_quantized", 1)):
        graph = onnx.load(folder / f"onnx/{name}.onnx")
        onnx.checker.check_model(graph, full_check=True)
        matrices = [x for x in graph.graph.initializer if len(x.dims) == 2]
        assert sum(len(x.raw_data) for x in matrices) < 1.1 * width * model.num_parameters()
        assert {x.type.tensor_type.shape.dim[0].dim_param for x in graph.graph.input} == {"batch_size"}
    assert json.loads((folder / "config.json").read_text())["model_type"] in ("llama", "gpt2")


def test_the_runtime_needs_npm(tiny_model, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuqLMError, match="npm, which is not installed"):
        export_model(
            tiny_model("ruqlm", vocab_size=512), "onnx", tmp_path / "web", tokenizer=tokenizer, with_runtime=True
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_int8_keeps_a_trained_models_perplexity(storyteller, wide_tokenizer, tmp_path, arch):
    export_model(storyteller(arch), "onnx", tmp_path, tokenizer=wide_tokenizer, int8=True)
    ids = torch.tensor([x for row in wide_tokenizer(list(sample_stories(80, seed=7))).input_ids for x in [*row, 2]])
    ids = ids[: len(ids) // 64 * 64].view(-1, 64)
    exact, rounded = storyteller(arch)(ids).logits, run(open_session(tmp_path / "onnx/model_quantized.onnx"), ids)
    before, after = (F.cross_entropy(x[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).exp() for x in (exact, rounded))
    assert before < 20 and abs(after / before - 1) < 0.01
    assert (exact.argmax(-1) == rounded.argmax(-1)).float().mean() > 0.9
