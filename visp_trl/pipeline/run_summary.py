"""What a run prints at its end."""

from typing import Any

from visp_trl.evaluation.report import conclusions
from visp_trl.pipeline.detector_report import detector_line
from visp_trl.pipeline.reader import reader_line

_EXAMPLES = 3


def run_summary(report: dict[str, Any]) -> str:
    lines = []
    for example in report["examples"][:_EXAMPLES]:
        width = max(map(len, example))
        lines += ["", *(f"{name:>{width}}: {text}" for name, text in example.items())]
    lines.append("")
    if "metrics" in (reward := report["stages"].get("reward", {})):
        lines.append(detector_line(reward["metrics"], report["split"]))
    elif reward:
        lines.append(reader_line(reward))
    if not any(finding["about"] == "reward" for finding in report["verdict"]):
        lines += [
            f"Single samples {name}: training reward {figures['reward']:.3f} ± {figures['reward_standard_error']:.3f}"
            for name, figures in report["single_samples"].items()
            if "reward" in figures
        ]
    return "\n".join([*lines, "", conclusions(report)]).replace("\n\n\n", "\n\n")
