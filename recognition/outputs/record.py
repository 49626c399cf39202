"""A folder's record: which command wrote each of its files, and their checksums.

After a line with the version, each line is [command, name, checksum]. A line is added before its
file is written, so a job that is killed leaves no file that the record lacks.
"""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path, PurePosixPath

from recognition.errors import InputError
from recognition.files import write_text_atomically

RECORD_FILE = ".recognition-record.jsonl"
RECORD_VERSION = 1
# By command and name. A file has two checksums while a new version is taking the old one's place.
Record = defaultdict[str, dict[str, list[str]]]


def read_record(folder: Path) -> Record:
    record: Record = defaultdict(dict)
    if not (path := folder / RECORD_FILE).is_file():
        return record
    with path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, TypeError, KeyError):  # A kill can leave half a line.
                entry = json.loads(line)
                if isinstance(entry, dict):
                    if entry["version"] > RECORD_VERSION:
                        break
                    continue
                command, name, checksum = entry
                # A record from elsewhere must not reach outside its folder.
                if not (PurePosixPath(name).is_absolute() or ".." in name.split("/")):
                    record[command].setdefault(name, []).append(checksum)
        else:
            return record
    raise InputError(f"{path} is from a later release. Upgrade, or name a new folder.")


def write_record(folder: Path, record: Record) -> None:
    lines = [
        line_of(command, name, checksum)
        for command, files in sorted(record.items())
        for name, checksums in sorted(files.items())
        for checksum in checksums
    ]
    if lines:
        header = json.dumps({"version": RECORD_VERSION})
        write_text_atomically(folder / RECORD_FILE, f"{header}\n{''.join(lines)}")
    else:
        (folder / RECORD_FILE).unlink(missing_ok=True)


def line_of(command: str, name: str, checksum: str) -> str:
    return json.dumps([command, name, checksum]) + "\n"


def writer_of(path: Path) -> str | None:
    """The command that has this file in the record of a folder above it."""
    for folder in path.parents:
        name = path.relative_to(folder).as_posix()
        for command, files in read_record(folder).items():
            if name in files:
                return command
    return None
