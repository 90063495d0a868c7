"""Make the models known to the Auto classes and to PEFT, and switch the fast decoder on."""

from contextlib import suppress

import transformers

from . import decoding, models


def register() -> None:
    for config in (models.RuqLMConfig, models.NanoSLMConfig):
        transformers.AutoConfig.register(config.model_type, config, exist_ok=True)
        for kind in ("Model", "ForCausalLM", "ForSequenceClassification", "ForTokenClassification"):
            model = getattr(models, config.class_prefix + kind)
            getattr(transformers, model._auto_class).register(config, model, exist_ok=True)
    with suppress(ImportError):  # PEFT is optional
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as targets

        # Every projection: at these widths, Llama's default of q and v alone leaves too little to train.
        targets["nanoslm"] = ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"]
        targets["ruqlm"] = [*targets["nanoslm"], "gate_proj"]
    decoding.install()
