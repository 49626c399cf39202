"""All that happens between steps, as a callback in each file. `wiring.py` lists them."""
