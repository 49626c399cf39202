"""The backbone's optimizers, and learning-rate schedules."""

from recognition.optim.lamb import Lamb
from recognition.optim.schedules import Schedule
from recognition.optim.sgd import Muon, Sgd
