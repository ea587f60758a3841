"""The files of a run directory, their formats and their migrations."""
