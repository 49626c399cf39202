"""Saving, loading and exporting a trained backbone."""

from recognition.models.folder import find_model_folder, save_model
from recognition.models.load import load_model, load_weights
