"""The commands that write and score comments."""

import json
import logging
import os
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from visp_trl.cli.flags import (
    add_generator,
    add_inference,
    add_machine,
    add_reward_options,
    add_show_toxic,
    add_table,
    port_number,
    seed_number,
)
from visp_trl.cli.options import (
    chosen_extractors,
    chosen_machine,
    decoding_options,
    load_generator,
    quiet_libraries,
    refuse_flags,
    table_options,
)
from visp_trl.data.listing import listed
from visp_trl.errors import UserError
from visp_trl.settings.schema import PARTS, RunSettings
from visp_trl.storage import json_lines

logger = logging.getLogger(__name__)

_TABLE_FLAGS = ("output", "overwrite", "split", "columns", "skip_bad_rows")
_POST_FLAGS = ("target", "field", *PARTS)


def generate_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR|HUB_ID")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--image", metavar="FILE", help="One picture.")
    source.add_argument("--data", metavar="PATH", help="A table, or a folder of photos; give --output too.")
    parser.add_argument("--target", metavar="TEXT", help="What the comment is about, if the model needs one.")
    parser.add_argument(
        "--field",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="Fills {NAME} in the model's prompt template.",
    )
    parser.add_argument("--ocr", metavar="TEXT", help="The picture's text, in place of reading it.")
    parser.add_argument("--caption", metavar="TEXT", help="Its caption, in place of writing one.")
    parser.add_argument("--objects", nargs="*", metavar="NAME", help="Its objects, in place of detecting them.")
    parser.add_argument("--split", choices=("train", "validation", "test"), help="Only these rows of --data.")
    parser.add_argument("--output", metavar="FILE", help="JSON Lines of id and prediction.")
    parser.add_argument(
        "--overwrite", action="store_true", help="Replace a finished --output, or another job's part of one."
    )
    parser.add_argument("--json", action="store_true", help="Give every candidate with its scores.")
    parser.add_argument("--seed", type=seed_number, help="By default each call writes new comments.")
    add_show_toxic(parser)
    add_inference(parser)


def generate(arguments: Namespace) -> None:
    (_generate_one if arguments.image else _generate_table)(arguments, decoding_options(arguments))


def _generate_one(arguments: Namespace, options: dict[str, Any]) -> None:
    from visp_trl.data.images import load_image

    refuse_flags(arguments, _TABLE_FLAGS, "goes with --data. --image takes one picture, and prints its comment.")
    load_image(arguments.image)
    processor = _processor_of(arguments.model)
    row = {name: getattr(arguments, name) for name in ("image", "target", *PARTS)}
    row |= _given_fields(arguments.field, processor)
    for part in (part for part in PARTS if row[part] is not None):
        refuse_flags(arguments, [f"{part}_extractor"], f"has nothing to read, since --{part} is given. Leave one out.")
    if processor.needs_target and not row["target"]:
        raise UserError("This model needs a target: --image goes with --target, such as --target 'the weather'.")
    from visp_trl.generation.withholding import withheld_note
    from visp_trl.generation.writing import refuse_unread

    refuse_unread(row, processor)
    generator = load_generator(arguments, arguments.show_toxic)
    (candidates,) = generator.batch([row], seed=arguments.seed, **options)
    is_filtered = generator.toxicity_filter is not None
    if arguments.json:
        print(json.dumps(_prediction(candidates, True, is_filtered), ensure_ascii=False, indent=2))
    best = candidates.best()  # with none left the command fails, once the JSON has given the count
    if is_filtered:
        logger.info(withheld_note(candidates.withheld, candidates.written))
    if not arguments.json:
        print(best.text)


def _processor_of(model: str) -> Any:
    quiet_libraries()
    from visp_trl.models.pretrained import local_folder
    from visp_trl.policies.loading import load_processor

    return load_processor(local_folder(model))


