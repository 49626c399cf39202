"""What has been found in an album so far, so that a stopped job carries on."""

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recognition.errors import InputError
from recognition.inference.subjects import Sighting
from recognition.inference.yunet import Face

JOURNAL_VERSION = 2
_SECONDS_BETWEEN_COMMITS = 1.0


@dataclass(frozen=True)
class Recorded:
    """One photograph."""

    stamp: list[int]  # its size and time of change
    found: Sighting
    written: int = 0  # the face that is in the aligned tree
    written_bytes: int = 0


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._committed = database, time.monotonic()

    def setting(self, key: str) -> str | None:
        row = self._database.execute("SELECT value FROM settings WHERE key = ?", [key]).fetchone()
        return row and json.loads(row[0])

    def set(self, key: str, value: str) -> None:
        self._database.execute("REPLACE INTO settings VALUES (?, ?)", [key, json.dumps(value)])

    def names(self) -> Iterator[str]:
        return (os.fsdecode(row[0]) for row in self._database.execute("SELECT name FROM photos"))

    def expect(self, names: Iterable[str]) -> None:
        """These photographs have no entry, though they may have a face in the tree."""
        rows = ([os.fsencode(name)] for name in names)
        self._database.executemany("REPLACE INTO photos VALUES (?, NULL, NULL)", rows)
        self._database.commit()

    def outdate(self) -> None:
        self._database.execute("UPDATE photos SET facts = NULL, embeddings = NULL")

    def forget(self, names: Iterable[str]) -> None:
        """Also whatever the file's free pages still hold."""
        rows = ([os.fsencode(name)] for name in names)
        self._database.executemany("DELETE FROM photos WHERE name = ?", rows)
        self._database.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")

    def get(self, name: str) -> Recorded | None:
        query = "SELECT facts, embeddings FROM photos WHERE name = ? AND facts IS NOT NULL"
        if not (row := self._database.execute(query, [os.fsencode(name)]).fetchone()):
            return None
        stamp, size, listed, written, written_bytes, *quality = json.loads(row[0])
        faces = [Face(tuple(box), np.array(points), score) for box, points, score in listed]
        embeddings = np.frombuffer(row[1], "<f2").reshape(len(faces), -1 if row[1] else 0)
        found = Sighting(tuple(size), faces, embeddings, quality=quality)
        return Recorded(stamp, found, written, written_bytes)

    def put(self, name: str, entry: Recorded) -> None:
        found = entry.found
        faces = [(face.box, face.landmarks.tolist(), face.score) for face in found.faces]
        facts = json.dumps(
            [entry.stamp, found.size, faces, entry.written, entry.written_bytes, *found.quality]
        )
        row = [os.fsencode(name), facts, found.embeddings.astype("<f2").tobytes()]
        self._database.execute("REPLACE INTO photos VALUES (?, ?, ?)", row)
        if time.monotonic() > self._committed + _SECONDS_BETWEEN_COMMITS:
            self._database.commit()
            self._committed = time.monotonic()


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """It is locked against other processes for as long as it is open."""
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > JOURNAL_VERSION:
                raise InputError(f"{path} is from a later release. Upgrade, or name a new folder.")
            database.executescript(
                # With a log, a commit need not wait for the disk while the workers stand idle.
                f"""PRAGMA journal_mode = WAL;
                PRAGMA synchronous = NORMAL;
                PRAGMA secure_delete = ON;
                PRAGMA user_version = {JOURNAL_VERSION};
                CREATE TABLE IF NOT EXISTS settings (key PRIMARY KEY, value);
                CREATE TABLE IF NOT EXISTS photos (name PRIMARY KEY, facts, embeddings);"""
            )
            try:
                yield Journal(database)
            finally:
                database.commit()
    except sqlite3.DatabaseError as error:
        advice = {
            "BUSY": "Another `recognition data align` is writing there. Wait for it.",
            "FULL": "Free some space.",
            "READONLY": "Make it writable, or name a new folder.",
        }.get(error.sqlite_errorname.split("_")[1], "Check the disk, or name a new folder.")
        raise InputError(f"{path} cannot be used: {error}. {advice}") from error
