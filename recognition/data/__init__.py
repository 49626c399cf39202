"""Reading face data sets, and turning them into training batches and verification pairs."""

from recognition.data.alignment import ALIGNMENT_TEMPLATE
from recognition.data.dataset import FaceDataset, ImageSet
from recognition.data.formats.recordio import RecordIODataset
from recognition.data.formats.synthetic import SyntheticDataset
from recognition.data.images import normalize_images
from recognition.data.loading.augmentation import Augmentation
from recognition.data.loading.loader import Batch, TrainingBatches
from recognition.data.pairs.pair_set import PairSet, open_pair_set
from recognition.data.photo import Photo, align_face, open_photo
from recognition.data.sources import open_dataset, open_images
from recognition.data.text.exclusions import read_exclusions, write_exclusions
from recognition.data.text.landmarks import read_landmarks
