"""Forked children, in which a test may die, lose its rights or meet a limit."""

import os
import pickle
import warnings

import pytest

from tests.hub_standin import hub  # noqa: F401


@pytest.fixture
def in_child():
    """Calls a function in a fork of this process. Returns its result, its exception, or None if it was killed."""
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")

    def call(function):
        reading, writing = os.pipe()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            try:
                try:
                    outcome = function()
                except BaseException as error:
                    outcome = error
                os.write(writing, pickle.dumps(outcome))
            finally:
                os._exit(0)
        os.close(writing)
        with open(reading, "rb") as pipe:
            sent = pipe.read()
        os.waitpid(child, 0)
        return pickle.loads(sent) if sent else None

    return call
