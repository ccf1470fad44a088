"""What TorchRec's and torch's keys say."""

import re
from collections.abc import Iterable

from embzarr.errors import UnsupportedError
from embzarr.format.names import short_name
from embzarr.importers.readers.contents import Path, dotted

_WRAPPERS = re.compile(
    r"(?<![^.])(_dmp_wrapped_module(\.module)?|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)
_TABLE = r"(?P<path>(?:.*\.)?(?:embedding_bags|embeddings)\.[^.]+\.)"
_MODULE = r"(?P<path>|.*?\.)"
# Such a table looks ordinary, and only other state gives it away, by sharing its path or naming it.
_SPECIAL_TABLES = {
    "managed-collision tables are not supported, as their rows are slots of an id map": re.compile(
        _MODULE + r"(?:_managed_collision_(?:.*modules\.(?P<name>[^.]+))?|_mch_|_hash_zch_)"
    ),
    "ITEP tables are not supported, as their rows are physical slots": re.compile(
        _MODULE + r"(?:_itep_module\.|(?P<name>[^.]+)_itp_(?:address_lookup|row_util)$)"
    ),
    "virtual and SSD tables are not supported, as their ids are not row numbers": re.compile(
        _TABLE + r"(?:weight_id|bucket|metadata)$"
    ),
    "quantized tables are not supported, as their values are codes": re.compile(
        _TABLE + r"weight_q(?:scale|bias)"
    ),
}


def is_table_key(key: object) -> bool:
    return isinstance(key, str) and short_name(key) != key


def without_wrappers(key: str) -> str:
    return _WRAPPERS.sub("", key)


def refuse_special(tables: Iterable[Path], leaves: Iterable[Path]) -> None:
    signs = {
        (match["path"], match.groupdict().get("name")): f"{refusal} (the source has {leaf!r})"
        for leaf in map(dotted, leaves)
        for refusal, pattern in _SPECIAL_TABLES.items()
        if (match := pattern.match(leaf))
    }
    for table in map(dotted, tables):
        for (path, name), refusal in signs.items():
            if table.startswith(path) or name == short_name(table):
                raise UnsupportedError(f"{refusal}; --table imports the model's other tables", table=table)
