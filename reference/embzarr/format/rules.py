"""The ids of SPEC.md's rules, and its limits."""

from enum import StrEnum

from embzarr.errors import InvalidCheckpointError

MAX_MANIFEST_BYTES = 2**26
MAX_JSON_DEPTH = 64
MAX_JSON_ITEMS = 2**22
MAX_SAFE_INTEGER = 2**53 - 1
MAX_FILES_PER_ARRAY = 400_000
MAX_CHUNKS_PER_FILE = 2**20
MAX_CHUNK_BYTES = 2**26
MAX_ID_BYTES = 2**16


class Rule(StrEnum):
    JSON_SYNTAX = "json-syntax"
    JSON_UNIQUE_KEYS = "json-unique-keys"
    JSON_TAGGED = "json-tagged"
    LIMIT_SIZE = "limit-size"
    LIMIT_DEPTH = "limit-depth"
    LIMIT_COUNT = "limit-count"
    LIMIT_CHUNK = "limit-chunk"
    ROOT_COMMITTED = "root-committed"
    VERSION_MAJOR = "version-major"
    FEATURE_KNOWN = "feature-known"
    FEATURE_DECLARED = "feature-declared"
    MANIFEST_PRESENT = "manifest-present"
    MANIFEST_DIGEST = "manifest-digest"
    MANIFEST_SCHEMA = "manifest-schema"
    RUN_AGREES = "run-agrees"
    NAME_SAFE = "name-safe"
    NAME_UNIQUE = "name-unique"
    KEY_UNIQUE = "key-unique"
    INDEX_AGREES = "index-agrees"
    ENTRY_CHILDREN = "entry-children"
    SHARDING_BOUNDS = "sharding-bounds"
    SHARDING_COVER = "sharding-cover"
    OPTIMIZER_SLOTS = "optimizer-slots"
    OPTIMIZER_SHAPE = "optimizer-shape"
    OPTIMIZER_BOUNDS = "optimizer-bounds"
    QUANTIZED_TABLE = "quantized-table"
    ID_MAP_SHAPE = "id-map-shape"
    ID_MAP_ROWS = "id-map-rows"
    ID_MAP_ORDER = "id-map-order"
    IDS_TABLE = "ids-table"
    IDS_OFFSETS = "ids-offsets"
    IDS_UTF8 = "ids-utf8"
    IDS_UNIQUE = "ids-unique"
    IDS_INDEX = "ids-index"
    IDS_DIGEST = "ids-digest"
    IDS_SPARE = "ids-spare"
    IDS_FOLLOWS = "ids-follows"
    BASE_PATH = "base-path"
    BASE_PRESENT = "base-present"
    BASE_SAME = "base-same"
    BASE_FULL = "base-full"
    BASE_ARRAYS = "base-arrays"
    DELTA_ARRAYS = "delta-arrays"
    PATCH_ROWS = "patch-rows"
    STATE_ARRAYS = "state-arrays"
    STATE_RANKS = "state-ranks"
    ZARR_PROFILE = "zarr-profile"
    ZARR_GRID = "zarr-grid"
    ARRAY_AGREES = "array-agrees"
    ARRAY_DIMENSIONS = "array-dimensions"
    ARRAY_FILE_LIST = "array-file-list"
    FILE_PRESENT = "file-present"
    FILE_SIZE = "file-size"
    FILE_DIGEST = "file-digest"
    FILE_SHA256 = "file-sha256"
    INDEX_CRC = "index-crc"
    CHUNK_PRESENT = "chunk-present"
    CHUNK_RANGE = "chunk-range"
    CHUNK_CRC = "chunk-crc"
    CHUNK_SIZE = "chunk-size"
    CRC_TABLE = "crc-table"
    COMMIT_ORDER = "commit-order"
    COMMIT_IMMUTABLE = "commit-immutable"
    COMMIT_EXCLUSIVE = "commit-exclusive"
    DELETE_ORDER = "delete-order"
    DELETE_OWN = "delete-own"
    CLEAR_FAILED = "clear-failed"
    REWRITE_MINOR = "rewrite-minor"
    READ_UNKNOWN_FIELDS = "read-unknown-fields"
    READ_VALUES = "read-values"
    READ_HARDENED = "read-hardened"
    SAVE_ID = "save-id"
    COMPLETE_VALUES = "complete-values"
    VERSION_MINOR = "version-minor"
    BASE_KEPT = "base-kept"
    LOAD_BLOCKS = "load-blocks"
    LOAD_ROUTING = "load-routing"
    LOAD_RESUME = "load-resume"
    LOAD_FOLLOWS = "load-follows"
    VERIFY_UNCHECKED = "verify-unchecked"
    DRAFT_ADVICE = "draft-advice"
    WRITE_ADVICE = "write-advice"


def broken(rule: Rule, message: str, field: str | None = None) -> InvalidCheckpointError:
    """A fault in a manifest; `field` is a path below `attributes.embzarr`."""
    return InvalidCheckpointError(message, rule=rule, json_path=field and f"$.attributes.embzarr.{field}")
