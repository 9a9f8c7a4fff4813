"""What `visp evaluate --runs` says of the runs that it compares."""

import json
from types import SimpleNamespace

from files import write_lines

from visp_trl.data.task import Task
from visp_trl.experiments.finished_runs import _identity, _outputs, _Run, _unlike
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.schema import ReportSettings
from visp_trl.storage import STAMP


def test_what_a_model_has_learnt_is_not_blamed_on_a_reward(tmp_path):
    splits = {"a": "train", "b": "test", "c": "test"}
    rows = [{"id": name, "prompt": name, "text": name, "split": split} for name, split in splits.items()]
    predictions = write_lines(tmp_path / "predictions.jsonl", [{"id": "c", "prediction": "yes"}])
    (tmp_path / "left_out.json").write_text(json.dumps({"ids": ["b"]}))
    yardstick = SimpleNamespace(rewards=WeightedSum([]), detector=None, task=Task(), settings=ReportSettings())
    _, left_out = _outputs([_Run(tmp_path, predictions, 1, "test", Task(), None, None)], "data", rows, yardstick)
    assert (left_out.ids, left_out.reasons) == (["b"], "1 learnt by a system")


def test_a_case_shows_what_it_lacks_and_that_its_reward_options_differ(tmp_path):
    def identity(recipe=None, **options):
        settings = {"reward": ["llm_judge"], "reward_options": {"llm_judge": options}}
        (tmp_path / "run.json").write_text(json.dumps({**STAMP, "facts": {}, "settings": settings, "recipe": recipe}))
        return _identity(tmp_path)

    plain = identity(rubric="Is it fun?")
    assert _unlike(plain, identity({"losses": ["mine=1"]}, rubric="Is it fun?")) == {"losses": None}
    changed = _unlike(identity(rubric="Is it secret?"), plain)
    assert list(changed) == ["reward_options"] and "secret" not in str(changed)
    assert identity(rubric="Is it fun?", timeout=5) == plain
