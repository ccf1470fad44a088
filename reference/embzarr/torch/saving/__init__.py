"""A collective save. `steps.py` has the whole algorithm."""
