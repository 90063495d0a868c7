"""Gather the commands, and turn every expected failure into one line and an exit status."""

import io
import logging
import os
import re
import sys

import typer

from ruqlm_base.errors import RuqLMError

from .commands import convert, eval, export, generate, push, rope, sweep, tokenizer, train
from .console import NoteHandler, note

app = typer.Typer(
    help="Train, fine-tune, publish and run very small language models.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _module in (train, generate, eval, tokenizer, sweep, convert, export, push, rope):
    app.command(_module.__name__.rpartition(".")[2])(_module.command)


def run(arguments: list[str]) -> int:
    """Run one command line and return its exit status."""
    logger, handler = logging.getLogger("ruqlm_hf"), NoteHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        return app(arguments or ["--help"], prog_name="ruqlm", standalone_mode=False, obj=arguments) or 0
    except typer.TyperException as error:
        note(f"error: {error.format_message()}")
        return 2
    except RuqLMError as error:
        note(f"error: {error}")
        return 1
    except OSError as error:
        note(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        return 1
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        note("error: out of memory; use a smaller model, or when training a lower --batch-size or --context")
        return 1
    finally:
        logger.removeHandler(handler)


def main() -> None:
    """The entry point of `ruqlm`."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A file or a pipe gets UTF-8; a terminal gets what it can show, and escapes for the rest.
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.exit(run(sys.argv[1:]))
