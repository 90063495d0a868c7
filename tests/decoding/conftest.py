"""Ways to run one call on the kernel or on the stock loop, each of which fails if the other took it."""

import os
from unittest import mock

import pytest
import torch


def _generate(expected_sessions, model, *arguments, **options):
    from ruqlm_hf.decoding import decode

    with mock.patch.object(decode, "Session", wraps=decode.Session) as spy:
        output = model.generate(*arguments, **{"do_sample": False, "eos_token_id": None} | options)
    assert spy.call_count == expected_sessions
    return output


@pytest.fixture(scope="session")
def kernel():
    return lambda *arguments, **options: _generate(1, *arguments, **options)


@pytest.fixture(scope="session")
def declined():
    return lambda *arguments, **options: _generate(0, *arguments, **options)


@pytest.fixture(scope="session")
def stock(declined):
    return mock.patch.dict(os.environ, RUQLM_KERNEL="0")(lambda *arguments, **options: declined(*arguments, **options))


@pytest.fixture(scope="session")
def ids():
    """Builds a prompt of a shape."""
    return lambda *shape, vocab=96: torch.randint(3, vocab, shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="session")
def threads():
    """Has the kernel use a number of threads, whatever the machine has."""
    return lambda count: mock.patch("ruqlm_hf.decoding.session._thread_count", lambda work: count)


@pytest.fixture
def model(tiny_model):
    return tiny_model("ruqlm", tie_word_embeddings=False)
