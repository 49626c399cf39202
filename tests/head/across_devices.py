"""The head against the dense formula, under torchrun: -m tests.head.across_devices cuda|cpu"""

import sys

from recognition.distributed import choose_device, process_group, world_size
from tests.head.test_training_steps import follow_the_reference

if __name__ == "__main__":
    with process_group(choose_device(sys.argv[1]), timeout_seconds=60):
        even, uneven = [5] * world_size(), [5 + own % 2 for own in range(world_size())]
        follow_the_reference("sgd", device=sys.argv[1], sizes=even)
        follow_the_reference("lamb", 2, device=sys.argv[1], sizes=uneven, sample_rate=0.6)
