"""`load` and its arguments."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from embzarr.storage import Location, open_store
from embzarr.storage.base import DEFAULT_TIMEOUT
from embzarr.torch.call import collective_call, exclusive
from embzarr.torch.live.job import TrainingJob
from embzarr.torch.loading.matching import LoadOptions
from embzarr.torch.loading.steps import load_checkpoint
from embzarr.torch.report import LoadReport, emit_warnings


@dataclass(frozen=True)
class Loader:
    """`embzarr.torch` and `embzarr.torchrec` export the method of one each."""

    embeddings_are_tables: bool

    @exclusive
    def load(
        self,
        path: Location,
        model: nn.Module,
        optimizer: Any = None,
        *,
        scheduler: Any = None,
        state: Mapping[str, Any] | None = None,
        rank_state: Mapping[str, Any] | None = None,
        rng: bool = False,
        skip: Iterable[str] = (),
        ids: Mapping[str, Any] | None = None,
        tables: Iterable[str] | None = None,
        dense: bool = True,
        rename: Mapping[str, str] | None = None,
        strict: bool = True,
        weights_only: bool = False,
        reset_optimizer: bool = False,
        keep_hyperparameters: bool = False,
        cast: bool = False,
        grow: bool = False,
        evict: bool = False,
        since: Location | None = None,
        process_group: Any = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> LoadReport:
        """Load a checkpoint in place, under any plan and world size. Every rank must call this alike.

        All that manifests and file sizes can show is checked before the model is touched.

        Args:
            scheduler, state, rank_state, rng: As for `save`. Saved state that is not asked for is reported.
            skip: Patterns of keys to leave out, whether the model has them, the checkpoint, or both.
            ids: By table, the id of each of the model's rows. Each saved row moves to where its id is now. By
                any other key or pattern, the table whose rows it follows, or None if it stays by row number.
            tables: Load only these of the model's tables, by key or short name.
            dense: Load the parameters and buffers that are not tables.
            rename: Maps a saved key or short name to the model's. A name that ends in "." is a prefix.
            strict: Refuse if either side has an entry that the other lacks.
            weights_only: Leave every optimizer as it is.
            reset_optimizer: Start an entry's optimizer afresh where the saved one does not fit it.
            keep_hyperparameters: Restore state and counters, but keep the live lr, eps, betas and so on.
            cast: Convert values to the model's types.
            grow: Fill the first rows of a table that has more rows than were saved, and of its followers.
            evict: Drop the least used ids of a managed-collision table where a shard has no room for them.
                In a manager's `restore`, also drop the saved ids that the manager's ids lack.
            since: The checkpoint that the model was last loaded from. Only what may differ from it is
                read, and whatever has changed in the model since.
            timeout: The longest wait for another rank, in seconds.
        """
        with collective_call("load", model, process_group, timeout) as collective:
            options = LoadOptions.checked(
                tables=tables,
                dense=dense,
                rename=rename,
                strict=strict,
                weights_only=weights_only,
                reset_optimizer=reset_optimizer,
                keep_hyperparameters=keep_hyperparameters,
                cast=cast,
                grow=grow,
                evict=evict,
                since=since,
            )
            job = TrainingJob.checked(model, optimizer, scheduler, state, rank_state, rng, skip, ids)
            report = load_checkpoint(collective, open_store(path), job, options, self.embeddings_are_tables)
        emit_warnings(report)
        return report
