"""The class-sharded Partial FC head, its optimizers, and its parts as separate operators."""

from recognition.head.labels import shard_index, sharded_one_hot
from recognition.head.margins import (
    AdaFace,
    ArcFace,
    CombinedMargin,
    CosFace,
    CurricularFace,
    ElasticFace,
    MagFace,
    Margin,
    SphereFace,
)
from recognition.head.optimizers import CenterAdamW, CenterLamb, CenterOptimizer, CenterSGD
from recognition.head.partial_fc import PartialFC
from recognition.head.sampling import class_center_sample
from recognition.head.softmax import margin_cross_entropy
