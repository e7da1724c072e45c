"""File permissions, POSIX ACLs included: an output grants no access that its inputs deny."""

import contextlib
import os
import stat
import struct
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from bitfold.errors import wrap_read_errors
from bitfold.file_io.paths import PathLike

# Linux stores an ACL as a 4-byte version and (tag, permission bits, id) entries.
_ACL_ATTRIBUTE = "system.posix_acl_access"
_ACL_HEADER_BYTES, _ACL_ENTRY = 4, struct.Struct("<HHI")
_NAMED_USER, _OWNING_GROUP, _NAMED_GROUP = 2, 4, 8


@dataclass(frozen=True)
class FileStatus:
    """The result of `os.stat` and the file's access ACL, which is empty if it has none."""

    stat: os.stat_result
    acl: bytes = b""

    @property
    def effective_mode(self) -> int:
        """The widest permission bits that, without the ACL, grant nobody new access.

        With an ACL, the group bits of `st_mode` are the ACL's mask, not the group's permissions.
        """
        mode = self.stat.st_mode & (0o3777 if stat.S_ISDIR(self.stat.st_mode) else 0o777)
        mask = group_bits = mode >> 3 & 7
        other_bits = mode & 7
        for tag, bits, _ in _ACL_ENTRY.iter_unpack(self.acl[_ACL_HEADER_BYTES:]):
            if tag in (_OWNING_GROUP, _NAMED_USER):
                group_bits &= bits
            if tag in (_NAMED_USER, _NAMED_GROUP):
                other_bits &= bits & mask
        return mode & ~0o077 | group_bits << 3 | other_bits


@dataclass(frozen=True)
class AccessLimit:
    """Who can read all of a set of files: everybody, one group, or only the owner.

    `a & b` is the limit of both sets together.

    Attributes:
        is_public: Whether everybody can read all files. The other attributes are then None.
        group_id: The group whose members can read all files, if there is one.
        owner_id: The user who owns all files that are not public, if there is one.
    """

    is_public: bool = True
    group_id: int | None = None
    owner_id: int | None = None

    def __and__(self, other: "AccessLimit") -> "AccessLimit":
        if self.is_public or other.is_public:
            return other if self.is_public else self
        return AccessLimit(
            False,
            self.group_id if self.group_id == other.group_id else None,
            self.owner_id if self.owner_id == other.owner_id else None,
        )

    @property
    def creation_mask(self) -> int:
        """The permission bits that a new file may have before `restrict_permissions` is called."""
        return 0o777 if self.is_public else 0o700


PUBLIC = AccessLimit()


def read_status(file: PathLike | int) -> FileStatus:
    """Read the status and ACL of a path or file descriptor. Symbolic links are followed.

    Raises:
        OSError: `os.stat` failed.
    """
    status, acl = os.stat(file), b""  # noqa: PTH116
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # No ACL, or a file system without ACLs.
            acl = os.getxattr(file, _ACL_ATTRIBUTE)
    return FileStatus(status, acl)


def get_access_limit(status: FileStatus) -> AccessLimit:
    """Return who can read the file with this `status`, or list and search the directory."""
    mode, required = status.effective_mode, 5 if stat.S_ISDIR(status.stat.st_mode) else 4
    group_can_read = mode >> 3 & required == required
    if group_can_read and mode & required == required:
        return PUBLIC
    return AccessLimit(False, status.stat.st_gid if group_can_read else None, status.stat.st_uid)


def get_strictest_permissions(paths: Iterable[PathLike]) -> AccessLimit:
    """Return who can read all of `paths`, ACLs included.

    Args:
        paths: Files and directories. Symbolic links are followed. Parent directories count only
            if they are listed.

    Returns:
        The limit for a file derived from `paths`; `PUBLIC` if there are none.

    Raises:
        InputError: The status of a path cannot be read.
    """
    limit = PUBLIC
    for path in paths:
        with wrap_read_errors(path):
            limit &= get_access_limit(read_status(path))
    return limit


def restrict_permissions(path: PathLike, limit: AccessLimit, mode: int | None = None) -> None:
    """Remove the access to `path` that `limit` does not allow. A public limit changes nothing.

    Args:
        path: An existing file or directory. File systems without permissions are left as they are.
        limit: The result of `get_strictest_permissions`.
        mode: The permission bits to restrict, by default the current ones. Pass, for example,
            0o640 to give `limit.group_id` access to a file created with `limit.creation_mask`.

    Raises:
        OSError: `path` does not exist.
    """
    if limit.is_public:
        return
    path = Path(path)
    mode = read_status(path).effective_mode if mode is None else mode
    has_group = limit.group_id is not None and _change_group(path, limit.group_id)
    _set_mode(path, mode & ~(0o007 if has_group else 0o077))


def copy_attributes(
    path: Path, source: FileStatus, mode: int | None = None, limit: AccessLimit = PUBLIC
) -> None:
    """Give `path` the owner, permissions, ACL and times of `source`, as far as the system allows.

    Args:
        path: An existing file or directory.
        source: The status to copy.
        mode: Permission bits to use in place of those of `source` and its ACL.
        limit: A further restriction, from other files whose content `path` holds.
    """
    with contextlib.suppress(OSError):
        os.utime(path, ns=(source.stat.st_atime_ns, source.stat.st_mtime_ns))
    has_group = _change_group(path, source.stat.st_gid)
    acl = source.acl if mode is None and has_group and limit.is_public else b""
    mode = source.effective_mode if mode is None else mode
    if not has_group:
        mode = get_mode_for_other_group(mode)
    if not limit.is_public:
        mode &= ~(0o007 if has_group and limit.group_id == source.stat.st_gid else 0o077)
    _set_mode(path, mode)
    if acl and sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.setxattr(path, _ACL_ATTRIBUTE, acl)
    if limit.is_public or limit.owner_id == source.stat.st_uid:
        with contextlib.suppress(OSError, AttributeError):  # Windows has no `chown`.
            os.chown(path, source.stat.st_uid, -1)


def get_mode_for_other_group(mode: int) -> int:
    """Return `mode` for a copy in another group: only the bits that both group and others have."""
    shared_bits = mode & mode >> 3 & 7
    return mode & ~0o077 | shared_bits << 3 | shared_bits


def _change_group(path: Path, group_id: int) -> bool:
    with contextlib.suppress(OSError, AttributeError):
        os.chown(path, -1, group_id)
    with contextlib.suppress(OSError):
        return path.stat().st_gid == group_id
    return False


def _set_mode(path: Path, mode: int) -> None:
    """Set `mode` and remove an inherited ACL, whose entries the group bits would enable."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and read_status(path).acl:
            path.chmod(mode & ~0o077)
            os.removexattr(path, _ACL_ATTRIBUTE)
        path.chmod(mode)
