"""The LAMB optimizer and learning-rate schedules."""

from recognition.optim.lamb import Lamb
from recognition.optim.schedules import Schedule

__all__ = ["Lamb", "Schedule"]
