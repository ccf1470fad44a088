"""Pair the model's entries with the checkpoint's, and check that each pair fits."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from embzarr.checkpoint.pairing import catalog_of, pair_entries
from embzarr.errors import MismatchError, UsageError
from embzarr.format import dtypes
from embzarr.format.entries import OPTIMIZER_PREFIX, TABLES, Entry
from embzarr.format.geometry import Shape
from embzarr.format.root import Listing
from embzarr.format.row_space import HASHED, IdMap
from embzarr.messages import Note, listed
from embzarr.torch.live.entry import LiveEntry
from embzarr.torch.live.job import Job
from embzarr.torch.options import LoadOptions, is_prefix
from embzarr.torch.report import LoadReport


class Pairing(NamedTuple):
    listings: dict[str, Listing]
    """What to load into each live key."""
    left_to_hooks: dict[str, str]
    """The saved keys that only a module's own `load_state_dict` can place, by the key that it is given."""
    unfilled: list[str]
    """The live keys that such a module may fill from them."""


def match(
    entries: Mapping[str, LiveEntry],
    saved: Sequence[Listing],
    job: Job,
    flexible: tuple[str, ...],
    options: LoadOptions,
    report: LoadReport,
) -> Pairing:
    """`flexible` has the prefixes of the modules that may take keys and shapes other than their own.

    The number of rows is not checked yet, as it depends on what each entry follows.
    """
    live = {key: each.entry for key, each in entries.items()}
    wanted = [key for key in _wanted(live, options) if not job.skips(key)]
    pairs = _pair(live, saved, options)
    paired = {listing.key for listing in pairs.values()}
    unpaired = [
        listing.key
        for listing in saved
        if listing.key not in paired
        and (options.tables is None if listing.section == TABLES else options.dense)
        and not listing.key.startswith(OPTIMIZER_PREFIX)
        and not is_skipped(listing.key, job, options)
    ]
    pairs = {key: pairs[key] for key in wanted if key in pairs and not job.skips(pairs[key].key)}
    absent = [key for key in wanted if key not in pairs and not key.startswith(OPTIMIZER_PREFIX)]

    if not options.dense or options.tables is not None:
        flexible = ()
    left_to_hooks = {
        options.renamed(key): key for key in unpaired if options.renamed(key).startswith(flexible)
    }
    unfilled = [key for key in absent if key.startswith(flexible)]
    # A buffer that is resized as a table is may follow that table, which a hook would not know.
    heights = set()
    if options.grow or job.ids or job.manager_ids:
        heights = {
            (each.shape[:1], live[key].shape[:1]) for key, each in pairs.items() if each.section == TABLES
        }
    for key, listing in list(pairs.items()):
        listing.check_supported()
        is_resized = (
            live[key].shape != listing.shape and (listing.shape[:1], live[key].shape[:1]) not in heights
        )
        if entries[key].is_buffer and key.startswith(flexible) and is_resized:
            left_to_hooks[key] = pairs.pop(key).key
            unfilled.append(key)
    used = {listing.key for listing in pairs.values()} | set(left_to_hooks.values())
    check_complete(_without(absent, unfilled), _without(unpaired, used), options)

    for key, listing in pairs.items():
        _check_fit(entries[key], listing, options, report)
    asked_for = set(wanted)
    for key in _without(live, [*pairs, *unfilled]):
        report.initialised.append(Note(key, "not in the checkpoint" if key in asked_for else "not asked for"))
        if key in asked_for and key.startswith(OPTIMIZER_PREFIX):
            report.warnings.append(Note(key, "the checkpoint has no state for this wrapping optimizer"))
    for key in _without((listing.key for listing in saved), used):
        why = "not asked for" if key in paired or job.skips(key) else "not in the model"
        report.skipped.append(Note(key, why))
    report.loaded = list(pairs)
    return Pairing(pairs, left_to_hooks, unfilled)


def _without(keys: Iterable[str], others: Iterable[str]) -> list[str]:
    left_out = set(others)
    return [key for key in keys if key not in left_out]


def is_skipped(saved_key: str, job: Job, options: LoadOptions) -> bool:
    """`skip=` may name it as it was saved, or as it is renamed."""
    return job.skips(saved_key) or job.skips(options.renamed(saved_key))


def check_complete(missing: Sequence[str], unexpected: Sequence[str], options: LoadOptions) -> None:
    if options.is_partial:
        unexpected = ()
    if options.strict and (missing or unexpected):
        lacks = {"checkpoint": missing, "model": unexpected}
        faults = [f"the {side} has no {listed(keys)}" for side, keys in lacks.items() if keys]
        raise MismatchError(
            f"{', and '.join(faults)}. Pass rename={{saved: new}} if names changed, "
            "skip=[...], tables=[...] or dense=False to load a part, or strict=False to load whatever matches"
        )


def _wanted(live: Mapping[str, Entry], options: LoadOptions) -> list[str]:
    tables = {key: entry for key, entry in live.items() if entry.section == TABLES}
    names = catalog_of("table in the model", tables.values(), str)
    chosen = tables.keys() if options.tables is None else {names[name] for name in options.tables}
    keys = [key for key in live if key in chosen or (options.dense and key not in tables)]
    return [key for key in keys if not (options.weights_only and key.startswith(OPTIMIZER_PREFIX))]


