"""`visp serve`."""

import os
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec

from visp_trl.cli.flags import add_generator, add_show_toxic, port_number
from visp_trl.cli.options import saved_model
from visp_trl.errors import UserError


def serve_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR|HUB_ID")
    parser.add_argument("--port", type=port_number, default=7860, metavar="N", help="On 127.0.0.1. (default: 7860)")
    parser.add_argument("--feedback", metavar="FILE", help="Add the comments that you prefer to this .jsonl file.")
    add_show_toxic(parser)
    add_generator(parser)


def serve(arguments: Namespace) -> None:
    """Try a model on a local web page."""
    if not (find_spec("gradio") and find_spec("skimage")):
        raise UserError('The page needs Gradio and scikit-image. In the checkout, run: pip install ".[serve]".')
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
    from visp_trl.serving.feedback import FeedbackFile

    feedback = None if arguments.feedback is None else FeedbackFile(arguments.feedback)
    generator = saved_model(arguments).load()
    from visp_trl.serving.server import serve

    serve(generator, arguments.port, feedback)
