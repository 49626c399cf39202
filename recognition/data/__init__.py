"""Reading face data sets, and turning them into training batches and verification pairs."""

from recognition.data.alignment import ALIGNMENT_TEMPLATE, align_face, read_landmarks
from recognition.data.augmentation import Augmentation
from recognition.data.dataset import FaceDataset, ImageSet
from recognition.data.exclusions import read_exclusions, write_exclusions
from recognition.data.images import normalize_images
from recognition.data.loader import Batch, TrainingBatches
from recognition.data.pairs import PairSet, open_pair_set
from recognition.data.recordio import RecordIODataset
from recognition.data.sources import open_dataset, open_images
from recognition.data.synthetic import SyntheticDataset

__all__ = [
    "ALIGNMENT_TEMPLATE",
    "Augmentation",
    "Batch",
    "FaceDataset",
    "ImageSet",
    "PairSet",
    "RecordIODataset",
    "SyntheticDataset",
    "TrainingBatches",
    "align_face",
    "normalize_images",
    "open_dataset",
    "open_images",
    "open_pair_set",
    "read_exclusions",
    "read_landmarks",
    "write_exclusions",
]
