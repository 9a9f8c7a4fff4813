"""Run one baseline: fine-tune it if it is of that kind, write its comments, and report on them."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import set_seed

from visp_trl.context.extraction import fill_context
from visp_trl.context.specs import choose_extractors
from visp_trl.data.demo import demo_folder
from visp_trl.data.posts import read_posts
from visp_trl.data.rows import Row
from visp_trl.data.splits import by_split
from visp_trl.errors import UserError
from visp_trl.experiments import fine_tuned, prompted
from visp_trl.experiments.writers import Writer
from visp_trl.generation.selection import Candidate
from visp_trl.models.pretrained import public_name
from visp_trl.pipeline.evaluate import Subject, check_judge, load_detector, write_report
from visp_trl.pipeline.run_folder import fingerprint
from visp_trl.runtime import autocast, default_device, derive_seed, resolve_precision, set_threads, tune_allocator
from visp_trl.settings.baselines import BaselineSettings
from visp_trl.settings.loading import column_map
from visp_trl.settings.schema import PARTS, ReportSettings
from visp_trl.storage import FORMAT_VERSION, atomic, check_format, read_json, write_json

logger = logging.getLogger(__name__)

_KINDS: dict[str, Any] = {
    "causal": fine_tuned.Causal,
    "seq2seq": fine_tuned.Seq2Seq,
    "captioner": fine_tuned.Captioner,
    "completion": prompted.Completion,
    "chat": prompted.Chat,
    "vision_chat": prompted.VisionChat,
}
_SCHEDULE = {"num_train_epochs", "max_steps", "per_device_train_batch_size", "learning_rate", "warmup_steps"}
# These may differ when a baseline goes on. The data is compared by content.
_FREE = {"data", "output_dir", "report_split", "detector", "use_cpu", "threads", "mixed_precision"}


def run_baseline(settings: BaselineSettings) -> dict[str, Any]:
    """A second call reuses the fine-tuned model and each finished batch of comments."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("A baseline runs in one process. Launch it with --num_processes 1.")
    device = torch.device("cpu") if settings.use_cpu else default_device()
    precision = resolve_precision(settings.mixed_precision, device)
    settings = settings.model_copy(update={"mixed_precision": precision})
    set_threads(settings.threads)
    tune_allocator()
    folder, split, posts = Path(settings.output_dir), settings.report_split, _load_posts(settings)
    check_judge(settings.judge, [])
    detector = load_detector(settings.detector, device, precision) if settings.detector else None

    kind, saved = _KINDS[settings.kind], folder / "model"
    is_trained = issubclass(kind, fine_tuned.FineTuned)
    if empty := [name for name in (split, *(["train"] if is_trained else [])) if not len(posts[name])]:
        raise UserError(f"{settings.data} has no {empty[0]} post.")
    record = settings.model_dump(exclude={*_FREE, *ReportSettings.model_fields}) | {"data": fingerprint(posts)}
    _check_folder(folder, record)
    set_seed(settings.seed)
    writer = kind(settings, str(saved) if saved.exists() else settings.model)
    write_json(folder / "baseline.json", {"format_version": FORMAT_VERSION, "settings": record})
    if is_trained and not saved.exists():
        _fine_tune(writer, list(posts["train"]), saved, device)
    writer.model.to(device).eval()
    texts = _write(writer, list(posts[split]), folder / f"comments-{split}.json")

    facts = {
        "policy": f"{public_name(settings.model)}, {'fine-tuned' if is_trained else 'prompted'} as a baseline",
        "decoding": {"method": settings.decoding, "k": 1} | settings.model_dump(include={"temperature", "top_k"}),
        "training": settings.model_dump(include=_SCHEDULE) if is_trained else None,
        "max_prompt_length": settings.max_prompt_length,
        "synthetic": settings.data is None,
    }
    subject = Subject({"model": texts}, [[Candidate(text)] for text in texts], detector, facts)
    return write_report(subject, posts, split, settings, folder, seed=settings.seed, device=device, precision=precision)


def _load_posts(settings: BaselineSettings) -> Any:
    source = settings.data or demo_folder() / "posts.jsonl"
    rows = read_posts(source, columns=column_map(settings.columns), skip_bad_rows=settings.skip_bad_rows)
    asked = {part: getattr(settings, f"{part}_extractor") for part in PARTS}
    return by_split(fill_context(rows, choose_extractors(settings.prompt_parts, asked, rows)), settings.seed)


def _check_folder(folder: Path, record: dict[str, Any]) -> None:
    if not (folder / "baseline.json").exists():
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise UserError(f"{folder} holds other files. Choose another --output_dir.")
        return
    saved = read_json(folder / "baseline.json")
    check_format(saved["format_version"], folder)
    changes = [
        f"--{name}: was {old!r}, now {record[name]!r}" for name, old in saved["settings"].items() if old != record[name]
    ]
    if changes and any(path.name != "baseline.json" for path in folder.glob("[!.]*")):
        listing = "\n  ".join(changes)
        raise UserError(f"{folder} holds a baseline with other settings:\n  {listing}\nChoose another --output_dir.")


def _fine_tune(writer: fine_tuned.FineTuned, rows: Sequence[Row], folder: Path, device: torch.device) -> None:
    settings = writer.settings
    logger.info("Fine-tuning %s on %d posts.", settings.model, len(rows))
    with atomic(folder) as scratch:
        arguments = settings.model_dump(include=_SCHEDULE | {"seed"}) | {
            "output_dir": str(scratch),
            "bf16": settings.mixed_precision == "bf16",
            "fp16": settings.mixed_precision == "fp16",
            "use_cpu": device.type == "cpu",
            "train_sampling_strategy": "group_by_length",
            "save_strategy": "no",
            "logging_steps": 20,
            "logging_nan_inf_filter": False,
            "report_to": [],
        }
        trainer = writer.trainer(rows, arguments)
        trainer.train()
        writer.model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        writer.save(scratch)


def _write(writer: Writer, rows: Sequence[Row], progress: Path) -> list[str]:
    """Posts of like length share a batch, and each batch has its own seed."""
    settings, size = writer.settings, writer.batch_size
    written: dict[str, str] = read_json(progress) if progress.exists() else {}
    ordered = sorted(rows, key=lambda row: len(writer.prompt_tokens(row)))
    for start in tqdm(range(len(written), len(rows), size), desc="Writing comments", delay=5, leave=False):
        batch = ordered[start : start + size]
        torch.manual_seed(derive_seed(settings.seed, start))
        with autocast(writer.model.device, settings.mixed_precision):
            written.update(zip((row["id"] for row in batch), writer(batch), strict=True))
        write_json(progress, written)
    return [written[row["id"]] for row in rows]
