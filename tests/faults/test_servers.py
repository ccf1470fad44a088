"""An object store that misbehaves while several ranks use it."""

import os
import time
import zlib

import numpy as np
import pytest

import embzarr
from embzarr import StorageError
from embzarr.storage import open_store
from embzarr.torchrec import CheckpointManager
from tests.faults.jobs import assert_holds, job_at, opens, reach, save_next, weights_at
from tests.support.models import Job, Table, assert_same
from tests.support.ranks import run
from tests.support.servers import Refusal

SMALL = {"t": np.ones((2, 2), np.float32)}


def save(environment, url, step, patience=10):
    reach(environment, patience)
    save_next(url, step)


def restore(environment, url, patience=10):
    reach(environment, patience)
    job = job_at(0)
    step = CheckpointManager(url, job.model, job.optimizer).restore(fallback=True).step
    assert_same(job.weights(), weights_at(step))
    return step


def refused(call, *arguments):
    with pytest.raises(StorageError):
        call(*arguments, patience=0.2)


@pytest.mark.stores("moto", "azurite", "google")
def test_every_request_fails_once(bucket):
    seen, dealt = set(), set()

    def first_attempt_fails(request):
        identity = request.method, request.path, request.headers.get("range")
        if identity in seen:
            return None
        seen.add(identity)
        faults = [500, 503, "drop", "delay", "cut the body" if request.method == "GET" else "lose the reply"]
        dealt.add(
            fault := faults[zlib.crc32(repr(identity).replace(bucket.prefix, "").encode()) % len(faults)]
        )
        return time.sleep(0.1) if fault == "delay" else fault

    bucket.fault = first_attempt_fails
    for step in (1, 2):
        run(2, save, bucket.environment, bucket.url, step)
    assert run(3, restore, bucket.environment, bucket.url) == [2] * 3
    assert {name.partition("/")[0] for name in bucket.names()} == {"step-2"}
    assert len(dealt) == 6


@pytest.mark.parametrize("fault", [503, "drop"])
@pytest.mark.stores("moto", "azurite", "google")
def test_an_outage_fails_every_rank_and_is_not_taken_for_damage(bucket, fault):
    place = bucket.environment, bucket.url
    run(2, save, *place, 1)
    bucket.fault = lambda request: fault if request.path.endswith("step-2/tables/a/weight/c.1.0") else None
    run(2, refused, save, *place, 2)
    bucket.fault = lambda request: fault if request.path.endswith("/a/weight/c.1.0") else None
    run(2, refused, restore, *place)
    bucket.fault = lambda request: fault
    run(2, refused, restore, *place)  # and not a clean start
    bucket.fault = lambda request: None
    assert not opens(f"{bucket.url}/step-2")
    assert_holds(f"{bucket.url}/step-1", 1)
    run(2, save, *place, 2)
    assert run(2, restore, *place) == [2, 2]


@pytest.mark.parametrize("name", ["/.embzarr-claims/zarr.json", "/c/zarr.json"])
def test_a_conflict_that_leaves_no_object_is_retried(bucket, name):
    conflicts = [409, 409]

    def conflict(request):
        return (
            conflicts.pop() if conflicts and request.method == "PUT" and request.path.endswith(name) else None
        )

    bucket.fault = conflict
    embzarr.write(f"{bucket.url}/c", SMALL)
    assert not conflicts and embzarr.verify(f"{bucket.url}/c").ok


@pytest.mark.parametrize("code", ["OperationAborted", "ConditionalRequestConflict"])
def test_a_passing_conflict_on_any_put_or_delete_is_retried(bucket, code):
    seen = set()

    def first_attempt_conflicts(request):
        is_change = request.method in ("PUT", "DELETE") or "?delete" in request.path
        if is_change and (request.method, request.path) not in seen:
            seen.add((request.method, request.path))
            return Refusal(409, code)

    bucket.fault = first_attempt_conflicts
    embzarr.write(f"{bucket.url}/c", SMALL)
    assert embzarr.verify(f"{bucket.url}/c").ok
    store = open_store(f"{bucket.url}/c")
    store.delete(list(store.files()))
    assert bucket.names() == [] and len(seen) > 8


@pytest.mark.parametrize("name", ["/c.0.0", "/run/zarr.json"])
def test_a_lasting_conflict_is_given_in_the_words_of_the_store(bucket, name):
    bucket.fault = lambda request: Refusal(409, "InvalidBucketState") if request.path.endswith(name) else None
    with pytest.raises(StorageError, match="409.*InvalidBucketState") as caught:
        embzarr.write(f"{bucket.url}/c", SMALL)
    assert "exists" not in str(caught.value)


def test_endless_conflicts_are_not_blamed_on_another_save(bucket):
    bucket.fault = lambda request: 409 if request.method == "PUT" else None
    with pytest.raises(StorageError, match="keeps reporting a conflict"):
        embzarr.write(f"{bucket.url}/c", SMALL)


@pytest.mark.stores("moto", "azurite", "google")
def test_deleting_goes_on_past_a_missing_object(bucket):
    embzarr.write(f"{bucket.url}/c", SMALL)
    files = [name.removeprefix("c/") for name in bucket.names() if ".embzarr" not in name]
    open_store(f"{bucket.url}/c").delete(["missing", *files])
    assert bucket.names() == []


@pytest.mark.stores("moto", "azurite", "google")
def test_a_sharded_job_restarts_at_another_world_size(bucket):
    environment, url = bucket.environment, bucket.url

    def job(sharding, until):
        os.environ.update(environment)
        model = Job([Table("t", sharding)], "adagrad", head=True)
        with CheckpointManager(url, model.model, model.optimizer, every=2, keep_last=1) as manager:
            first = manager.restore().step
            for step in range(first, until):
                model.train([step])
                manager.save(step + 1)
        return first, model.values()

    run(2, job, "row_wise", 5)
    first, resumed = run(3, job, "column_wise", 7)[0]
    assert first == 4
    (uninterrupted,) = run(1, lambda: Job([Table("t")], "adagrad", head=True).train(range(7)).values())
    assert_same(resumed, uninterrupted, 1e-5)
