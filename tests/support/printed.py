"""The sessions that the manual shows, and whether what was printed agrees with them."""

import re
from pathlib import Path


def commands_in(block):
    """Each command, with the output that is shown below it."""
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE)


def assert_printed(shown, printed):
    """But for times and the folder, which the manual calls /data. Three dots stand for any text in a line."""

    def timeless(text):
        return re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "TIME", text)

    printed = timeless(printed).replace(str(Path.cwd()), "/data")
    assert re.fullmatch(".*".join(map(re.escape, timeless(shown).split("..."))), printed), printed
