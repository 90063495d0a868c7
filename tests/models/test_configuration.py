"""Configs, presets and initialisation."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from ruqlm_hf import NanoSLMConfig, RuqLMConfig, preset
from ruqlm_hf.presets import count_parameters

PUBLISHED = {
    "ruq-0.7m": 737_856,
    "ruq-2m": 1_901_696,
    "ruq-5m": 5_310_720,
    "ruq-14m": 13_767_552,
    "ruq-30m": 29_893_120,
    "nano-1m": 1_345_792,
}


@pytest.mark.parametrize(("name", "size"), PUBLISHED.items())
def test_presets_have_their_published_sizes(name, size):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(preset(name))
    assert model.num_parameters() == count_parameters(model.config) == size


def test_the_default_configs_are_the_native_shapes():
    assert (count_parameters(RuqLMConfig()), count_parameters(NanoSLMConfig())) == (29_893_120, 1_345_792)


def test_the_count_follows_grouped_queries_and_an_untied_head(tiny_model):
    model = tiny_model("ruqlm", num_key_value_heads=2, tie_word_embeddings=False)
    assert count_parameters(model.config) == model.num_parameters()
    assert count_parameters(model.config, embeddings=False) == model.num_parameters() - 2 * 96 * 32


@pytest.mark.parametrize(
    ("values", "named"),
    [
        (dict(hidden_size=12, num_attention_heads=4), "head_dim"),
        (dict(num_attention_heads=7), "num_attention_heads"),
        (dict(num_key_value_heads=3), "num_key_value_heads"),
        (dict(rope_theta=0), "rope_theta"),
        (dict(rope_parameters={"rope_theta": -1.0}), "rope_theta"),
        (dict(rope_theta=float("nan")), "rope_theta"),
        (dict(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "dynamic"),
        (dict(rope_parameters={"rope_type": "longrope", "factor": 2.0}), "longrope"),
        (dict(rope_parameters={"rope_type": "linear"}), "factor"),
        (dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (dict(num_hidden_layers=0), "num_hidden_layers"),
        (dict(vocab_size="many"), "vocab_size"),
        (dict(dropout=1.0), "dropout"),
        (dict(norm_eps=0), "rms_norm_eps"),
        (dict(head_dim=32), "head_dim"),
        (dict(d_model=64, hidden_size=128), "d_model"),
    ],
)
def test_an_impossible_config_is_refused_by_its_field(values, named):
    with pytest.raises(ValueError, match=named):
        RuqLMConfig(**values)


@pytest.mark.parametrize("values", [dict(rope_theta=5.0), dict(n_kv_heads=2), dict(rms_norm_eps=1e-3)])
def test_nanoslm_refuses_what_only_ruqlm_has(values):
    with pytest.raises(ValueError, match="NanoSLM"):
        NanoSLMConfig(**values)


def test_native_names_set_their_fields_and_are_not_kept():
    native = dict(d_model=48, n_layers=3, n_heads=6, ffn_dim=40, ctx_len=20, norm_eps=1e-3, tie_embeddings=False)
    for config, eps in ((preset("ruq-5m", **native), "rms_norm_eps"), (NanoSLMConfig(**native), "layer_norm_eps")):
        stored = config.to_dict()
        names = ["hidden_size", "num_hidden_layers", "num_key_value_heads", "intermediate_size"]
        names += ["max_position_embeddings", eps, "tie_word_embeddings"]
        assert [stored[name] for name in names] == [48, 3, 6, 40, 20, 1e-3, False]
        assert not stored.keys() & native.keys()


def test_overrides_on_loading_are_applied_and_checked(tmp_path):
    RuqLMConfig(rope_theta=500.0).save_pretrained(tmp_path)
    config = AutoConfig.from_pretrained(tmp_path, ctx_len=64, rope_parameters={"rope_type": "linear", "factor": 2.0})
    assert config.max_position_embeddings == 64
    assert config.rope_parameters == {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    assert AutoConfig.from_pretrained(tmp_path, rope_theta=7.0).rope_parameters["rope_theta"] == 7.0
    with pytest.raises(ValueError, match="rope_theta"):
        AutoConfig.from_pretrained(tmp_path, rope_theta=-1.0)


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(ValueError, match="ruq-5m"):
        preset("ruq-6m")


@pytest.mark.parametrize("name", ["ruq-2m", "nano-1m"])
def test_fresh_weights_follow_the_native_initialisation(name):
    torch.manual_seed(0)
    for key, weight in AutoModel.from_config(preset(name)).named_parameters():
        if weight.ndim == 2:
            expected = 0.02 / 8**0.5 if "o_proj" in key or "down_proj" in key else 0.02
            assert weight.std().item() == pytest.approx(expected, rel=0.03), key
        else:
            assert (weight == (0 if key.endswith("bias") else 1)).all(), key


@pytest.mark.parametrize(("name", "expected"), [("ruq-0.7m", (0.8, 50)), ("nano-1m", (1.0, 0))])
def test_the_native_sampling_defaults_survive_saving(name, expected, tmp_path):
    AutoModelForCausalLM.from_config(preset(name)).save_pretrained(tmp_path)
    settings = AutoModelForCausalLM.from_pretrained(tmp_path).generation_config
    assert (settings.do_sample, settings.temperature, settings.top_k, settings.eos_token_id) == (True, *expected, 2)
