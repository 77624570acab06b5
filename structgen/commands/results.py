"""The output file of a batch: one record a row, and the memory of what is done."""

import fcntl
import json
import os
import shutil
import sqlite3
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, BinaryIO, NamedTuple, Self

from structgen.commands.files import InputError
from structgen.commands.identity import LIMITS, differences
from structgen.commands.rows import Row

_RECORD_START = b'{"id":'
_SYNC_SECONDS = 1.0


class Done(NamedTuple):
    """What an earlier run made of a row. `record` is kept only of format 1, which has no "job"."""

    failed: bool
    steered: bool
    record: dict[str, Any] | None


class Results:
    """Appends each record in one write. With no path, they go to standard output.

    A row counts as done if a record has its id and its digest, so rows that share an id are all
    kept. The records of earlier runs are indexed on disk, since there may be any number.
    """

    def __init__(self, path: str | None, job: Mapping[str, Any], retry_failed: bool) -> None:
        """Raises `InputError` if the file has another job's results."""
        self.has_format_1 = False
        self._path = path
        self._job = job
        self._retry_failed = retry_failed
        self._num_retried = 0
        self._synced = time.monotonic()
        with ExitStack() as stack:
            self._index = sqlite3.connect("")
            stack.callback(self._index.close)
            self._index.execute(
                "CREATE TABLE done (id TEXT, digest TEXT, media, failed, steered, record)"
            )
            self._file: BinaryIO = sys.stdout.buffer
            self._resumable = path is not None and (
                os.path.isfile(path) or not os.path.exists(path)
            )
            if path is not None:
                self._file = stack.enter_context(_open(path, self._resumable))
            if path is not None and self._resumable:
                self._resume(path)
            self._index.execute("CREATE INDEX by_row ON done (id, digest)")
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._stack:
            self._sync()

    def find(self, row: Row, *, claim: bool) -> Done | None:
        """None if no earlier run has finished the row. A record can be claimed only once."""
        query = "SELECT rowid, failed, steered, record FROM done WHERE id = ? AND digest = ?"
        query += " AND coalesce(media = ?, TRUE)"  # It is not known of format 1, or of a lost file.
        key = json.dumps(row.id), row.digest, row.media
        if not (found := self._index.execute(query, key).fetchone()):
            return None
        rowid, failed, steered, record = found
        if claim:
            self._index.execute("DELETE FROM done WHERE rowid = ?", [rowid])
        return Done(bool(failed), bool(steered), record and json.loads(record))

    def has_id(self, row: Row) -> bool:
        query = "SELECT 1 FROM done WHERE id = ?"
        return self._index.execute(query, [json.dumps(row.id)]).fetchone() is not None

    def drop_retried(self) -> None:
        """Take out the records of the rows that are to run again. Call it before `write`."""
        if self._path is not None and self._num_retried:
            self._file = self._stack.enter_context(self._without_retried(self._path))

    def write(self, row: Row, **fields: Any) -> None:
        record = {"id": row.id, **fields, "line": row.line, "digest": row.digest, "job": self._job}
        if row.media:
            record["media_digest"] = row.media
        try:
            data = json.dumps(record, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            data = json.dumps(record).encode()
        # Some readers of JSON Lines break lines at these too.
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
        self._file.write(data + b"\n")
        self._file.flush()
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self._sync()

    def _sync(self) -> None:
        self._synced = time.monotonic()
        if self._resumable:
            os.fsync(self._file.fileno())

    def _resume(self, path: str) -> None:
        for line, record in self._records(path):
            if self._is_retried(record):
                self._num_retried += 1
                continue
            if changes := self._changes(record):
                remedy = "--retry-failed runs the rows again that reached the token limit"
                raise InputError(
                    f"{path} holds the results of another job: {'; '.join(changes.values())}; "
                    + (remedy if changes.keys() <= {*LIMITS} else "choose another --output")
                )
            self.has_format_1 |= "job" not in record
            row = json.dumps(record["id"]), str(record["digest"]), record.get("media_digest")
            outcome = record.get("error") is not None, bool(record.get("steered"))
            kept = None if "job" in record else line
            self._index.execute(
                "INSERT INTO done VALUES (?, ?, ?, ?, ?, ?)", (*row, *outcome, kept)
            )

    def _changes(self, record: dict[str, Any]) -> dict[str, str]:
        """Those settings that are not as they were, and would have changed the record."""
        if (earlier := record.get("job", self._job)) == self._job:
            return {}
        changes = differences(earlier, self._job)
        was_limited = record["finish_reason"] == "length" and record.get("error") is None
        return {name: text for name, text in changes.items() if was_limited or name not in LIMITS}

    def _is_retried(self, record: dict[str, Any]) -> bool:
        if not self._retry_failed or record.get("error") is not None:
            return self._retry_failed or bool(record.get("transient"))
        changes = self._changes(record)
        return bool(changes) and changes.keys() <= {*LIMITS}

    def _records(self, path: str) -> Iterator[tuple[bytes, dict[str, Any]]]:
        """Also mends the file's end, where a kill may have torn a record."""
        self._file.seek(0)
        end = 0
        for number, line in enumerate(self._file, 1):
            record = _parse_record(line)
            if record is None and line.strip():
                ours = _RECORD_START.startswith(line[: len(_RECORD_START)].rstrip(b"\0"))
                if line.endswith(b"\n") or not ours or _is_json(line):
                    raise InputError(
                        f"{path}, line {number}: not a result of structgen, so the file is left "
                        "as it is; choose another --output"
                    )
                self._file.truncate(end)
                return
            end += len(line)
            if not line.endswith(b"\n"):
                self._file.write(b"\n")
                self._file.flush()
            if record is not None:
                yield line.rstrip() + b"\n", record

    def _without_retried(self, path: str) -> BinaryIO:
        """Put a copy in the file's place in one step, so that a kill leaves one or the other."""
        target = os.path.realpath(path)
        descriptor, temporary = tempfile.mkstemp(dir=os.path.dirname(target), suffix=".part")
        os.close(descriptor)
        copy = _open(temporary, True)
        try:
            records = self._records(path)
            copy.writelines(line for line, record in records if not self._is_retried(record))
            copy.flush()
            os.fsync(copy.fileno())
            shutil.copymode(target, temporary)
            os.replace(temporary, target)
        except BaseException:
            os.unlink(temporary)
            copy.close()
            raise
        return copy


def _open(path: str, resumable: bool) -> BinaryIO:
    try:
        file = open(path, "a+b") if resumable else open(path, "wb")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    try:
        if resumable:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise InputError(f"another run is writing {path}") from None
    except OSError:
        pass  # Some network file systems have no locks.
    return file


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


def _parse_record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    if not isinstance(record, dict) or not {"id", "finish_reason", "digest"} <= record.keys():
        return None
    return record if isinstance(record.get("job", {}), dict) else None
