"""Run a script in a process that cannot import this project, as on a machine that has only transformers."""

import os
import subprocess
import sys
from pathlib import Path

# `lift_ban()` lets the script import the project after all.
_PRELUDE = """
import sys
_OURS = ("ruqlm_hf", "ruqlm_base", "ruqlm_cli")
sys.modules.update(dict.fromkeys(_OURS))
def lift_ban():
    for name in _OURS:
        del sys.modules[name]
    sys.path.append(sys.argv[1])
"""


def run_clean(script, folder):
    """Run `script` in `folder`, with nobody to answer a prompt, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", _PRELUDE + script, str(Path(__file__).parents[1])],
        cwd=folder,
        env=os.environ | {"HF_MODULES_CACHE": str(folder / "modules")},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
