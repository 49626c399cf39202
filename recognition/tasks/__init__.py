"""What the commands that run a model do, as functions with typed results, for Python too."""
