"""One run, from its settings to its report. Read train.py first, and then:

1. run.py opens the run. inputs.py loads and checks what it needs (task.py, idle_settings.py, policies.py, rewards.py),
   and recipe.py tries the user's own code. run_folder.py knows how far the run has come, and run_record.py whether it
   may resume.
2. stages.py trains the reward model, SFT and the RL stage, each through stage_runner.py.
3. export.py writes `model/`, and results.py scores it.
"""
