"""The fast loop behind `generate`, and streamed text on top of it. Numba is imported by the first call that uses it."""

from typing import Any

from torch import Tensor

from ruqlm_base.errors import RuqLMError

from ..models.generation import WindowedGenerationMixin
from .request import read_request
from .weights import Unsupported, read_weights


def install() -> None:
    """Let `generate` use the CPU kernel."""
    WindowedGenerationMixin.fast_decoder = _decode


def _decode(model: Any, input_ids: Tensor, int8: bool = False, **arguments: Any) -> Any:
    try:
        weights = read_weights(model, int8)
        request = read_request(weights, input_ids, **arguments)
    except Unsupported as reason:
        if int8:
            raise RuqLMError(f"int8=True needs the CPU kernel, which cannot be used here: {reason}") from None
        return None
    from .decode import decode

    return decode(weights, request)
