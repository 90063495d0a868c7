"""The package works from a wheel and from a git URL, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_trains_and_generates(tmp_path, route):
    def call(*command, **options):
        done = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", cwd=tmp_path, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs"))
    if route == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", source)
        [requirement] = (tmp_path / "dist").glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
            call(*git, *step)
        requirement = f"git+{source.as_uri()}"
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    shutil.rmtree(source)

    def files(root):
        found = (file for package in root.glob("ruqlm_*/__init__.py") for file in package.parent.rglob("*"))
        return {file.relative_to(root) for file in found if file.is_file() and "__pycache__" not in file.parts}

    assert files(site) == files(ROOT)
    environment = os.environ | {"PYTHONPATH": str(site)}
    where = "import importlib.util as u; print(u.find_spec('ruqlm_hf').origin)"
    assert call(sys.executable, "-c", where, env=environment).startswith(str(site))
    assert "Held-out loss" in call(site / "bin/ruqlm", "train", "--tokens", "20k", "--out", "model", env=environment)
    text = call(site / "bin/ruqlm", "generate", "model", "كان", "--seed", "1", env=environment)
    assert text.startswith("كان") and len(text.split()) > 1
