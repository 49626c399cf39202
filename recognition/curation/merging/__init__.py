"""`data merge`: a fresh judgement of the sources, with the user's edits laid over it."""
