"""Publish a model's folder on the Hub, in one commit, and in private unless told otherwise."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, HTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import validate_repo_id

from ruqlm_base.errors import RuqLMError, first_line
from ruqlm_base.sources import Source, check_local

from .files import ADAPTER_FILES, MODEL_FILE, files_to_publish, named_after

logger = logging.getLogger(__name__)

_LOG_IN = "run `hf auth login`, or set HF_TOKEN, with a token that may write"


def push_model(
    model: Source, repo: str, public: bool = False, *, token: str | None = None, message: str = "Upload model"
) -> str:
    """Publish the folder `model` as `repo` (`owner/name`, or `name` under your account), and return its address.

    A new repository is private unless `public` is set. Without it, one that is already public gets nothing.
    """
    check_local(model)
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise RuqLMError(
            f"{repo!r} is no repository name; give owner/name, in letters, digits, '-', '_' and '.'"
        ) from None
    if not (token := token or get_token()):
        raise RuqLMError(f"no Hugging Face token was found; {_LOG_IN}")
    folder = Path(model)
    files = files_to_publish(folder)

    api = HfApi(token=token)
    with _explained(repo):
        address = api.create_repo(repo, private=not public, exist_ok=True)
        repo = address.repo_id
        found = api.model_info(repo)  # `private` above counts only if the repository is new
    if not found.private and not public:
        raise RuqLMError(f"{repo} is public, so nothing was uploaded; pass --public, or choose another name")

    files = named_after(files, folder, repo)
    present = {file.rfilename for file in found.siblings or []}
    stale = sorted(name for name in present - files.keys() if MODEL_FILE.fullmatch(name) or name in ADAPTER_FILES)
    logger.info(f"Uploading {', '.join(files)}")
    if stale:
        logger.info(f"Removing what is left of the earlier model: {', '.join(stale)}")
    added = [
        CommitOperationAdd(name, os.fspath(file) if isinstance(file, Path) else file) for name, file in files.items()
    ]
    with _explained(repo):
        api.create_commit(repo, [*added, *map(CommitOperationDelete, stale)], commit_message=message)
    if found.private and public:
        logger.warning(f"{repo} was private and stays so; its settings page can make it public, with all its history")
    return str(address)


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    """Turn the client's errors into one line each."""
    try:
        yield
    except HfHubHTTPError as error:
        status, said = error.response.status_code, " ".join((error.server_message or "no reason given").split())
        way_out = {
            401: f"the token is wrong or has expired: {_LOG_IN}",
            403: "check the owner's name, and that your token may write there",
        }.get(status, "try again later" if status == 429 or status >= 500 else "nothing was uploaded")
        raise RuqLMError(f"the Hub refused {repo} ({status}: {said}); {way_out}") from error
    except OfflineModeIsEnabled as error:
        raise RuqLMError(f"cannot push {repo} in offline mode; unset HF_HUB_OFFLINE") from error
    except (HTTPError, ConnectionError, TimeoutError) as error:
        raise RuqLMError(
            f"the connection to {constants.ENDPOINT} failed ({first_line(error)}); "
            f"{repo} gets all the files or none, so push again"
        ) from error
    except (ValueError, RuntimeError) as error:  # the card's metadata, an answer that is not the Hub's, or Xet's upload
        raise RuqLMError(f"cannot push {repo}: {' '.join(str(error).split())}") from error
