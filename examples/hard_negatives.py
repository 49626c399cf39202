"""Compare each batch with the classes that it is most easily confused with.

torchrun --standalone --nproc-per-node=2 examples/hard_negatives.py output_dir=runs/hard
"""

import sys

from torch.nn import functional

import recognition


class HardNegatives:
    """Fills a share of the step's classes. The head adds the batch's own, and random ones."""

    def __init__(self, share=0.5):
        self.share = share

    def __call__(self, choice):
        # This looks at every class of the rank. With millions, look at a random part of them.
        cosines = functional.normalize(choice.centers) @ choice.embeddings.T
        hardness = cosines.view(len(choice.classes), -1).amax(dim=1)
        rows = hardness.topk(round(self.share * choice.count)).indices
        return choice.classes.start + rows


if __name__ == "__main__":
    recognition.fit(
        "head.sample_rate=0.5",
        "head.sampler.type=__main__.HardNegatives",
        "head.sampler.share=0.8",
        *sys.argv[1:],
    )
