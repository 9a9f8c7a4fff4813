"""`visp generate`."""

import json
import logging
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from visp_trl.cli.flags import add_inference, add_list, add_overwrite, add_prompting, add_show_toxic, seed_number
from visp_trl.cli.options import (
    chosen_device,
    chosen_extractors,
    given_flags,
    quiet_libraries,
    refuse_flags,
    saved_model,
    table_options,
)
from visp_trl.errors import UserError, first_line
from visp_trl.settings.loading import validated
from visp_trl.settings.reward_options import TEACHER
from visp_trl.settings.schema import PARTS, Settings

if TYPE_CHECKING:
    from visp_trl.generation.teacher import Teacher

logger = logging.getLogger(__name__)

_TABLE_FLAGS = ("output", "overwrite", "split", "columns", "skip_bad_rows", "fetch_images")
_REQUEST_FLAGS = ("image", "prompt", "messages", "target", "field", *PARTS)
_TEACHER_SETTINGS = ("k", "temperature", "prompt_template", "system_prompt", "max_new_tokens")
_LOCAL_SETTINGS = ("decoding", "top_k", "length", "strength", "max_image_tokens", "max_prompt_length")


def generate_flags(parser: ArgumentParser) -> None:
    endpoint = f"--reward_options '{{{TEACHER}: {{url: URL}}}}'"
    meaning = f"A run's model, bundled:witty, a stock one, or a teacher at {endpoint}."
    parser.add_argument("--model", required=True, metavar=f"DIR|HUB_ID|{TEACHER}:MODEL", help=meaning)
    add_list(parser, "--image", "FILE", help="One image, or several.")
    asking = parser.add_mutually_exclusive_group()
    asking.add_argument("--prompt", metavar="TEXT", help="Fills the model's {prompt}, or else replaces its prompt.")
    asking.add_argument("--messages", metavar="JSON|FILE", help="The same, as a conversation.")
    parser.add_argument("--data", metavar="PATH", help="A table, or a folder of photos; give --output too.")
    parser.add_argument("--target", metavar="TEXT", help="What the completion is about, if the model needs one.")
    meaning = "Fills {NAME} in the model's prompt template."
    parser.add_argument("--field", action="append", default=[], metavar="NAME=VALUE", help=meaning)
    parser.add_argument("--ocr", metavar="TEXT", help="The text in the image, in place of running OCR.")
    parser.add_argument("--caption", metavar="TEXT", help="Its caption, in place of generating one.")
    parser.add_argument("--objects", nargs="*", metavar="NAME", help="Its objects, in place of detecting them.")
    parser.add_argument("--split", choices=("train", "validation", "test"), help="Only these rows of --data.")
    parser.add_argument(
        "--output", metavar="FILE", help="JSON Lines of id and prediction; a teacher's is a table to train on."
    )
    add_overwrite(parser)
    parser.add_argument("--json", action="store_true", help="Give every candidate with its scores.")
    parser.add_argument("--seed", type=seed_number, help="Seeds the sampling. By default each call samples anew.")
    add_show_toxic(parser)
    add_prompting(parser)
    add_inference(parser)


def generate(arguments: Namespace) -> None:
    """Generate with a trained model, a stock one or one behind an endpoint."""
    (_generate_for_table if arguments.data else _generate_for_request)(arguments)