def _pair(live: Mapping[str, Entry], saved: Sequence[Listing], options: LoadOptions) -> dict[str, Listing]:
    rename = {old: new for old, new in options.rename.items() if not is_prefix(old)}
    by_key = {listing.key: listing for listing in saved}
    saved_named = catalog_of("entry in the checkpoint", saved, by_key.__getitem__)
    live_keys = catalog_of("entry in the model", live.values(), str)
    chosen = {live_keys[new]: saved_named[old] for old, new in rename.items()}
    if len(chosen) < len(rename):
        raise UsageError("rename= maps two saved entries onto one of the model's")
    partners = pair_entries(list(live.values()), saved, chosen, options.renamed)
    for found in partners.values():
        if len(found) > 1:
            keys = listed([listing.key for listing in found])
            message = f"the model ties {keys}, which were saved with separate values"
            raise MismatchError(f"{message}; choose one with rename={{saved: new}} and strict=False")
    return {key: found[0] for key, found in partners.items() if found}


def _check_fit(live: LiveEntry, saved: Listing, options: LoadOptions, report: LoadReport) -> None:
    entry, key = live.entry, live.entry.key
    if not {key, *entry.aliases} & set(saved.keys):
        report.converted.append(Note(key, f"loaded from {saved.key!r}"))
    if (len(entry.shape), entry.shape[1:]) != (len(saved.shape), saved.shape[1:]):
        raise wrong_shape(entry, saved.shape)
    if not live.is_serving:
        check_type(key, entry.dtype, saved.dtype, options, report)
    elif entry.dtype != saved.dtype and not entry.bits:
        report.converted.append(Note(key, f"cast from {saved.dtype} to {entry.dtype}"))


def check_type(key: str, live: str, saved: str, options: LoadOptions, report: LoadReport) -> None:
    if live == saved:
        return
    message = f"the model has the type {live} and the checkpoint {saved}"
    if saved in dtypes.FLOATS and live not in dtypes.FLOATS:
        raise MismatchError(f"{message}, and a cast would drop the fractions", table=key)
    if not options.cast and not (options.is_partial and dtypes.holds(live, saved)):
        raise MismatchError(f"{message}; pass cast=True to convert", table=key)
    report.converted.append(Note(key, f"cast from {saved} to {live}"))


def wrong_shape(entry: Entry, saved: Shape, remedy: str | None = None) -> MismatchError:
    way = "tables=[...]" if entry.section == TABLES else "skip=[...], or pass dense=False"
    remedy = remedy or f"leave it out with {way}"
    return MismatchError(
        f"the model has the shape {entry.shape} and the checkpoint {saved}; {remedy}", table=entry.key
    )


def check_encoding(live: Entry, saved: Entry, options: LoadOptions, report: LoadReport) -> None:
    ours, theirs = live.bits, saved.bits
    if theirs and theirs != ours:
        if not options.cast:
            message = f"it was saved in {theirs} bits, and the model has {ours or live.dtype}"
            raise MismatchError(f"{message}; pass cast=True to convert", table=live.key)
        report.converted.append(Note(live.key, f"dequantized from {theirs} bits"))
    if ours and ours != theirs:
        report.converted.append(Note(live.key, f"quantized to {ours} bits"))


def check_id_map(live: Entry, saved: Entry, report: LoadReport) -> None:
    def refusal(problem: str) -> MismatchError:
        message = f"{problem}, so ids would not find their rows; leave it out with tables=[...]"
        return MismatchError(message, table=live.key)

    ours, theirs = live.row_space, saved.row_space
    if not (ours.has_slots or theirs.has_slots):
        return
    if not (isinstance(ours, IdMap) and isinstance(theirs, IdMap)):
        side = "model" if ours.has_slots else "checkpoint"
        raise refusal(f"only the {side} has it as a managed-collision table")
    if (ours.scheme, dict(ours.arrays)) != (theirs.scheme, dict(theirs.arrays)):
        raise refusal(
            f"the model's id map is {ours.scheme} with {sorted(ours.arrays)}, and the checkpoint's "
            f"{theirs.scheme} with {sorted(theirs.arrays)}"
        )
    if ours.scheme == HASHED and live.shape != saved.shape:
        raise refusal("a hashed id map cannot change its number of rows")

    names = ["hashes_input", "buckets"]
    if ours.scheme == HASHED or ours.hashes_input:
        names.append("input_hash_size")
    is_imported = theirs.parameters.get("input_hash_size") is None  # a state dict records none of these
    problem = None
    for name in names:
        now, then = ours.parameters.get(name), theirs.parameters.get(name)
        if now == then:
            continue
        if name == "hashes_input" and then is None and not is_imported:
            continue  # the first release recorded it for sorted maps alone
        if is_imported and not then:
            text = f"the imported source did not record {name}, so it is taken to have been {now} too"
            report.converted.append(Note(live.key, text))
        else:
            problem = f"{name} is {now} in the model and {then} in the checkpoint"
    if problem:
        raise refusal(problem)
    if ours.needs_rerouting(theirs):
        shards = f"{len(theirs.shard_bounds) - 1} shards to {len(ours.shard_bounds) - 1}"
        report.converted.append(Note(live.key, f"ids re-routed from {shards}, each with its rows"))
