"""The backbone's optimizers, and learning-rate schedules."""

from recognition.optim.joined import Joined
from recognition.optim.lamb import Lamb
from recognition.optim.muon import Muon
from recognition.optim.schedules import Schedule
from recognition.optim.sgd import Sgd
