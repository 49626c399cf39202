"""Making a training set: check, pack, split, align, cluster and audit."""
