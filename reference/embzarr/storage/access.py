"""Give a new file or folder the permissions of the one that it will replace."""

import os
import stat
import sys
from contextlib import suppress

_ACLS = ("system.posix_acl_access", "system.posix_acl_default")


def make_folder_like(folder: str, replaced: str) -> None:
    """It is at no moment more open than `replaced`. If there is no such folder, the umask decides."""
    os.mkdir(folder, 0o700 if os.path.isdir(replaced) else 0o777)
    copy_access(replaced, folder)


def copy_access(replaced: str, new: str) -> None:
    """The mode, group, ACLs and owner, as far as this user and this file system can set them."""
    if (
        sys.platform == "win32"
        or not os.path.exists(replaced)
        or os.path.isdir(replaced) != os.path.isdir(new)
    ):
        return
    wanted = os.stat(replaced)
    mode = (stat.S_IMODE(wanted.st_mode) | stat.S_IRWXU) if os.path.isdir(new) else wanted.st_mode & 0o777
    with suppress(OSError):
        os.chown(new, -1, wanted.st_gid)
    if os.stat(new).st_gid != wanted.st_gid:
        # Neither group may gain by the change, so both get only what the group and all others had.
        common = mode & (mode >> 3) & stat.S_IRWXO
        mode = mode & stat.S_IRWXU | common << 3 | common
    if sys.platform == "linux":
        for name in _ACLS:
            with suppress(OSError):
                os.removexattr(new, name)  # what it inherited from its parent
            with suppress(OSError):
                os.setxattr(new, name, os.getxattr(replaced, name))
    with suppress(OSError):
        os.chmod(new, mode)
    with suppress(OSError):  # only root can, whose save would otherwise lock the owner out
        os.chown(new, wanted.st_uid, -1)
