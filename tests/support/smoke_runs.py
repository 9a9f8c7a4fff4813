"""The `smoke` preset, as a command and as loaded inputs."""

import json

from visp_trl import launch, load_settings
from visp_trl.pipeline.inputs import load_inputs

SMOKE = ["train", "--config", "smoke", "--threads", "1", "--use_cpu"]


def inputs_of(**flags):
    settings = launch.start(load_settings("smoke", use_cpu=True, threads=1, **flags))
    return settings, load_inputs(settings)


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


FAST_METRICS = ["--skip_metrics", "meteor", "sent_bert", "incongruity", "toxicity"]
