"""Sections that can name a class of the user's. Only that class knows their further keys."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from omegaconf import OmegaConf, ValidationError

from recognition.backbones.user_code import check_class_name
from recognition.data import Augmentation
from recognition.errors import InputError

AUGMENTATION = {**asdict(Augmentation()), "type": None}
LOSS = {"type": None, "weight": 1.0}
RESERVED_KEYS = {"augmentation": tuple(AUGMENTATION), "loss": tuple(LOSS)}


@dataclass(frozen=True)
class OwnClass:
    section: str  # its dotted key, for messages
    type: str  # module.Class
    arguments: Mapping[str, Any]

    @staticmethod
    def of(section: str, values: Any) -> "OwnClass | None":
        """None if the section names no class."""
        if not isinstance(values, Mapping):
            raise InputError(f"{section} is {values!r}. Name a class: {section}.type=module.Class")
        reserved = RESERVED_KEYS.get(section, ("type",))
        arguments = {key: value for key, value in values.items() if key not in reserved}
        if values.get("type") is not None:
            check_class_name(f"{section}.type", values["type"])
            return OwnClass(section, values["type"], arguments)
        if arguments:
            raise InputError(
                f"{section}.{next(iter(arguments))} is not a setting of this run. Add --cfg to "
                f"list them all, or set {section}.type to the class that takes it."
            )
        return None


def built_in_augmentation(section: Mapping[str, Any]) -> Augmentation:
    """With each value in its field's type."""
    typed = OmegaConf.structured(Augmentation)
    for key in typed:
        try:
            typed[key] = section[key]
        except ValidationError as error:
            raise InputError(f"augmentation.{key} is {section[key]!r}, not a number.") from error
    return Augmentation(**typed)
