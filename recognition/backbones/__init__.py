"""Networks from face images, float NCHW RGB in [-1, 1], to embeddings."""

from recognition.backbones.base import Backbone, Pixels
from recognition.backbones.build import (
    BACKBONE_NAMES,
    ONNX,
    PIXEL_KEYS,
    build_backbone,
    complete_spec,
)
from recognition.backbones.user_code import allowing_code, check_allowed
