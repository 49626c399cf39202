"""Face recognition training on a class-sharded Partial FC head. These names are the public API."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recognition.data import RecordIODataset as RecordIODataset
    from recognition.data import align_face as align_face
    from recognition.errors import InputError as InputError
    from recognition.evaluation import verification_metrics as verification_metrics
    from recognition.head import AdaFace as AdaFace
    from recognition.head import ArcFace as ArcFace
    from recognition.head import CenterAdamW as CenterAdamW
    from recognition.head import CenterLamb as CenterLamb
    from recognition.head import CenterSGD as CenterSGD
    from recognition.head import CombinedMargin as CombinedMargin
    from recognition.head import CosFace as CosFace
    from recognition.head import CurricularFace as CurricularFace
    from recognition.head import ElasticFace as ElasticFace
    from recognition.head import MagFace as MagFace
    from recognition.head import Margin as Margin
    from recognition.head import PartialFC as PartialFC
    from recognition.head import SphereFace as SphereFace
    from recognition.head import class_center_sample as class_center_sample
    from recognition.head import margin_cross_entropy as margin_cross_entropy
    from recognition.head import shard_index as shard_index
    from recognition.head import sharded_one_hot as sharded_one_hot
    from recognition.inference.detector import FaceDetector as FaceDetector
    from recognition.jobs.fit import fit as fit
    from recognition.models import load_model as load_model
    from recognition.optim import Lamb as Lamb
    from recognition.tasks.evaluating import evaluate as evaluate
    from recognition.tasks.recognizer import Recognizer as Recognizer
    from recognition.training.callback import Callback as Callback

# These libraries read their opt-outs as they are imported, and timm or peft may import them first.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

# Imported on first use, so that `recognition --help` does not wait for PyTorch.
_NAMES = {
    "data": "RecordIODataset align_face",
    "errors": "InputError",
    "evaluation": "verification_metrics",
    "head": """PartialFC CenterAdamW CenterLamb CenterSGD Margin AdaFace ArcFace CombinedMargin
        CosFace CurricularFace ElasticFace MagFace SphereFace class_center_sample
        margin_cross_entropy shard_index sharded_one_hot""",
    "inference.detector": "FaceDetector",
    "jobs.fit": "fit",
    "models": "load_model",
    "optim": "Lamb",
    "tasks.evaluating": "evaluate",
    "tasks.recognizer": "Recognizer",
    "training.callback": "Callback",
}
_MODULE_OF = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'recognition' has no attribute {name!r}")
    return getattr(importlib.import_module(f"recognition.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
