"""The head: its time against the floor and the baselines, and its launches on a GPU."""
