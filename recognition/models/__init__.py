"""Saving, loading, importing and exporting a trained backbone."""

from recognition.models.description import Facts, Threshold
from recognition.models.folder import save_model
from recognition.models.load import OpenedModel, as_trainable, load_model, open_model
from recognition.models.recommended import find_model_folder