def _generate_for_request(arguments: Namespace) -> None:
    if all(getattr(arguments, name) in (None, []) for name in _REQUEST_FLAGS):
        raise UserError("Give the model something to answer: --image, --prompt, --messages or --data.")
    refuse_flags(arguments, _TABLE_FLAGS, "goes with --data. Without it, one answer is printed.")
    from visp_trl.data.images import load_image

    for image in arguments.image:
        load_image(image)  # a bad file is refused before the wait for torch
    prompt = arguments.prompt if arguments.messages is None else _read_messages(arguments.messages)
    if teacher := _teacher(arguments):
        print(*teacher.answer(_teachers_row(arguments, prompt, teacher.columns)), sep="\n")
        return
    model = saved_model(arguments)
    from visp_trl.generation.saved_model import generate_for_request
    from visp_trl.generation.selection import withheld_note

    columns = given_flags(arguments, ("target", *PARTS))
    candidates = generate_for_request(model, arguments.image, prompt, columns, arguments.field, arguments.seed)
    if arguments.json:
        print(json.dumps(candidates.as_prediction(with_candidates=True), ensure_ascii=False, indent=2))
    best = candidates.best()  # with none left the command fails, once the JSON has given the count
    if candidates.is_filtered:
        logger.info(withheld_note(candidates.withheld, candidates.generated))
    if not arguments.json:
        print(best.text)


def _read_messages(given: str) -> list[Any]:
    """Read `--messages`: a JSON list, or an object that has it as `messages`, in the flag or in a file."""
    try:
        found = json.loads(given if given.lstrip().startswith(("[", "{")) else Path(given).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"--messages takes JSON, or a file of it ({first_line(error)}).") from None
    messages = found.get("messages") if isinstance(found, dict) else found
    if not isinstance(messages, list):
        raise UserError("""--messages takes a list, such as [{"role": "user", "content": "Hello"}].""")
    return messages


def _generate_for_table(arguments: Namespace) -> None:
    refuse_flags(arguments, _REQUEST_FLAGS, "is for one answer. With --data, give it as a column of the table.")
    if not arguments.output:
        raise UserError("--data goes with --output, the file for the completions.")
    if teacher := _teacher(arguments):
        options = given_flags(arguments, ["split", "overwrite"]) | table_options(arguments)
        teacher.write_table(arguments.data, arguments.output, **options)
        return
    model = saved_model(arguments)
    from visp_trl.generation.saved_model import generate_for_table

    options = given_flags(arguments, ["seed", "overwrite"]) | table_options(arguments)
    if arguments.split:
        from visp_trl.reports.evaluate import rows_of_split

        options["select"] = partial(rows_of_split, model=model, **given_flags(arguments, ["data", "split", "seed"]))
    generate_for_table(model, arguments.data, arguments.output, with_candidates=arguments.json, **options)


def _teacher(arguments: Namespace) -> "Teacher | None":
    """The teacher that --model names, if it names one."""
    if not arguments.model.startswith(f"{TEACHER}:"):
        return None
    refuse_flags(arguments, ["reward", "json"], "has no effect on a teacher. Rate what it wrote with `visp score`.")
    refuse_flags(arguments, ["show_toxic"], "has no effect: a teacher's completions are never filtered.")
    precision = [] if arguments.mixed_precision == "auto" else ["mixed_precision"]
    if local := [*given_flags(arguments, _LOCAL_SETTINGS), *precision]:
        raise UserError(
            f"--{local[0]} is for a model that runs here. A teacher has the options `request` and `picture_size`."
        )
    given = given_flags(arguments, _TEACHER_SETTINGS)
    settings = validated(Settings, given).model_dump(include=set(given))
    quiet_libraries()
    from visp_trl.generation.teacher import Teacher

    model, device = arguments.model.partition(":")[2], chosen_device(arguments)
    return Teacher(
        model, arguments.reward_options, device, chosen_extractors(arguments), seed=arguments.seed, **settings
    )


def _teachers_row(arguments: Namespace, prompt: str | list[Any] | None, columns: list[str]) -> dict[str, Any]:
    from visp_trl.data.rows import with_images
    from visp_trl.data.tables.chats import prompt_cells
    from visp_trl.generation.saved_model import parse_fields

    row = with_images({}, arguments.image) if prompt is None else prompt_cells(prompt, arguments.image)
    row |= given_flags(arguments, ("target", *PARTS)) | parse_fields(arguments.field, columns)
    return {name: cell for name, cell in row.items() if cell is not None}
