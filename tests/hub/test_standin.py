"""The stand-in serves datasets as the real client expects."""

import io

import pyarrow
import pyarrow.parquet
import pytest
from datasets import load_dataset
from datasets.exceptions import DatasetNotFoundError


def test_datasets_stream_from_the_standin(hub):
    table = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["أ", "ب"]}), table)
    hub.seed("owner/table", {"data/train-00000-of-00001.parquet": table.getvalue()}, "datasets")
    hub.seed("owner/lines", {"train.jsonl": '{"text": "أ"}\n{"text": "ب"}\n'}, "datasets")
    for name in ("owner/table", "owner/lines"):
        assert [row["text"] for row in load_dataset(name, streaming=True)["train"]] == ["أ", "ب"]
    with pytest.raises(DatasetNotFoundError):
        load_dataset("owner/absent", streaming=True)
