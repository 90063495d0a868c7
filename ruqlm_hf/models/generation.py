"""What `generate` adds to the stock one: a moving window past the context, and a seam for faster loops."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, GenerationMixin, MaxLengthCriteria

OWN_OPTIONS = ("window_stride", "int8")
_STEP_ARGUMENTS = {"cache", "logits_to_keep", "next_sequence_length", "position_ids", "use_cache"}

_mode_lock = threading.Lock()
_calls: Counter[nn.Module] = Counter()
_paused: dict[nn.Module, list[nn.Module]] = {}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch training mode off until the last of any concurrent callers is done, then restore it for each module."""
    with _mode_lock:
        training = [module for module in model.modules() if module.training]
        for module in training:
            module.training = False
        _paused.setdefault(model, []).extend(training)
        _calls[model] += 1
    try:
        yield
    finally:
        with _mode_lock:
            _calls[model] -= 1
            if not _calls[model]:
                del _calls[model]
                for module in _paused.pop(model):
                    module.training = True


def window_start(length: Tensor, context: int, stride: int) -> Tensor:
    """How many tokens a row of `length` has dropped: the fewest whole strides that make it fit the context."""
    return (length - context + stride - 1).clamp(min=0) // stride * stride


class WindowedGenerationMixin(GenerationMixin):
    """`generate` as in transformers, with two more options.

    Past the context, each token is predicted from the last `max_position_embeddings` tokens of its row, with positions
    restarting at 0. That costs a full pass a token. `window_stride=N` drops N tokens at a time instead, and so costs a
    full pass every N. `int8=True` decodes with 8-bit weights, and needs the ruqlm-hf package and a CPU.
    """

    # Set by the installed package. It takes the arguments of `_sample`, and returns None for a call that it declines.
    fast_decoder: Callable[..., Any] | None = None

    @wraps(GenerationMixin.generate, assigned=("__doc__",))
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with evaluating(self):
            return super().generate(*args, **kwargs)

    def _sample(self, input_ids: Tensor, **kwargs: Any) -> Any:
        output = self.fast_decoder(input_ids, **kwargs) if self.fast_decoder else None
        return super()._sample(input_ids, **kwargs) if output is None else output

    def _assisted_decoding(self, input_ids: Tensor, inputs_tensor: Tensor | None = None, **kwargs: Any) -> Any:
        """Drafts are checked in one pass, which is wrong once each token has a window of its own."""
        options = {name: kwargs.pop(name) for name in OWN_OPTIONS if name in kwargs}
        length = kwargs["generation_config"].max_length
        if inputs_tensor is not None:
            length += inputs_tensor.shape[1] - input_ids.shape[1]  # a prompt of embeddings is not in `max_length`
        if length <= self.config.max_position_embeddings and not options.get("int8"):
            return super()._assisted_decoding(input_ids, inputs_tensor=inputs_tensor, **kwargs)
        for name in ("assistant_model", "assistant_tokenizer", "tokenizer"):
            kwargs.pop(name, None)
        return self._sample(input_ids, **kwargs, **options)

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        window_stride: int | None = None,
        int8: bool = False,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """The next inputs of `forward`: the stock ones inside the context, and each row's window past it."""
        if int8:
            raise ValueError("int8=True needs the ruqlm-hf package, imported, and greedy search or sampling on a CPU")
        context = self.config.max_position_embeddings
        given = (input_ids, attention_mask, kwargs.get("position_ids"))
        width = max(tensor.shape[-1] for tensor in given if tensor is not None)
        if width > context:
            real = input_ids.new_ones(len(input_ids), width) if attention_mask is None else attention_mask
            if real.count_nonzero(dim=-1).max() > context:
                return self._window_inputs(input_ids, real != 0, inputs_embeds, window_stride or 1, **kwargs)
        usual = kwargs.keys() == _STEP_ARGUMENTS and type(kwargs["cache"]) is DynamicCache
        if usual and kwargs["next_sequence_length"] == 1 and input_ids.device == self.device:
            del kwargs["next_sequence_length"]  # the stock method would cost a twentieth of a small model's step
            positions = kwargs.pop("position_ids")[..., -1:]
            if attention_mask is not None or positions.ne(kwargs["cache"].get_seq_length()).any():
                kwargs["position_ids"] = positions
            return {"input_ids": input_ids[:, -1:], "attention_mask": attention_mask, **kwargs}
        return super().prepare_inputs_for_generation(
            input_ids, attention_mask=attention_mask, inputs_embeds=inputs_embeds, **kwargs
        )

    def _window_inputs(
        self, input_ids: Tensor, real: Tensor, inputs_embeds: Tensor | None, stride: int, **kwargs: Any
    ) -> dict[str, Any]:
        context, cache = self.config.max_position_embeddings, kwargs.get("cache")
        counts = real.cumsum(-1)  # [batch, width]
        dropped = window_start(counts[:, -1:], context, stride)
        live = real & (counts > dropped)
        live = live[:, int(live.any(0).int().argmax()) :]
        width = live.shape[1]
        kwargs["attention_mask"] = None if live.all() else live.long()
        kwargs["position_ids"] = (live.cumsum(-1) - 1) * live

        moved = (dropped != window_start(counts[:, -1:] - 1, context, stride)).any()
        one_step = kwargs.get("next_sequence_length") == 1 and not kwargs.get("is_first_iteration")
        if cache is not None and one_step and not moved and cache.get_seq_length() == width - 1:
            return super().prepare_inputs_for_generation(input_ids, **kwargs)

        if inputs_embeds is not None:
            written = input_ids[:, input_ids.shape[1] - (real.shape[1] - inputs_embeds.shape[1]) :]
            written = self.get_input_embeddings()(written.to(inputs_embeds.device))
            kwargs.update(inputs_embeds=torch.cat([inputs_embeds, written], dim=1), is_first_iteration=True)
        elif input_ids.shape[1] < width:
            raise ValueError(f"past the context of {context} tokens, pass the whole sequence along with the cache")
        if cache is not None:
            cache.reset()
        return super().prepare_inputs_for_generation(input_ids, **{**kwargs, "next_sequence_length": width})

    def _prefill(self, input_ids: Tensor, generation_config: GenerationConfig, *args: Any, **kwargs: Any) -> Any:
        if generation_config.prefill_chunk_size and input_ids.shape[1] > self.config.max_position_embeddings:
            generation_config.prefill_chunk_size = None  # only the prompt's end is read
        return super()._prefill(input_ids, generation_config, *args, **kwargs)

    def _prepare_generation_config(self, generation_config: GenerationConfig | None, **kwargs: Any) -> Any:
        config, model_kwargs = super()._prepare_generation_config(generation_config, **kwargs)
        # Trainer saves `use_cache: false` with the model, so only the caller can turn the cache off.
        config.use_cache = kwargs.get("use_cache", getattr(generation_config, "use_cache", None)) is not False
        model_kwargs.update({name: getattr(config, name) for name in OWN_OPTIONS if hasattr(config, name)})
        return config, model_kwargs

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        stride, context = model_kwargs.get("window_stride"), self.config.max_position_embeddings
        if stride is not None and not (isinstance(stride, int) and 1 <= stride <= context):
            raise ValueError(f"window_stride must be a whole number from 1 to the context, {context}; got {stride!r}")
        super()._validate_model_kwargs({key: value for key, value in model_kwargs.items() if key not in OWN_OPTIONS})

    def _get_logits_processor(self, generation_config: GenerationConfig, *args: Any, **kwargs: Any) -> Any:
        if generation_config.temperature == 0:
            generation_config.do_sample = False
        return super()._get_logits_processor(generation_config, *args, **kwargs)

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> Any:
        criteria = super()._get_stopping_criteria(*args, **kwargs)
        for criterion in criteria:
            if isinstance(criterion, MaxLengthCriteria):
                criterion.max_position_embeddings = None  # its warning about passing the context does not apply
        return criteria
