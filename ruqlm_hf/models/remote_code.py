"""Put this code in a model's folder, so that the folder loads with `trust_remote_code=True`."""

import os
import re
import shutil
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_import_files


def check_room(module: str, folder: str | os.PathLike[str]) -> list[Path]:
    """The files of a module and of all it imports, or an error if they would replace someone's own in `folder`."""
    entry = Path(__file__).with_name(f"{module}.py")
    files = [entry, *map(Path, set(get_relative_import_files(entry)))]
    taken = [file.name for file in files if Path(folder, file.name).exists()]
    if taken and not any(Path(folder, f"modeling_{name}.py").exists() for name in ("ruqlm", "nanoslm")):
        raise FileExistsError(
            f"the model's code would replace {min(taken)} in {folder}; save it in a folder of its own"
        )
    return files


def copy_code(module: str, folder: str | os.PathLike[str]) -> None:
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    files = check_room(module, folder)
    for file in files:
        shutil.copyfile(file, folder / file.name)
    # Trainer pushes a checkpoint's weights from the folder above it, and would leave their code behind.
    if re.fullmatch(r"checkpoint-\d+", folder.name) and not any((folder.parent / f.name).exists() for f in files):
        copy_code(module, folder.parent)