def _given_fields(pairs: list[str], processor: Any) -> dict[str, str]:
    from visp_trl.data.tables.cells import fold

    names, fields = {fold(name): name for name in processor.prompt_columns}, {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        if not value.strip() or name == "image":
            raise UserError(f"--field takes NAME=VALUE, such as product=kettle, not {pair!r}.")
        fields[names.get(fold(name), name)] = value
    if lacking := [name for name in names.values() if name not in (*fields, "target")]:
        raise UserError(f"This model's prompt needs --field {lacking[0]}=VALUE. It is: {processor.prompt_template}")
    return fields


def _generate_table(arguments: Namespace, options: dict[str, Any]) -> None:
    refuse_flags(arguments, _POST_FLAGS, "goes with --image. With --data, give it as a column of the table.")
    if not arguments.output:
        raise UserError("--data goes with --output, the file for the comments.")
    quiet_libraries()
    from visp_trl.cli.table_job import TableJob
    from visp_trl.data.examples import read_posts

    job = TableJob(arguments, list(chosen_extractors(arguments).values()))
    processor = _processor_of(arguments.model)
    required = ("image", "target") if processor.needs_target else ("image",)
    fields = [name for name in processor.prompt_columns if name != "target"]
    rows = read_posts(arguments.data, required, fields=fields, **table_options(arguments))
    if "target" in processor.prompt_columns:
        rows = [row | {"target": row.get("target")} for row in rows]
    job.protect_pictures(rows)
    if arguments.split:
        rows = _rows_of_split(rows, arguments, processor.prompt_template)
    generator = load_generator(arguments, arguments.show_toxic)
    rows = _with_fitting_targets(rows, generator.processor, arguments.skip_bad_rows)
    _write_table(job, rows, generator, options, arguments)
    if generator.toxicity_filter is not None:
        _log_withheld(Path(arguments.output).expanduser())


def _rows_of_split(rows: list[dict[str, Any]], arguments: Namespace, template: str | None) -> list[dict[str, Any]]:
    """A table with no split of its own is split as it was for the model's training."""
    if "split" in rows[0]:
        if chosen := [row for row in rows if row["split"] == arguments.split]:
            return chosen
        raise UserError(f"{arguments.data} has no row whose `split` is {arguments.split}.")
    from visp_trl.pipeline.provenance import learnt_by_saved_policy
    from visp_trl.reports.scored_rows import ScoredPosts

    learnt = learnt_by_saved_policy(arguments.model)
    seed = next(seed for seed in (learnt.seed, arguments.seed, RunSettings().seed) if seed is not None)
    usable = [row for row in rows if row.get("text")] or rows  # training takes no row whose comment is missing
    scored = ScoredPosts.of(arguments.data, usable, arguments.split, seed, learnt.trained, template)
    ids = {row["id"] for row in scored.rows}
    return [row for row in rows if row["id"] in ids]


def _write_table(
    job: Any, rows: list[dict[str, Any]], generator: Any, options: dict[str, Any], arguments: Namespace
) -> None:
    """Comments are written a batch at a time, which is faster, and ranked and saved in parts of a batch."""
    from visp_trl.cli.table_job import part_size
    from visp_trl.context.extraction import fill_context
    from visp_trl.data.leaks.answers import without_giveaways
    from visp_trl.generation.writing import comments_each, posts_per_batch

    processor, device, decoding = generator.processor, generator.model.device, generator.decoding(**options)
    is_filtered, k = generator.toxicity_filter is not None, comments_each(decoding)
    batch_size = posts_per_batch(generator.model, k)
    most = part_size(generator.ranker, device, k)
    size = next(size for size in range(most, 0, -1) if batch_size % size == 0)

    @lru_cache(maxsize=1)
    def written(start: int, seed: int) -> Any:
        posts = fill_context(rows[start : start + batch_size], processor.extractors, device)
        return generator.write(without_giveaways(posts, processor.prompt_template), decoding, seed, start)

    def lines(part: slice, seed: int) -> list[dict[str, Any]]:
        offset = part.start % batch_size
        posts, comments = written(part.start - offset, seed)
        in_batch = slice(offset, offset + size)
        ranked = generator.choose(posts[in_batch], comments.of_posts(in_batch))
        return [
            {"id": row["id"]} | _prediction(candidates, arguments.json, is_filtered)
            for row, candidates in zip(rows[part], ranked, strict=True)
        ]

    flags = options | {"json": arguments.json, "mixed_precision": generator.precision}
    # Filtered rows must not join a part that was written without the filter.
    job.write(rows, flags | ({"show_toxic": False} if is_filtered else {}), lines, size, arguments.seed)


def _log_withheld(output: Path) -> None:
    """From the file, since a resumed job wrote only some of its rows."""
    withheld = without_comment = posts = 0
    with output.open("rb") as file:
        for line in map(json.loads, file):
            posts += 1
            withheld += line["withheld"]
            without_comment += bool(line["withheld"] and not line["prediction"])
    logger.info(
        "Comments withheld as toxic: %d in all. Posts left with an empty prediction: %d of %d.",
        *(withheld, without_comment, posts),
    )


def _with_fitting_targets(rows: list[dict[str, Any]], processor: Any, skip_bad_rows: bool) -> list[dict[str, Any]]:
    overlong = set(processor.overlong(rows))
    if not overlong:
        return rows
    problem = f"its target does not fit in a prompt of {processor.max_prompt_length} tokens"
    problems = [f"  post {rows[place]['id']}: {problem}" for place in sorted(overlong)]
    listing = f"{len(overlong)} of {len(rows)} rows cannot be used:\n{listed(problems)}"
    fitting = [row for place, row in enumerate(rows) if place not in overlong]
    if not (skip_bad_rows and fitting):
        raise UserError(f"{listing}\nShorten them{', or pass --skip_bad_rows to leave them out' if fitting else ''}.")
    logger.warning("%s\nThey are left out, as asked.", listing)
    return fitting


def _prediction(candidates: Any, with_candidates: bool, is_filtered: bool) -> dict[str, Any]:
    """Without a filter there is no count, since 0 would say that the comments had passed one."""
    count = {"withheld": candidates.withheld} if is_filtered else {}
    every = {"candidates": [asdict(one) for one in candidates]} if with_candidates else {}
    return {"prediction": candidates[0].text if candidates else ""} | count | every


def score_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--reward", nargs="+", action="extend", required=True, metavar="SPEC[=WEIGHT]")
    add_reward_options(parser)
    parser.add_argument(
        "--data", required=True, metavar="PATH", help="A table with text, and image if a reward needs it."
    )
    parser.add_argument(
        "--model", metavar="DIR|HUB_ID", help="Gives `dip`, `reader`, the prompts and completion_ids their meaning."
    )
    parser.add_argument("--output", metavar="FILE", help="JSON Lines of id and score. By default they are printed.")
    parser.add_argument(
        "--overwrite", action="store_true", help="Replace a finished --output, or another job's part of one."
    )
    add_table(parser)
    add_machine(parser)
    parser.set_defaults(mixed_precision="no")


def score(arguments: Namespace) -> None:
    if not arguments.output:
        refuse_flags(arguments, ["overwrite"], "goes with --output. Without that, the scores are printed.")
    quiet_libraries()
    from visp_trl.cli.table_job import TableJob, part_size
    from visp_trl.data.examples import read_posts
    from visp_trl.data.task import with_fields
    from visp_trl.jobs.partial_output import parts
    from visp_trl.scoring.tables import row_scorer

    job = TableJob(arguments) if arguments.output else None
    rows = read_posts(arguments.data, ("text",), **table_options(arguments))
    if arguments.model:
        rows = with_fields(rows, _processor_of(arguments.model).prompt_columns)
    if job:
        job.protect_pictures(rows)
    device, precision = chosen_machine(arguments)
    scorer = row_scorer(rows, arguments.reward, arguments.model, device, precision, arguments.reward_options)

    from visp_trl.generation.selection import or_none

    def lines(part: slice) -> list[dict[str, Any]]:
        total, rewards = scorer.score(part)
        return [
            {"id": row["id"], "score": or_none(total[at])}
            | ({"rewards": {name: or_none(own[at]) for name, own in rewards.items()}} if len(rewards) > 1 else {})
            for at, row in enumerate(rows[part])
        ]

    size = part_size(scorer.mix, device)
    if job:
        job.write(rows, {"mixed_precision": precision}, lambda part, _: lines(part), size)
    else:
        for part in parts(len(rows), size):
            print(json_lines(lines(part)), end="", flush=True)


def serve_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR|HUB_ID")
    parser.add_argument("--port", type=port_number, default=7860, metavar="N", help="On 127.0.0.1. (default: 7860)")
    parser.add_argument("--feedback", metavar="FILE", help="Add the comments that you prefer to this .jsonl file.")
    add_show_toxic(parser)
    add_generator(parser)


def serve(arguments: Namespace) -> None:
    if not (find_spec("gradio") and find_spec("skimage")):
        raise UserError('The page needs Gradio and scikit-image. In the checkout, run: pip install ".[serve]".')
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
    from visp_trl.serving.feedback import FeedbackFile

    feedback = None if arguments.feedback is None else FeedbackFile(arguments.feedback)
    generator = load_generator(arguments, arguments.show_toxic)
    from visp_trl.serving.server import serve

    serve(generator, arguments.port, feedback)
