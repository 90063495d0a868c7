"""Let the first of several processes do a job for all, under `torchrun` or `accelerate launch`."""

import atexit
import gc
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import PartialState

from ruqlm_base.errors import RuqLMError

T = TypeVar("T")


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_first_process() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def from_first_process(job: Callable[[], T], device: torch.device) -> T:
    """Every process gets the job's result, or its refusal, so that none is left waiting."""
    if process_count() == 1:
        return job()
    if not torch.distributed.is_initialized():
        PartialState(cpu=device.type == "cpu", timeout=timedelta(hours=6))  # tokenising a large corpus takes a while
        atexit.register(_leave)
    outcome: list[Any] = [None]
    if is_first_process():
        try:
            outcome = [job()]
        except (RuqLMError, OSError) as error:
            outcome = [error]
    try:
        torch.distributed.broadcast_object_list(outcome)
    except FileNotFoundError as error:  # rows travel as the path of their token file
        raise RuqLMError(f"{error.filename} is not on this machine; set RUQLM_CACHE to a shared folder") from error
    torch.distributed.barrier()  # gloo's threads let go of the tensors meanwhile; at exit, that would abort Python
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def _leave() -> None:
    """Stop the group's threads while the interpreter is still whole."""
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    gc.collect()
