"""What opens the files of earlier releases. 0.1.0 and 0.2.0 both wrote format 1.

- `formats`: stored settings and records, brought up to date. Any module may import it.
- `tables` and `splits`: rows as those releases read and split them.
- `stopped_runs`: lets a job that one of them began go on with the rows that it had.
- `fingerprints`: their hashes of a run's data.
- `provenance`: what a policy with no record has learnt from.

What needs a higher package's types lies there, as `sarcasm/migrations.py` and `reward_training/migrations.py`.
"""
