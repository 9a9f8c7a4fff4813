"""What `visp evaluate --runs` says of the runs that it compares."""

import json
from types import SimpleNamespace

from files import write_lines

from visp_trl.data.task import Task
from visp_trl.experiments.finished_runs import _outputs, _Run
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.schema import ReportSettings


def test_what_a_model_has_learnt_is_not_blamed_on_a_reward(tmp_path):
    splits = {"a": "train", "b": "test", "c": "test"}
    rows = [{"id": name, "prompt": name, "text": name, "split": split} for name, split in splits.items()]
    predictions = write_lines(tmp_path / "predictions.jsonl", [{"id": "c", "prediction": "yes"}])
    (tmp_path / "left_out.json").write_text(json.dumps({"ids": ["b"]}))
    yardstick = SimpleNamespace(rewards=WeightedSum([]), detector=None, task=Task(), settings=ReportSettings())
    _, left_out = _outputs([_Run(tmp_path, predictions, 1, "test", Task(), None, None)], "data", rows, yardstick)
    assert (left_out.ids, left_out.reasons) == (["b"], "1 learnt by a system")
