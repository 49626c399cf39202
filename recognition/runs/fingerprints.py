"""The keys under which a checkpoint's settings name what is compared by content, not by path."""

DATA_FINGERPRINT = "data (fingerprint of names, labels and content)"
TEACHER_DIGEST = "teacher.model (checksum and pixels)"
