import errno
import fcntl
import subprocess
import sys

import pytest

from askwhy_server.audit.run_directory import RunDirectory

CHUNK_FILENAME = "attack/000000.jsonl"
LOCK_HOLDER_SCRIPT = f"""
import pathlib, sys
from askwhy_server.audit.run_directory import RunDirectory
with RunDirectory(pathlib.Path(sys.argv[1])).acquire_lock({CHUNK_FILENAME!r}) as is_available:
    print(is_available, flush=True)
    sys.stdin.read()
"""


def is_lock_available(path, filename=CHUNK_FILENAME):
    with RunDirectory(path).acquire_lock(filename) as is_available:
        return is_available


def test_lock_excludes_other_processes_until_holder_is_killed(tmp_path):
    command = [sys.executable, "-c", LOCK_HOLDER_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"True\n"
        assert not is_lock_available(tmp_path)
        assert is_lock_available(tmp_path, "attack/000001.jsonl")
        holder.kill()
        holder.wait()
        assert is_lock_available(tmp_path)


def test_lock_is_released_when_block_raises(tmp_path):
    with pytest.raises(OSError, match="disk"), RunDirectory(tmp_path).acquire_lock(CHUNK_FILENAME):
        assert not is_lock_available(tmp_path)
        raise OSError("disk full")
    assert is_lock_available(tmp_path)


@pytest.mark.parametrize("error_code", [errno.ENOSYS, errno.ENOLCK])
def test_file_system_without_locks_does_not_block(tmp_path, monkeypatch, error_code):
    def raise_unsupported(*_):
        raise OSError(error_code, "locks are not supported")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    with RunDirectory(tmp_path).acquire_lock(CHUNK_FILENAME) as is_available:
        assert is_available and is_lock_available(tmp_path)
