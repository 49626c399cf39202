"""From a set to batches: order, augmentation and worker processes."""
