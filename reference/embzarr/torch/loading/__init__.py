"""A collective load. `steps.py` has the whole algorithm."""
