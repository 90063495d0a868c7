"""How kernel code is compiled, cached on disk, and extended with LLVM instructions."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.registry import cpu_target
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
X86 = _TRIPLE.startswith("x86_64")
# Floats in a vector register. LLVM lowers vectors of any width for any CPU, so this only tunes.
LANES = 16 if "+avx512bw" in _FEATURES else 8 if "+avx2" in _FEATURES else 4
REGISTERS = 16 if X86 and LANES < 16 else 32

# Numba notices a change in a cached function's own file only, so the name it is cached under covers all of them.
_SOURCES = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:12]


def helper(function: Callable[..., Any]) -> Any:
    """Mark a function that only compiled code calls."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)(function)


def entry(signature: Any) -> Callable[[Callable[..., Any]], Callable[[], int]]:
    """Turn a function into one that returns its machine code's address, and compiles or loads it on first use."""

    def decorate(function: Callable[..., Any]) -> Callable[[], int]:
        function.__qualname__ += f"_{_VERSION}"

        @cache
        def compiled() -> Any:
            try:
                return numba.cfunc(signature, cache=True, error_model="numpy", _nrt=False)(function)
            except (RuntimeError, OSError):  # neither the install nor the user's cache folder takes a file
                return numba.cfunc(signature, error_model="numpy", _nrt=False)(function)

        return lambda: compiled().address

    return decorate


def instruction(*signatures: Any, name: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Let compiled code call `f(*arguments)`, where `f(builder, *arguments)` writes the LLVM instructions."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if signature.return_type == numba.void else result

        template = type(emit.__name__, (ConcreteTemplate,), {"key": name or emit, "cases": list(signatures)})
        infer_global(name or emit, numba.types.Function(template))
        for signature in signatures:
            lower_builtin(name or emit, *signature.args)(lower)
        return emit

    return decorate
