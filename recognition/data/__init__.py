"""Reading face data sets, and turning them into training batches and verification pairs."""

from recognition.data.dataset import FaceDataset, ImageSet
from recognition.data.formats.built_in import SyntheticDataset
from recognition.data.formats.recordio import RecordIODataset
from recognition.data.images import normalize_images
from recognition.data.loading.augmentation import Augmentation
from recognition.data.loading.loader import Batch, TrainingBatches
from recognition.data.pairs.pair_set import PairSet, open_pair_set
from recognition.data.photo import ALIGNMENT_TEMPLATE, Photo, align_face, open_photo
from recognition.data.sources import open_dataset, open_images
from recognition.data.text.exclusions import read_exclusions, write_exclusions
