"""`visp serve`."""

import os
from argparse import ArgumentParser, Namespace
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec

from visp_trl.cli.flags import add_generator, add_prompting, add_settings, add_show_toxic, port_number
from visp_trl.cli.options import saved_model
from visp_trl.errors import UserError
from visp_trl.settings.schema import InferenceSettings


def serve_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR|HUB_ID", help="The model, and its name in the API.")
    parser.add_argument("--port", type=port_number, default=7860, metavar="N", help="The port. (default: 7860)")
    meaning = "The address to listen on. Any but this computer's own needs a key. (default: 127.0.0.1)"
    parser.add_argument("--host", default="127.0.0.1", metavar="ADDRESS", help=meaning)
    meaning = "What the API and the page then ask for. VISP_API_KEY gives it without showing it to other users."
    parser.add_argument("--api_key", default=os.environ.get("VISP_API_KEY") or None, metavar="KEY", help=meaning)
    parser.add_argument("--feedback", metavar="FILE", help="Add the page's preference pairs to this .jsonl file.")
    add_settings(parser, {"k": InferenceSettings.model_fields["k"]}, defaults=False)
    add_show_toxic(parser)
    add_prompting(parser)
    add_generator(parser)


def serve(arguments: Namespace) -> None:
    """Serve a model as a web page and as OpenAI's chat API."""
    if not all(map(find_spec, ("starlette", "uvicorn", "skimage"))):
        raise UserError('The server needs more packages. In the checkout, run: pip install ".[serve]".')
    from visp_trl.serving.access import Listener

    with closing(Listener(arguments.host, arguments.port, arguments.api_key)) as listener:
        from visp_trl.serving.feedback import FeedbackFile

        feedback = None if arguments.feedback is None else FeedbackFile(arguments.feedback)
        model = saved_model(arguments)
        from visp_trl.serving.prompts import as_served
        from visp_trl.serving.server import serve

        generator = as_served(model).load()
        generator.decoding(**model.decoding)  # refuses a ranker that lacks its plug-in now, and not at each request
        generator.processor.decoding = replace(generator.processor.decoding, **model.decoding)
        serve(generator, arguments.model, listener, feedback)
