"""Time SFT steps at batch 16 against `Seq2SeqTrainer`, which gets the same batches and no image."""

import argparse
from tempfile import TemporaryDirectory

from harness import Clock, Figures, alternate, parse_arguments, report, training_options
from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments
from workload import add_flags, fill_caches, load_job

from visp_trl import SFTConfig, SFTTrainer


def tuned_side(arguments: argparse.Namespace) -> Figures:
    job, clock = load_job(arguments), Clock(arguments.device)
    with TemporaryDirectory() as folder:
        config = SFTConfig(**training_options(arguments, folder))
        SFTTrainer(
            job.policy, config, processing_class=job.processor, train_dataset=job.rows, callbacks=[clock]
        ).train()
    return clock.means()


def stock_side(arguments: argparse.Namespace) -> Figures:
    job, clock = load_job(arguments), Clock(arguments.device)
    tokenizer, model = job.processor.tokenizer, job.policy.text_model
    dataset = [
        tokenizer(
            job.processor.prompt(row),
            text_target=row["text"],
            truncation=True,
            max_length=job.processor.max_prompt_length,
        )
        for rows in job.batches()
        for row in rows
    ]
    with TemporaryDirectory() as folder:
        config = Seq2SeqTrainingArguments(**training_options(arguments, folder), train_sampling_strategy="sequential")
        collator = DataCollatorForSeq2Seq(tokenizer, model)
        Seq2SeqTrainer(model, config, data_collator=collator, train_dataset=dataset, callbacks=[clock]).train()
    return clock.means()


if __name__ == "__main__":
    options = parse_arguments(__doc__, {"tuned": tuned_side, "stock": stock_side}, steps=4, add_flags=add_flags)
    fill_caches(options)
    results = alternate(["tuned", "stock"], options.rounds)
    report(options, results, {"vs_stock": results["stock"]["seconds"] / results["tuned"]["seconds"]})
