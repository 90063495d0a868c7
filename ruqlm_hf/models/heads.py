"""The heads on a backbone: next-token prediction, and classification of texts or of tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, GenerationConfig
from transformers.modeling_outputs import CausalLMOutputWithPast, SequenceClassifierOutput, TokenClassifierOutput
from transformers.modeling_utils import slice_logits_to_keep
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import can_return_tuple

from .backbone import Backbone, DecoderPreTrainedModel
from .configuration import DecoderConfig
from .generation import WindowedGenerationMixin
from .loss import IGNORED, average, fused_cross_entropy, next_tokens, summed_cross_entropy
from .masking import causal_mask


class CausalLM(DecoderPreTrainedModel, WindowedGenerationMixin):
    _auto_class = "AutoModelForCausalLM"
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
    backbone_class: type[Backbone]
    sampling: dict[str, float]
    create_masks_for_generate = staticmethod(causal_mask)

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.model = self.backbone_class(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        ids = {name: getattr(config, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
        self.generation_config = GenerationConfig(do_sample=True, use_cache=True, **self.sampling, **ids)
        # Trainer goes by this class name and this table to learn that labels are shifted, when it counts or smooths.
        self.loss_type = "ForCausalLM"
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault(config.model_type, f"{config.class_prefix}ForCausalLM")
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        loss_only: bool = False,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """`labels` are shifted here. With `loss_only`, no logits come back, which saves most time and memory."""
        targets = kwargs.pop("shift_labels", None)
        if targets is None and labels is not None:
            targets = next_tokens(labels)
        if loss_only and targets is None:
            raise ValueError("loss_only needs labels")
        use_cache = False if loss_only else use_cache
        kwargs["return_dict"] = True
        out = self.model(input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, **kwargs)
        hidden = slice_logits_to_keep(out.last_hidden_state, logits_to_keep)
        logits = loss = None
        if not loss_only:
            logits = self.lm_head(hidden)
        if targets is not None:
            total = (
                fused_cross_entropy(self.lm_head, hidden, targets)
                if logits is None
                else summed_cross_entropy(logits, targets)
            )
            loss = average(total, targets, num_items_in_batch)
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, cache=out.cache, hidden_states=out.hidden_states, attentions=out.attentions
        )


class Classifier(DecoderPreTrainedModel):
    """Scores every token. A subclass says which scores count, and their loss."""

    backbone_class: type[Backbone]
    output_class: type

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.model = self.backbone_class(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()

    def pool(self, logits: Tensor, input_ids: Tensor | None, attention_mask: Tensor | None) -> Tensor:
        return logits

    def loss(self, logits: Tensor, labels: Tensor, count: Tensor | int | None) -> Tensor:
        return average(summed_cross_entropy(logits, labels), labels, count)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> Any:
        kwargs |= {"inputs_embeds": inputs_embeds, "use_cache": False, "return_dict": True}
        out = self.model(input_ids, attention_mask, position_ids, **kwargs)
        logits = self.pool(self.score(out.last_hidden_state), input_ids, attention_mask)
        loss = None if labels is None else self.loss(logits, labels, num_items_in_batch)
        return self.output_class(loss=loss, logits=logits, hidden_states=out.hidden_states, attentions=out.attentions)


class TokenClassifier(Classifier):
    _auto_class = "AutoModelForTokenClassification"
    output_class = TokenClassifierOutput


class SequenceClassifier(Classifier):
    _auto_class = "AutoModelForSequenceClassification"
    output_class = SequenceClassifierOutput

    def pool(self, logits: Tensor, input_ids: Tensor | None, attention_mask: Tensor | None) -> Tensor:
        """The scores of each row's last real token: the only one that has seen the whole text."""
        if attention_mask is not None and attention_mask.ndim == 2:
            real = attention_mask != 0
        elif input_ids is not None and self.config.pad_token_id is not None:
            real = input_ids != self.config.pad_token_id
        else:
            return logits[:, -1]
        last = real.to(logits.device).cumsum(-1).argmax(-1)
        return logits[torch.arange(len(logits), device=logits.device), last]

    def loss(self, logits: Tensor, labels: Tensor, count: Tensor | int | None) -> Tensor:
        if self.config.problem_type is None:
            kind = "multi_label_classification" if labels.shape == logits.shape else "single_label_classification"
            self.config.problem_type = "regression" if self.num_labels == 1 else kind
        if self.config.problem_type == "single_label_classification":
            return super().loss(logits, labels, count)
        logits, labels = logits.float(), labels.to(logits.device, torch.float32).view_as(logits)
        if self.config.problem_type == "regression":  # where -100 is a value like any other
            count = labels.numel() if count is None else count
            return average(F.mse_loss(logits, labels, reduction="sum"), labels, count)
        total = F.binary_cross_entropy_with_logits(logits, labels, (labels != IGNORED).float(), reduction="sum")
        return average(total, labels, count)
