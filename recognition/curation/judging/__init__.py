"""Deciding who is who in labelled sets. `judge.py` has the stages, and `limits.py` their limits."""
