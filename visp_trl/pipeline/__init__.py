"""One run, from its settings to its report. Read train.py first, and then:

1. run.py opens the run. inputs.py loads and checks what it needs (task.py, run_data.py, idle_settings.py, policies.py,
   rewards.py), recipe.py tries the user's own code, and run_folder.py decides whether the run may start or resume.
2. stages.py trains the reward model, SFT and the RL stage, each through stage_runner.py.
3. export.py writes `model/`, and results.py scores it.
"""
