"""The patches: a file for each toggle, named after it, and imported by nothing else."""
