"""Give a new folder the permissions of the empty one that it will replace."""

import os
import stat
import sys
from contextlib import suppress

_ACLS = ("system.posix_acl_access", "system.posix_acl_default")


def make_folder_like(folder: str, replaced: str) -> None:
    """It is at no moment more open than `replaced`. If there is no such folder, the umask decides."""
    os.mkdir(folder, 0o700 if os.path.isdir(replaced) else 0o777)
    copy_access(replaced, folder)


def copy_access(replaced: str, folder: str) -> None:
    """The mode, group, ACLs and owner, as far as this user and this file system can set them."""
    if sys.platform == "win32" or not os.path.isdir(replaced):
        return
    wanted = os.stat(replaced)
    mode = stat.S_IMODE(wanted.st_mode) | stat.S_IRWXU
    with suppress(OSError):
        os.chown(folder, -1, wanted.st_gid)
    if os.stat(folder).st_gid != wanted.st_gid:
        # Neither group may gain by the change, so both get only what the group and all others had.
        common = mode & (mode >> 3) & stat.S_IRWXO
        mode = stat.S_IRWXU | common << 3 | common
    if sys.platform == "linux":
        for name in _ACLS:
            with suppress(OSError):
                os.removexattr(folder, name)  # what it inherited from its parent
            with suppress(OSError):
                os.setxattr(folder, name, os.getxattr(replaced, name))
    with suppress(OSError):
        os.chmod(folder, mode)
    with suppress(OSError):  # only root can, whose save would otherwise lock the owner out
        os.chown(folder, wanted.st_uid, -1)
