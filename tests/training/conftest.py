import json

import pytest

from ruqlm_hf.data.stories import sample_stories


@pytest.fixture(scope="session")
def stories(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "stories.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in sample_stories(24)))
    return file


@pytest.fixture(scope="session")
def short_run(stories):
    """The command line of a run of 12 steps with dropout, less its --out."""
    sizes = ["--tokens", "768", "--context", "32", "--batch-size", "2", "--vocab-size", "300"]
    return ["train", str(stories), "--preset", "ruq-0.7m", *sizes, "--dropout", "0.1"]
