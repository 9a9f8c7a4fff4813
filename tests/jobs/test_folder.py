"""A job's folder is locked, compares its inputs, and marks its end."""

import pytest
from filelock import FileLock
from smoke_runs import SMOKE

from visp_trl import UserError
from visp_trl.jobs.folder import JobFolder, differences


@pytest.mark.parametrize(
    "command", [["baselines", "--config", "gpt2"], ["ablations", *SMOKE[1:]]], ids=["baseline", "study"]
)
def test_an_experiment_is_refused_while_another_command_works_in_its_folder(refused, tmp_path, command):
    with FileLock(tmp_path / ".lock"):
        assert "Another command is working" in refused(*command, "--output_dir", tmp_path)
        assert [path.name for path in tmp_path.iterdir()] == [".lock"]


def test_the_lock_keeps_others_out_and_leaves_nothing(tmp_path):
    job = JobFolder(tmp_path / "new/job", "baseline")
    with job.locked(), pytest.raises(UserError, match="Another command"), job.locked():
        pass
    assert not list(tmp_path.iterdir())


def test_other_files_and_other_inputs_are_refused(tmp_path):
    job = JobFolder(tmp_path, "baseline")
    assert job.existing_record() == {}
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match="other files, such as notes"):
        job.existing_record()
    job.write_record(settings={"seed": 1, "k": 2})
    with pytest.raises(UserError, match=r"data:\n  --seed: was 1, now 3\nChoose"):
        job.refuse_changes(differences(job.existing_record()["settings"], {"seed": 3, "k": 2}, prefix="--").values())


def test_results_appear_only_once_all_are_written(tmp_path):
    job = JobFolder(tmp_path, "baseline")
    with pytest.raises(KeyboardInterrupt), job.finishing() as scratch:
        (scratch / "report.json").touch()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    with job.finishing() as scratch:
        (scratch / "report.json").touch()
    assert job.is_finished() and list(tmp_path.iterdir()) == [tmp_path / "report.json"]


def test_what_a_killed_job_left_is_its_own_to_replace(tmp_path):
    job = JobFolder(tmp_path, "report")
    (tmp_path / "mine.html").touch()
    with pytest.raises(KeyboardInterrupt), job.writing_results(["report.html"]):
        (tmp_path / "report.html").touch()
        raise KeyboardInterrupt
    assert job.existing_files() == [tmp_path / "mine.html"]
