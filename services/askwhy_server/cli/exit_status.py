"""The exit statuses of all commands, and the status of each error."""

import errno
import os

FAILED_CHECK, INVALID_INPUT, INCOMPLETE, INTERRUPTED = 1, 2, 3, 130

_DISK_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO
# The errors of a path that the user gave. Any other `OSError` is a failure of the machine.
_PATH_ERRNOS = {
    *(errno.ENOENT, errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENOTEMPTY, errno.ELOOP),
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENAMETOOLONG, errno.EINVAL, None),
}


def find_disk_error(error: BaseException | None) -> OSError | None:
    """Return the full or failing disk's error that `error` is, or was raised while handling."""
    while error:
        if isinstance(error, OSError) and error.errno in _DISK_ERRNOS:
            return error
        for number in _DISK_ERRNOS:  # Libraries in Rust report the number only in their message.
            if f"(os error {number})" in str(error):
                return OSError(number, os.strerror(number))
        error = error.__cause__ or error.__context__
    return None


def get_exit_status(error: Exception) -> int:
    """Return `INVALID_INPUT` if the user must change the command, and otherwise `INCOMPLETE`."""
    from askwhy import errors  # Imports gRPC, which must follow the log settings of `main`.

    if find_disk_error(error) or isinstance(error, errors.InfrastructureError | errors.ModelFailed):
        return INCOMPLETE
    is_path_error = isinstance(error, OSError) and error.errno in _PATH_ERRNOS
    return INVALID_INPUT if is_path_error or isinstance(error, errors.AskwhyError) else INCOMPLETE
