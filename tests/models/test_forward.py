"""`forward` under padding, packing, caches, masks, precisions and compiling."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

IDS = torch.randint(3, 96, (2, 12), generator=torch.Generator().manual_seed(1))
PACKED = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 0, 1, 2, 3], list(range(12))])


def same(found, expected):
    assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.fixture(params=["sdpa", "eager"])
def model(request, arch, tiny_model):
    grouped = {"num_key_value_heads": 2} if arch == "ruqlm" else {}
    return tiny_model(arch, attn_implementation=request.param, **grouped)


@pytest.mark.parametrize("real", [slice(4, 12), slice(0, 8), [0, 1, 4, 5, 6, 9]], ids=["left", "right", "holes"])
@pytest.mark.parametrize("with_positions", [False, True])
def test_padding_changes_nothing(model, real, with_positions):
    mask = torch.ones_like(IDS)
    mask[0] = 0
    mask[0, real] = 1
    positions = (mask.cumsum(-1) - 1) * mask if with_positions else None
    logits = model(IDS, attention_mask=mask, position_ids=positions).logits
    same(logits[0, real], model(IDS[:1, real]).logits[0])
    same(logits[1], model(IDS[1:]).logits[0])


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"attention_mask": torch.ones_like(IDS)}], ids=str)
def test_packed_documents_do_not_see_each_other(model, options):
    hidden = model.model(IDS, position_ids=PACKED, **options).last_hidden_state
    for start, end in pairwise([0, 5, 8, 12]):
        same(hidden[0, start:end], model.model(IDS[:1, start:end]).last_hidden_state[0])
    same(hidden[1], model.model(IDS[1:]).last_hidden_state[0])


def test_generating_from_a_packed_prompt_reads_only_its_last_document(model):
    options = dict(max_new_tokens=5, do_sample=False, eos_token_id=None)
    alone = model.generate(IDS[:1, 8:], **options)
    for kind in ("dynamic", "static"):
        packed = model.generate(IDS[:1], position_ids=PACKED[:1], cache_implementation=kind, **options)
        assert packed[:, 8:].tolist() == alone.tolist()


@given(
    arch=st.sampled_from(["ruqlm", "nanoslm"]),
    attention=st.sampled_from(["sdpa", "eager"]),
    cuts=st.sets(st.integers(1, 11)),
    static=st.booleans(),
    name=st.sampled_from(["cache", "past_key_values"]),
    packed=st.booleans(),
    padding=st.integers(0, 3),
)
def test_any_split_into_chunks_equals_one_pass(tiny_model, arch, attention, cuts, static, name, packed, padding):
    model = tiny_model(arch, attn_implementation=attention).double()
    mask = torch.ones_like(IDS)
    mask[1, :padding] = 0
    cache = StaticCache(model.config, max_cache_len=20) if static else DynamicCache()

    def run(start, end, **options):
        options |= {"position_ids": PACKED[:, start:end]} if packed else {}
        return model(IDS[:, start:end], attention_mask=mask[:, :end] if padding else None, **options).logits

    with torch.no_grad():
        chunks = [run(start, end, **{name: cache}) for start, end in pairwise([0, *sorted(cuts), 12])]
        same(torch.cat(chunks, 1)[mask.bool()], run(0, 12)[mask.bool()])


def test_the_returned_cache_has_both_names(model):
    out = model(IDS[:, :5])
    assert out.past_key_values is out.cache
    same(model(IDS[:, 5:], cache=out.cache).logits, model(IDS).logits[:, 5:])


@pytest.mark.parametrize("additive", [False, True])
def test_a_4d_mask_is_used_as_given(model, additive):
    document = torch.tensor([0] * 5 + [1] * 3 + [2] * 4)
    mask = (document[:, None] == document).tril()[None, None]
    mask = torch.zeros(mask.shape).masked_fill(~mask, -torch.inf) if additive else mask
    same(model(IDS[:1], attention_mask=mask, position_ids=PACKED[:1]).logits[:, 8:], model(IDS[:1, 8:]).logits)


def test_embeddings_and_kept_logits_agree_with_a_plain_call(model):
    logits = model(IDS).logits
    same(model(inputs_embeds=model.get_input_embeddings()(IDS)).logits, logits)
    same(model(IDS, logits_to_keep=3).logits, logits[:, -3:])
    same(model(IDS, logits_to_keep=torch.tensor([1, 7])).logits, logits[:, [1, 7]])
    same(model(IDS, return_dict=False)[0], logits)


def test_hidden_states_and_attentions_come_back(arch, tiny_model):
    model = tiny_model(arch, attn_implementation="eager")
    out = model(IDS, output_hidden_states=True, output_attentions=True)
    assert (len(out.hidden_states), len(out.attentions)) == (3, 2)
    same(model.lm_head(out.hidden_states[-1]), out.logits)
    same(out.attentions[1].sum(-1), torch.ones(2, 4, 12))
    assert not out.attentions[1].triu(1).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("loss_only", [False, True])
def test_an_empty_row_or_no_labels_give_no_nan(model, dtype, loss_only):
    mask = torch.tensor([[0] * 12, [1] * 12])
    model.to(dtype)
    out = model(IDS, attention_mask=mask, labels=torch.full_like(IDS, -100), loss_only=loss_only)
    out.loss.backward()
    assert out.loss == 0
    assert loss_only or out.logits.isfinite().all()
    assert all(not weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 0.1), (torch.float16, 0.02)])
def test_half_precision_stays_near_fp32_at_far_positions(tiny_model, dtype, limit):
    model, positions = tiny_model("ruqlm"), torch.arange(3001, 3013)[None]  # bf16 cannot tell these apart
    expected = model(IDS).logits
    with torch.autocast("cpu", dtype):
        assert_close(model(IDS, position_ids=positions).logits.float(), expected, atol=limit, rtol=0)
    assert_close(model.to(dtype)(IDS, position_ids=positions).logits.float(), expected, atol=limit, rtol=0)


def test_the_norm_applies_its_gain_before_rounding(tiny_model):
    norm = tiny_model("ruqlm").model.norm.bfloat16()
    x = torch.randn(64, 32).bfloat16()
    exact = x.double() / (x.double().square().mean(-1, keepdim=True) + 1e-5).sqrt() * norm.weight.double()
    assert (norm(x) != exact.bfloat16()).float().mean() < 0.002


def test_past_the_context_ruqlm_runs_and_nanoslm_refuses(tiny_model):
    long = IDS.repeat(1, 3)
    model = tiny_model("ruqlm")
    same(model(long).logits[:, :12], model(IDS).logits)
    with pytest.raises(ValueError, match="max_position_embeddings of 32"):
        tiny_model("nanoslm")(long)


def test_gradient_checkpointing_gives_the_same_gradients_with_dropout(arch, tiny_model):
    gradients = []
    for checkpointing in (False, True):
        model = tiny_model(arch, dropout=0.2).train()
        if checkpointing:
            model.activation_checkpointing_enable()
        model(IDS, position_ids=PACKED, labels=IDS).loss.backward()
        gradients.append([weight.grad for weight in model.parameters()])
    same(*gradients)


def test_dropout_acts_in_training_only(arch, tiny_model):
    model = tiny_model(arch, dropout=0.3)
    same(model(IDS).logits, tiny_model(arch)(IDS).logits)
    sites = [module for module in model.train().modules() if isinstance(module, torch.nn.Dropout)]
    assert len(sites) == 5
    for site in sites:
        for other in sites:
            other.p = 0.3 * (other is site)
        assert not torch.equal(model(IDS).logits, model(IDS).logits)


def test_a_pass_under_inference_mode_does_not_spoil_training(model):
    with torch.inference_mode():
        expected = model(IDS, labels=IDS).loss.item()
    loss = model.train()(IDS, labels=IDS).loss
    loss.backward()
    assert loss.item() == pytest.approx(expected)


@pytest.mark.parametrize("tied", [True, False])
def test_a_resized_model_keeps_its_logits_and_reloads(arch, tiny_model, tied, tmp_path):
    model = tiny_model(arch, tie_word_embeddings=tied)
    before = model(IDS).logits
    model.resize_token_embeddings(100)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto").cpu()
    assert loaded(IDS).logits.shape[-1] == 100
    same(loaded(IDS).logits[..., :96], before)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied


def test_a_device_map_can_offload_a_block(arch, tiny_model, tmp_path):
    model = tiny_model(arch)
    model.save_pretrained(tmp_path)
    places = {f"model.{name}": "cpu" for name, _ in model.model.named_children() if name != "layers"}
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk", "lm_head": "cpu"}
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    same(loaded(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    ("arch", "config"),
    [("nanoslm", {}), ("ruqlm", {}), ("ruqlm", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}})],
)
def test_compiling_breaks_no_graph(tiny_model, arch, config):
    torch.compiler.reset()
    model = tiny_model(arch, num_hidden_layers=1, **config)
    options = dict(attention_mask=torch.ones_like(IDS), position_ids=PACKED, labels=IDS)
    same(torch.compile(model, fullgraph=True, backend="eager")(IDS, **options).loss, model(IDS, **options).loss)
