"""Export one case of a study as a model, with a card that has its row of the table and the recipe that made it."""

from collections.abc import Iterator
from pathlib import Path

from visp_trl.evaluation.provenance import policy_provenance
from visp_trl.experiments import tables
from visp_trl.experiments.comparison import Comparison, Key
from visp_trl.experiments.recipe import RECIPE_COPY
from visp_trl.experiments.study import Study
from visp_trl.hub.cards import code_block, policy_card
from visp_trl.policies.loading import export_policy, policy_summary
from visp_trl.scoring.ranker import save_ranker, saved_rewards
from visp_trl.scoring.toxicity_filter import save_filter, withholds
from visp_trl.storage import atomic, read_json, remove
from visp_trl.trainers.checkpoints import flush


def export_case(study: Study, comparison: Comparison, key: Key, seed: int, folder: Path) -> None:
    """Write the case's policy of one seed into `folder`, with the decoding and the ranker that it was scored with."""
    changes = comparison.cases[key[0]][key[1]]
    stage, plan = study.policy_folder(changes, seed), study.plan
    settings = plan.fitted(plan.case(plan.in_effect(changes), seed=seed))
    processor, ranker = study.inference(stage, changes)
    with atomic(folder) as scratch:
        export_policy(stage, scratch, processor, settings.lora_export == "adapter")
        policy_provenance(stage).save(scratch)
        save_ranker(ranker, scratch)
        save_filter(study.toxicity_filter, scratch)
        results = "\n\n".join([*_results(comparison, key, seed), *_recipe(stage.parent)])
        parts = saved_rewards(scratch), results, withholds(scratch), study.splits.train
        (scratch / "README.md").write_text(policy_card(policy_summary(scratch), processor, settings, *parts), "utf-8")
        flush(scratch)
        remove(folder)


def _results(comparison: Comparison, key: Key, seed: int) -> Iterator[str]:
    part, name = key
    case = comparison.parts[part][name]
    lines = [line for line in tables.mean_lines(comparison) if line.part == part and line.name in (case.against, name)]
    lines.append(tables.value_line(comparison, part, f"this model (seed {seed})", case.seeds[str(seed)]))
    cases = sum(map(len, comparison.parts.values()))
    yield tables.markdown_text(f'This model is seed {seed} of the case "{name}", from a comparison of {cases} cases.')
    yield tables.markdown_table(comparison, lines)
    yield from map(tables.markdown_text, tables.notes(comparison))


def _recipe(run: Path) -> Iterator[str]:
    yield "## Recipe"
    if not (run / RECIPE_COPY).exists():
        yield "`recipes/sft_then_ppo.py` of visp-trl trained it, with the settings below."
        return
    yield "This code trained it, with the settings below."
    for name, source in read_json(run / RECIPE_COPY)["files"].items():
        yield f"{tables.markdown_text(name)}:"
        yield code_block(source.rstrip(), "python")
