"""From a user's request to a run that is ready to start or resume: tokenizer, rows and plan."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast
from transformers.integrations import get_available_reporting_integrations

from ruqlm_base.errors import RuqLMError, import_extra

from ..data.corpus import Corpus
from ..data.reader import Sources
from ..data.rows import TokenRows
from ..data.stories import sample_stories
from ..data.tokenizer import load_tokenizer, train_tokenizer
from ..loading import check_memory, choose_device
from ..presets import count_parameters, preset
from .evaluation import check_vocabulary
from .hardware import tokens_per_second
from .processes import process_count
from .progress import short_count, short_time
from .run_folder import RunFolder, check_unchanged, describe_run
from .settings import PRECISIONS, Plan, Settings, choose_precision, choose_preset, make_plan, new_config

logger = logging.getLogger(__name__)

_TRAINING_BYTES = 16  # a parameter's weight, gradient and optimizer state
_LONGEST_DEFAULT_ROW = 512
_SAMPLE_STORIES = 6000


@dataclass(frozen=True)
class Prepared:
    run: dict[str, Any]  # as in run.json
    tokenizer: PreTrainedTokenizerFast
    train: TokenRows
    held_out: TokenRows
    has_answers: bool
    synthetic: bool


class SampleCorpus(Corpus):
    """The built-in stories, which a model's card must call synthetic."""


def read_corpus(data: Sources | Corpus | None, text_field: str | None, validation: Sources | None) -> Corpus:
    if (data is None or isinstance(data, Corpus)) and (validation or text_field):
        raise RuqLMError("--validation and --text-field need files to train on")
    if data is None:
        logger.info("No data was given, so this trains on the built-in sample: synthetic Arabic children's stories")
        return SampleCorpus.from_texts(sample_stories(_SAMPLE_STORIES))
    return data if isinstance(data, Corpus) else Corpus.from_sources(data, text_field, validation)


def check_tools(
    settings: Settings, device: str | None, report_to: str | Sequence[str]
) -> tuple[torch.device, list[str]]:
    """Refuse what this machine lacks, and return the device and the integrations to report to."""
    target = choose_device(device)
    choose_precision(settings, target)
    if target.index:
        raise RuqLMError(f"to train on {target}, set CUDA_VISIBLE_DEVICES={target.index} and pass --device cuda")
    if settings.lora:
        import_extra("peft", "lora")
    names = {name.strip() for name in (report_to.split(",") if isinstance(report_to, str) else report_to)} - {
        "",
        "none",
    }
    if names and (missing := names - set(installed := get_available_reporting_integrations())):
        raise RuqLMError(
            f"--report-to {min(missing)} is not installed; here there is: {', '.join(installed) or 'none'}"
        )
    return target, sorted(names)


def prepare(
    folder: RunFolder,
    earlier: dict[str, Any] | None,
    corpus: Corpus,
    settings: Settings,
    base: PreTrainedModel | None,
    tokenizer: PreTrainedTokenizerFast | None,
    device: torch.device,
) -> Prepared | dict[str, Any]:
    """Nothing is written until every check has passed. For a run that has finished already, returns its record."""
    inputs = {"data": corpus.digest, "--from model": _model_digest(base), "tokenizer": tokenizer_digest(tokenizer)}
    sample = isinstance(corpus, SampleCorpus)
    if earlier is not None:
        check_unchanged(earlier, settings, inputs, folder.path)
        if "result" in earlier:
            return earlier
        plan, tokenizer = Plan(**earlier["plan"]), load_tokenizer(folder.tokenizer)
        if plan.processes != process_count():
            raise RuqLMError(f"{folder.path}: the number of processes was {plan.processes}; resume with as many")
        logger.info(f"Resuming {folder.path}")
        return Prepared(earlier, tokenizer, *corpus.tokenize(tokenizer, plan.context), corpus.has_answers, sample)

    logger.info(f"Text: {corpus.documents:,} document(s), {short_count(corpus.bytes)}B")
    name = settings.preset
    if base is None:
        shape = preset(name or "ruq-0.7m")
        tokenizer = tokenizer or fit_tokenizer(corpus, settings, shape.vocab_size)
        context = settings.context or shape.max_position_embeddings
    else:
        limit = base.config.max_position_embeddings
        context = settings.context or min(limit, _LONGEST_DEFAULT_ROW)
        if context > limit:
            raise RuqLMError(f"--context {context} is longer than the model's own, {limit}")
        check_vocabulary(base, tokenizer)
    assert tokenizer is not None
    train, held_out = corpus.tokenize(tokenizer, context)
    if base is None:
        name = name or ("ruq-0.7m" if sample else choose_preset(settings, len(tokenizer), train.tokens, device))
    config = new_config(name, len(tokenizer), context) if name else base.config  # type: ignore[union-attr]
    check_memory(config, _TRAINING_BYTES, name or "--from")
    plan = make_plan(settings, name, config, len(train), context, device, process_count(), sample)

    speed = tokens_per_second(config, device, PRECISIONS[plan.precision]) * plan.processes
    kind = f"{name}, from scratch" if name else "fine-tuning with LoRA" if settings.lora else "fine-tuning"
    logger.info(f"Model: {kind}; {count_parameters(config):,} parameters, a vocabulary of {len(tokenizer):,}")
    logger.info(
        f"Plan: {short_count(plan.tokens)} tokens ({plan.passes:.2g} passes) in {plan.steps:,} steps of "
        f"{plan.batch_size} x {context}, on {device} in {plan.precision}; about {short_time(plan.tokens / speed + 2)}"
    )
    run = describe_run(settings, inputs, plan)
    folder.begin(run, tokenizer)
    return Prepared(run, load_tokenizer(folder.tokenizer), train, held_out, corpus.has_answers, sample)


def fit_tokenizer(corpus: Corpus, settings: Settings, default_size: int) -> PreTrainedTokenizerFast:
    """A tokenizer that has seen the training part only."""
    logger.info("Training the tokenizer")
    size = settings.vocab_size or default_size
    return train_tokenizer(corpus.tokenizer_texts(), size, bool(settings.strip_diacritics))


def tokenizer_digest(tokenizer: PreTrainedTokenizerFast | None) -> str | None:
    if tokenizer is None:
        return None
    return hashlib.sha256(repr((tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template)).encode()).hexdigest()


def _model_digest(model: PreTrainedModel | None) -> str | None:
    if model is None:
        return None
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().contiguous().numpy())
    return digest.hexdigest()
