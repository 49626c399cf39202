"""Buckets and mounts. No other room knows whether a path is local or a URL."""

from recognition.storage.copies import (
    copying_to,
    fetched,
    is_copy,
    local_path,
    outline,
    read_bytes,
)
from recognition.storage.urls import is_url
