"""What every long job shares: a folder that locks, compares its inputs and marks its end.

Start with `JobFolder` in folder.py. Nothing here imports torch.
"""
