"""One whole run: a user's text in, a model folder out."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from ruqlm_base.errors import import_extra
from ruqlm_base.outputs import locked, replacing
from ruqlm_base.sources import Source, is_hub_id

from ..data.corpus import Corpus
from ..data.encoding import start_id
from ..data.reader import Sources
from ..data.tokenizer import load_tokenizer, save_tokenizer
from ..decoding.text import generate_text
from ..hub.card import PLOT, write_card
from ..loading import load_model
from .arguments import RuqLMTrainingArguments
from .evaluation import Scores
from .loop import Passes, RunTrainer, rows_loss
from .plots import plot_run
from .preparation import Prepared, check_tools, prepare, read_corpus
from .processes import from_first_process, is_first_process
from .progress import Curve, Reporter, short_count, short_time, write_curve
from .run_folder import METRICS, RUN, RunFolder, write_json
from .settings import Plan, Settings, new_config

logger = logging.getLogger(__name__)

_OVERFIT_MARGIN = 1.01  # a smaller rise of the loss is noise


@dataclass(frozen=True)
class TrainResult:
    """The scores are the saved model's, on the held-out text. `sample` is None for a run that had finished before."""

    folder: Path
    loss: float
    perplexity: float
    bits_per_byte: float
    tokens: int
    seconds: float
    overfitted: bool
    sample: str | None = None


