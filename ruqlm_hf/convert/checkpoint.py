"""Read a checkpoint file as people save them, without running any code from it."""

import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ruqlm_base.errors import RuqLMError, first_line

from .weights import Weights, listing

SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
_WEIGHT_KEYS = ("model", "state_dict", "model_state_dict")
_PREFIXES = re.compile(r"^(?:_orig_mod\.|module\.)+")
# What training scripts pickle beside the weights: argument classes, paths, dates, versions and NumPy's numbers.
_PLAIN_DATA = re.compile(
    r"[\w.]+\.\w*(Args|Arguments|Config|Namespace)|pathlib[\w.]*\.\w*Path|datetime\.\w+"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))|torch\.torch_version\.TorchVersion"
)
_OTHER_FILES = {
    rb"(\xef\xbb\xbf)?version https://git-lfs": "a Git LFS pointer, not the weights; fetch them with `git lfs pull`",
    rb"\Z": "empty; copy or download it again",
    rb"GGUF": "a GGUF file, which can't be converted back; use the checkpoint that it was made from",
    rb"\x08.\x12": "an ONNX file, which can't be converted back; use the checkpoint that it was made from",
    rb"(?i)\s*<(!doctype|html)": "a web page, not the weights; download the raw file",
    rb"\x1f\x8b": "gzipped; unpack it first",
}


class Record:
    """Stands in for a pickled class or function: it keeps an object's fields, and runs nothing of it."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        fields = state[-1] if isinstance(state, tuple) and state else state  # a class with slots gives a pair
        self.fields = fields if isinstance(fields, dict) else {}

    def __repr__(self) -> str:
        return "a pickled object"


def read_checkpoint(file: Path) -> tuple[Weights, Mapping[str, Any]]:
    """The tensors, less the prefixes of compiled and distributed runs, and everything stored around them."""
    with file.open("rb") as handle:
        start = handle.read(64)
    if start[7:9] == b"\x00{":
        return _unprefixed(*_read_safetensors(file))
    if not start.startswith((b"PK\x03\x04", b"\x80")):
        kinds = (kind for pattern, kind in _OTHER_FILES.items() if re.match(pattern, start, re.DOTALL))
        raise RuqLMError(f"it is {next(kinds, 'neither a PyTorch checkpoint nor a safetensors file')}")
    stored = _read_pickle(file, zipped=start.startswith(b"PK"))
    if not isinstance(stored, Mapping):
        raise RuqLMError(f"it holds a {type(stored).__name__}, not a state dict")
    for holder in (*(stored.get(key) for key in _WEIGHT_KEYS), stored):
        if isinstance(holder, Mapping) and any(isinstance(x, torch.Tensor) and x.ndim == 2 for x in holder.values()):
            return _unprefixed({str(name): x for name, x in holder.items() if isinstance(x, torch.Tensor)}, stored)
    raise RuqLMError(
        f"it has no weights at the top or under {', '.join(_WEIGHT_KEYS)}; its keys are {listing([*map(str, stored)])}"
    )


def _read_safetensors(file: Path) -> tuple[Weights, dict[str, Any]]:
    try:
        with safe_open(file, "pt") as opened:
            tensors, metadata = {name: opened.get_tensor(name) for name in opened.keys()}, opened.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise RuqLMError(f"it is a truncated or damaged safetensors file ({error}); copy it again") from error
    for name, text in metadata.items():
        with suppress(ValueError, RecursionError):
            metadata[name] = json.loads(text)
    return tensors, metadata


def _read_pickle(file: Path, zipped: bool) -> Any:
    if zipped:
        _check_archive(file)
    allowed: list[Any] = []
    while True:
        try:
            # An open file, because torch picks another reader by a path's extension.
            with torch.serialization.safe_globals(allowed), file.open("rb") as handle:
                return torch.load(handle, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            if named is None:
                raise RuqLMError(
                    "it is damaged, or pickled in a way that can't be read safely; "
                    "save it again with torch.save(model.state_dict(), ...)"
                ) from error
            if not _PLAIN_DATA.fullmatch(named[1]) or (Record, named[1]) in allowed or len(allowed) > 30:
                raise RuqLMError(
                    f"it holds a pickled {named[1]}, and loading that could run code; "
                    "save it again with torch.save(model.state_dict(), ...)"
                ) from error
            allowed.append((Record, named[1]))
        except Exception as error:  # a damaged pickle fails in whichever way its bytes lead to
            raise RuqLMError(f"it is a truncated or damaged checkpoint ({first_line(error)[:80]})") from error


def _check_archive(file: Path) -> None:
    """torch reads no checksums, so a flipped bit in a weight would go unseen."""
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name.partition("/")[2] for name in archive.namelist()]
            if "data.pkl" not in names:
                raise RuqLMError("it is a zip archive, not a PyTorch checkpoint; unpack it first")
            if "constants.pkl" in names:
                raise RuqLMError("it is a TorchScript program; save the model's state_dict() instead")
            damaged = archive.testzip() if any(entry.CRC for entry in archive.infolist()) else None
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError, EOFError, RuntimeError) as error:
        raise RuqLMError("it is a truncated or damaged checkpoint; copy it again") from error
    if damaged:
        raise RuqLMError(f"it is a damaged checkpoint ({damaged} fails its checksum); copy it again")


def _unprefixed(tensors: Weights, stored: Mapping[str, Any]) -> tuple[Weights, Mapping[str, Any]]:
    plain: Weights = {}
    for name, tensor in tensors.items():
        # Compiling one block at a time leaves the prefix inside a name.
        short = _PREFIXES.sub("", name).replace("._orig_mod.", ".")
        if short in plain:
            raise RuqLMError(f"it holds {short} twice, under different prefixes")
        if tensor.is_meta or tensor.layout != torch.strided:
            raise RuqLMError(f"{name} is a sparse or meta tensor, not plain weights")
        plain[short] = tensor
    return plain, stored
