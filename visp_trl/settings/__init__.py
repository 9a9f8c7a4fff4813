"""The typed settings, and how presets, files and flags become them. Nothing here imports torch."""