def train_model(
    data: Sources | Corpus | None = None,
    out: Source = "runs/model",
    *,
    base: Source | None = None,
    tokenizer: Source | None = None,
    validation: Sources | None = None,
    text_field: str | None = None,
    device: str | None = None,
    resume: bool = False,
    force: bool = False,
    save_every: float = 60,
    report_to: str | Sequence[str] = "none",
    progress: bool = True,
    **choices: Any,
) -> TrainResult:
    """Train on files, folders or Hub datasets (by default the sample stories), and write a model folder to `out`.

    `base` names a model to fine-tune. `choices` are the fields of `Settings`, such as `preset`, `tokens` and `seed`.
    """
    settings = Settings(**choices)
    settings.check(fine_tuning=base is not None, has_tokenizer=tokenizer is not None)
    target, reporters = check_tools(settings, device, report_to)
    model = None if base is None else load_model(base)

    with ExitStack() as held:

        def get_ready() -> Prepared | dict[str, Any]:
            folder = RunFolder(held.enter_context(locked(out)))
            earlier = folder.earlier_run(resume, force)
            given = load_tokenizer(source) if (source := base or tokenizer) else None
            return prepare(folder, earlier, read_corpus(data, text_field, validation), settings, model, given, target)

        ready = from_first_process(get_ready, target)
        folder = RunFolder(Path(out))
        if not isinstance(ready, Prepared):
            logger.info(f"{out} has finished already, and is left as it is")
            return TrainResult(folder.path, **ready["result"])
        settings, plan = Settings(**ready.run["settings"]), Plan(**ready.run["plan"])
        torch.manual_seed(settings.seed or 0)
        model = _new_model(plan, ready.tokenizer) if model is None else _adapted(model, settings, plan)

        reporter = Reporter(folder.metrics, plan.batch_size * plan.context, progress)
        checks = _count_checks(plan)
        trainer = RunTrainer(
            folder,
            ready.held_out,
            max(plan.steps * plan.batch_size // (10 * checks), 16),  # so the checks cost about 3% of the run
            save_every,
            model=model,
            args=_arguments(folder, settings, plan, target, checks, reporters),
            train_dataset=Passes(ready.train, plan.steps * plan.batch_size, settings.seed or 0),
            callbacks=[reporter] * is_first_process(),
        )
        held.callback(reporter.close)
        trainer.run()
        reporter.close()

        def finish() -> TrainResult:
            vars(model).pop("forward", None)  # accelerate's autocast wrapper: the saved model is scored in fp32
            trained = model.merge_and_unload() if settings.lora else model
            return _finish(folder, trained.eval(), ready, reporter.curve, base)

        return from_first_process(finish, target)


def _new_model(plan: Plan, tokenizer: PreTrainedTokenizerFast) -> PreTrainedModel:
    assert plan.preset is not None
    ids = {"bos_token_id": start_id(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    ids["pad_token_id"] = tokenizer.pad_token_id
    return AutoModelForCausalLM.from_config(
        new_config(plan.preset, len(tokenizer), plan.context, dropout=plan.dropout, **ids)
    )


def _adapted(model: PreTrainedModel, settings: Settings, plan: Plan) -> Any:
    model.config.dropout = plan.dropout
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = plan.dropout
    if not settings.lora:
        return model
    peft, rank = import_extra("peft", "lora"), settings.lora_rank or 16
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, task_type="CAUSAL_LM"))


def _count_checks(plan: Plan) -> int:
    """Held-out checks: more where many passes may overfit, and the best step has to be found."""
    return min(max(round(2 * plan.passes), 8), 40, plan.steps)


def _arguments(
    folder: RunFolder, settings: Settings, plan: Plan, device: torch.device, checks: int, reporters: list[str]
) -> RuqLMTrainingArguments:
    args = RuqLMTrainingArguments(
        output_dir=str(folder.checkpoints),
        max_steps=plan.steps,
        per_device_train_batch_size=plan.batch_size // plan.processes,
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        muon=settings.optimizer != "adamw",
        passes=plan.passes,
        use_cpu=device.type == "cpu",
        bf16=plan.precision == "bf16",
        fp16=plan.precision == "fp16",
        compile_blocks=plan.compile,
        seed=settings.seed or 0,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        logging_steps=min(max(plan.steps // 100, 1), 20),
        eval_strategy="steps",
        eval_on_start=plan.preset is None and folder.latest() is None,  # the starting model may stay the best
        log_level_replica="error",
        eval_steps=-(-plan.steps // checks),
        save_strategy="no",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to=reporters,
        run_name=folder.path.resolve().name,
    )
    args._n_gpu = min(args.n_gpu, 1)  # one process trains on one GPU; DataParallel would multiply the batch
    return args


def _finish(
    folder: RunFolder, model: PreTrainedModel, ready: Prepared, curve: Curve, base: Source | None
) -> TrainResult:
    """Score the best weights on all the held-out text, then replace the folder's contents in one step."""
    plan, held_out = Plan(**ready.run["plan"]), ready.held_out
    nats, scored = rows_loss(model, held_out, np.arange(len(held_out)))
    scores = Scores.from_total(nats, 0, held_out.bytes, scored)
    best_loss, best_step = folder.best()
    tokens, last = best_step * plan.batch_size * plan.context, curve[-1]
    overfitted = _explain_best(curve, best_loss, tokens)
    result = {name: getattr(scores, name) for name in ("loss", "perplexity", "bits_per_byte")}
    result |= {"tokens": tokens, "seconds": last["seconds"], "overfitted": overfitted}
    sample = generate_text(model, ready.tokenizer, max_new_tokens=160, seed=0)
    training = {
        "Tokens": tokens,
        "Passes over the text": f"{plan.passes * best_step / plan.steps:.2g}",
        "Batch": f"{plan.batch_size} rows of {plan.context} tokens",
        "Precision": plan.precision,
        "Time": short_time(last["seconds"]),
    }
    with replacing(folder.path) as staging:
        model.save_pretrained(staging)
        save_tokenizer(ready.tokenizer, staging)
        write_curve(staging / METRICS, curve)
        write_json(staging / RUN, ready.run | {"result": result})
        plot_run(curve, tokens, staging / PLOT)
        write_card(
            staging,
            model.config,
            name=folder.path.resolve().name,
            scores=asdict(scores),
            training=training,
            sample=sample if ready.synthetic and base is None else None,  # a sample can quote private text
            base_model=str(base) if base and is_hub_id(base) else None,
            synthetic=ready.synthetic,
            chat=ready.has_answers,
        )
    return TrainResult(folder.path, **result, sample=sample)


def _explain_best(curve: Curve, best_loss: float, best_tokens: int) -> bool:
    """Say why the saved model is not the last one, if that matters, and return whether the run overfitted."""
    training, last_loss = [point["loss"] for point in curve if "loss" in point], curve[-1]["eval_loss"]
    rose, learned = last_loss > best_loss * _OVERFIT_MARGIN, training[-1] < training[0]
    if rose:
        cause, cure = ("overfitted", "more text or fewer --tokens") if learned else ("diverged", "a lower --lr")
        logger.warning(
            f"The run {cause}: held-out loss rose from {best_loss:.3f} at {short_count(best_tokens)} tokens to "
            f"{last_loss:.3f}. The best model is kept; {cure} would give a better one"
        )
    if not best_tokens:
        logger.warning("No step beat the starting model on the held-out text, so its weights are saved unchanged")
    return rose and learned
