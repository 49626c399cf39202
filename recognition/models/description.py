"""What a user of a model must know beside its weights. It travels with every format we write."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from recognition.backbones import complete_spec
from recognition.data import ALIGNMENT_TEMPLATE
from recognition.errors import InputError, check_choice, check_range

FORMAT_VERSION = 1
# The key under which ONNX and model.pt files hold the description.
METADATA_KEY = "recognition"
# A model's input is (pixel - mean) / std, for pixels from 0 to 255. A network that wants other
# pixels has the conversion in front of it.
_PIXELS = {"color_order": "RGB", "layout": "NCHW", "mean": [127.5] * 3, "std": [127.5] * 3}
_BUNDLE_PIXELS = {"color_order": "RGB", "layout": "NHWC", "mean": [0] * 3, "std": [1] * 3}


@dataclass(frozen=True)
class Threshold:
    """Among people like `set`'s, at most `far` of the impostor pairs score above `cosine`."""

    far: float
    cosine: float
    tar: float  # the share of the set's genuine pairs that did
    set: str
    mirror: bool  # whether each embedding had its mirror image's added
    people: int | None = None  # the evidence; without it, `far` is only what the set's pairs gave

    def __post_init__(self) -> None:
        check_range("a threshold's far", self.far, above=0, at_most=1)
        check_range("a threshold's cosine", self.cosine, at_least=-1, at_most=1)
        check_range("a threshold's tar", self.tar, at_least=0, at_most=1)
        check_range("a threshold's people", self.people or 0, at_least=0)
        check_choice("a threshold's mirror", self.mirror, (True, False))


@dataclass(frozen=True)
class Origin:
    """A step in the making of a model or of its sources. It names no person and no folder."""

    step: str  # fetched, imported, trained, fine-tuned or distilled
    model: str  # a repository on the Hub, a file's name, or the backbone that was trained
    licence: str | None = None
    images: int | None = None
    people: int | None = None


@dataclass(frozen=True)
class Facts:
    thresholds: tuple[Threshold, ...] = ()
    licence: str | None = None
    pixels_are_assumed: bool = False  # neither the makers nor a user nor a trial has settled them
    lineage: tuple[Origin, ...] = ()  # the oldest first


@dataclass(frozen=True)
class StoredModel:
    spec: dict[str, Any]  # the arguments of `build_backbone`
    weights: dict[str, Tensor] = field(repr=False)
    facts: Facts = Facts()


@dataclass(frozen=True)
class Description:
    """`spec` is None for an imported ONNX file, whose network we cannot build."""

    spec: dict[str, Any] | None
    image_size: int
    facts: Facts = Facts()
    weights_sha256: str | None = None
    is_bundled: bool = False  # The graph takes uint8 NHWC, adds the mirror image, and normalises.

    @staticmethod
    def of(spec: Mapping[str, Any], facts: Facts) -> "Description":
        """That of the backbone that `build_backbone(**spec)` makes."""
        backbone = complete_spec(spec)
        # These two say how training began and ran. Loading must not download or depend on them.
        for key in backbone.keys() & {"pretrained", "activation_checkpointing"}:
            if "type" in backbone:  # A user's class may have no default, or another one.
                backbone[key] = False
            else:
                del backbone[key]
        return Description(backbone, backbone["image_size"], facts)

    def as_json(self, indent: int | None = None) -> str:
        size = self.image_size
        points = [[round(float(axis) * size / 112, 4) for axis in xy] for xy in ALIGNMENT_TEMPLATE]
        optional = {**asdict(self.facts), "weights_sha256": self.weights_sha256}
        pixels = _BUNDLE_PIXELS if self.is_bundled else _PIXELS
        content = {
            "format_version": FORMAT_VERSION,
            "backbone": self.spec,
            "input": {**pixels, "size": size, "alignment_template": points},
            **{key: value for key, value in optional.items() if value},
        }
        return json.dumps(content, indent=indent)


def parse_description(text: str | bytes, source: Path) -> Description:
    """A checked description, whose `spec` can be built without reaching the network."""
    try:
        content = json.loads(text)
        version = content["format_version"]
        if version != FORMAT_VERSION:
            raise InputError(
                f"it has format version {version!r}, and this release reads version "
                f"{FORMAT_VERSION}. Upgrade the package."
            )
        is_bundled = source.suffix.lower() == ".onnx" and content["input"]["layout"] == "NHWC"
        for key, value in (_BUNDLE_PIXELS if is_bundled else _PIXELS).items():
            if content["input"][key] != value:
                raise InputError(f"input.{key} must be {value}. Restore the file as it was saved.")
        thresholds = tuple(Threshold(**entry) for entry in content.get("thresholds", []))
        lineage = tuple(Origin(**entry) for entry in content.get("lineage", []))
        is_assumed = bool(content.get("pixels_are_assumed"))
        facts = Facts(thresholds, content.get("licence"), is_assumed, lineage)
        spec = content["backbone"]
        spec = None if spec is None else Description.of(spec, facts).spec
        check_range("input.size", content["input"]["size"], at_least=1, at_most=4096)
        return Description(
            spec, int(content["input"]["size"]), facts, content.get("weights_sha256"), is_bundled
        )
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{source} does not hold a model's description ({type(error).__name__}: {error}). "
            "Copy it again from the run that wrote it."
        ) from error


def joined_licences(*licences: str | None) -> str | None:
    """A model that is made from others is bound by each one's."""
    parts = (part for licence in licences if licence for part in str(licence).split("; "))
    return "; ".join(dict.fromkeys(parts)) or None


def made_from(*sources: Facts) -> Facts:
    lineage = tuple(dict.fromkeys(origin for source in sources for origin in source.lineage))
    return Facts(
        licence=joined_licences(*(source.licence for source in sources)),
        pixels_are_assumed=any(source.pixels_are_assumed for source in sources),
        lineage=lineage,
    )
