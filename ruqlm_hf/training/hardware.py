"""What a device is fast at. Every choice here follows from what the device is, never from a timing, so runs repeat."""

import ctypes
import os
import platform
import shutil
import sysconfig
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..models.configuration import DecoderConfig
from ..presets import count_parameters

# What training sustains, roughly. They size the default budget and the first estimate of a run's time.
_CPU_FLOPS = {torch.bfloat16: 3.8e11, torch.float32: 9e10}  # on one core
_GPU_FLOPS = 1e13
_COMPILE_AFTER_SECONDS = 1800


def fast_dtype(device: torch.device) -> torch.dtype:
    """The precision for matrix products. A CPU without bf16 instructions emulates them many times slower than fp32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    has_bf16 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if device.type == "cpu" and has_bf16 else torch.float32


def tokens_per_second(config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> float:
    """An estimate of training speed."""
    width, layers = config.hidden_size, config.num_hidden_layers
    products = 6 * count_parameters(config) + 7 * layers * width * min(config.max_position_embeddings, 512)
    if device.type != "cpu":
        return _GPU_FLOPS / products
    cores = torch.get_num_threads() ** 0.75  # small products do not spread perfectly
    elementwise_seconds = layers * (3.3e-6 + 2.6e-8 * width) + 5.6e-10 * config.vocab_size
    return cores / (products / _CPU_FLOPS.get(dtype, _CPU_FLOPS[torch.float32]) + elementwise_seconds)


def compiling_pays(config: DecoderConfig, tokens: float, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a run is long enough to repay compiling the blocks, and a C++ compiler is there to do it."""
    long = tokens / tokens_per_second(config, device, dtype) > _COMPILE_AFTER_SECONDS
    return device.type == "cpu" and long and has_compiler()


def has_compiler() -> bool:
    """torch compiles for a CPU with g++ and Python's headers."""
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return platform.system() == "Linux" and headers and bool(shutil.which(os.environ.get("CXX", "g++")))


def wide_products() -> AbstractContextManager[Any]:
    """For passes without gradients. torch's fp32 products come from MKL, which uses half of an AMD CPU's AVX-512."""
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    return _OneDNNLinear() if wide else nullcontext()


class _OneDNNLinear(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and not (kwargs or types):
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            if x.is_cpu and x.numel() and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
                return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return func(*args, **kwargs or {})


def keep_freed_memory() -> None:
    """Stop glibc handing each step's buffers back to the system, only to fault them in again on the next step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 1 << 25)
