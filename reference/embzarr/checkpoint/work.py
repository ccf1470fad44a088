"""A draft that a killed command leaves behind, and that the same command takes up again."""

import secrets
from typing import Self

from embzarr.errors import StorageError
from embzarr.format import documents
from embzarr.format.documents import MANIFEST_NAME, digest
from embzarr.format.root import Origin
from embzarr.storage.base import READ_FAILURES, Store
from embzarr.workers import WorkersError

_MOST_BYTES = 2**12


def new_save_id() -> str:
    return secrets.token_hex(16)


def write_mark(origin: Origin, identity: object) -> bytes:
    """The identity may hold ids that are being erased, so only a salted digest of it is kept."""
    work = digest(ascii((origin.save_id, identity)).encode())
    return documents.group_bytes(origin.to_json() | {"work": work})


def read_mark(store: Store, path: str, identity: object, remedy: str) -> Origin | None:
    """The origin of the unfinished work that `path` marks, if any. Work with another identity is refused."""
    try:
        with store.open(path) as file:
            data = file.read_all(_MOST_BYTES)
        origin = Origin.from_json(documents.manifest_in(documents.loads(data)), "")
    except (*READ_FAILURES, LookupError, TypeError):
        return None
    if data != write_mark(origin, identity):
        raise StorageError(
            f"{store.location} holds unfinished work from another source or with other options; "
            f"run that command again to finish it, or {remedy}"
        )
    return origin


class Work:
    """Unless it is committed in the `with` block, it is discarded, or after an interruption kept."""

    def __init__(self, store: Store, identity: object = None, discard_incomplete: bool = False) -> None:
        """The text of `identity` names the source and the options. Work that has none is never taken up."""
        self.store, self._identity = store, identity
        self._origin, self.is_resumed = Origin.new(new_save_id()), False
        self.draft = store.draft(self._origin.save_id, discard_incomplete)

    @property
    def origin(self) -> Origin:
        """All attempts record one time, so that two which overlap write the same bytes."""
        return Origin.new(self._origin.save_id) if self._identity is None else self._origin

    def __enter__(self) -> Self:
        earlier = () if self._identity is None else self.store.unfinished()
        for save_id in earlier:
            draft = self.store.draft(save_id)
            if origin := read_mark(draft.readable(), draft.mark_path, self._identity, "remove that folder"):
                self.draft, self._origin, self.is_resumed = draft, origin, True
                break
        self.draft.allow_repeated_files()
        if self.is_resumed:
            self.draft.take_up()
            return self
        self.draft.begin()
        try:
            if self._identity is not None:
                self.draft.put(self.draft.mark_path, write_mark(self._origin, self._identity))
                self.draft.flush()
        except BaseException:
            self.draft.abort()
            raise
        return self

    def commit(self, root: bytes, name: str = MANIFEST_NAME) -> None:
        self.draft.commit(root, name)
        if self._identity is not None:
            self.draft.remove_mark()

    def __exit__(self, _: object, failure: BaseException | None, *__: object) -> None:
        is_interrupted = isinstance(failure, KeyboardInterrupt | SystemExit | WorkersError)
        if is_interrupted and self._identity is not None:
            self.draft.suspend()
        else:
            self.draft.abort()  # nothing is left to remove after a commit
