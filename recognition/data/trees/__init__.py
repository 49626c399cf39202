"""A folder, a zip and tars are one thing: a tree of paths, with one rule for its people."""
