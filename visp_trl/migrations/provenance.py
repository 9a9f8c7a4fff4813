"""Work out what a policy has learnt from if it has no `learnt.json`, as none of 0.1.0 has."""

from collections.abc import Callable
from pathlib import Path

from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.errors import UserError
from visp_trl.migrations.stopped_runs import run_splits_0_1
from visp_trl.settings.loading import load_settings
from visp_trl.settings.schema import Settings

_NO_RECORD = "The policy, or one that it started from, has no record of what it learnt from"


def provenance_from_settings(run: Path, of_rewards: Callable[[Settings], Provenance]) -> Provenance:
    """Rebuild a policy's record from the settings of its run, and note what cannot be checked.

    Args:
        run: The folder that holds the policy's folder. It may be no run's.
        of_rewards: Gives the provenance of the rewards that the run's settings name.
    """
    if not ((run / "run.json").exists() and (run / "config.yaml").exists()):
        return Provenance.unknown(
            f"{_NO_RECORD}: its posts cannot be left out, nor its rewards told from the measures. On a table with no "
            "split, --seed must be that of its training."
        )
    settings = load_settings(run / "config.yaml")
    provenance = Provenance(seed=settings.seed) | Provenance.unknown(
        f"{_NO_RECORD}. Its seed, posts and rewards are those that its run's config.yaml names, as they are now; any "
        "extra text or earlier training cannot be checked."
    )
    try:
        provenance |= Provenance(trained=ExampleHashes.of(run_splits_0_1(settings).train))
    except UserError:
        provenance |= Provenance.unknown("That run's data can no longer be read, so its posts cannot be left out.")
    try:
        provenance |= of_rewards(settings)
    except UserError:
        provenance |= Provenance.unknown(
            "That run's rewards can no longer be loaded, so they cannot be told from the measures."
        )
    return provenance
