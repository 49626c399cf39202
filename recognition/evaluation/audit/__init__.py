"""Finding faults in a training set with a model."""
