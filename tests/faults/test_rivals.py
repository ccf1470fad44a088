"""Another job saves to the same path, or deletes what is being read."""

import os
import shutil
import time

import numpy as np
import pytest
import torch.distributed as dist

import embzarr
from embzarr import InvalidCheckpointError, StorageError
from tests.faults.jobs import assert_holds, job_at, opens, reach, weights_at
from tests.support.models import assert_same
from tests.support.ranks import Ranks, run
from tests.support.stages import at


def race(path, environment, meeting_place, stage):
    """Two jobs of two ranks enter `stage` together. Returns the seeds of those that were told they saved."""

    def job(seed):
        reach(environment)

        def together():
            (meeting_place / str(seed)).touch()
            while len(os.listdir(meeting_place)) < 2:
                time.sleep(0.001)

        try:
            with at(stage, together):
                job_at(seed).save(path)
        except StorageError as error:
            assert error.rule in ("commit-exclusive", "commit-immutable"), error
            return False
        return True

    meeting_place.mkdir()
    with Ranks(2) as first, Ranks(2) as second:
        first.start(job, 1)
        second.start(job, 2)
        outcomes = {1: first.results(60), 2: second.results(60)}
    assert all(ranks[0] == ranks[1] for ranks in outcomes.values())
    return [seed for seed, ranks in outcomes.items() if ranks[0] is True]


@pytest.mark.parametrize("stage", ["save_agreed", "committing"])
def test_two_jobs_save_to_one_folder(tmp_path, stage):
    (winner,) = race(tmp_path / "run/c", {}, tmp_path / "met", stage)
    assert_holds(tmp_path / "run/c", winner)
    assert os.listdir(tmp_path / "run") == ["c"]


@pytest.mark.stores
def test_two_jobs_save_to_one_url(bucket, tmp_path):
    winners = race(f"{bucket.url}/c", bucket.environment, tmp_path / "met", "save_agreed")
    assert len(winners) == opens(
        f"{bucket.url}/c"
    )  # both may stand back, if the server's create is not atomic
    for winner in winners:
        assert_holds(f"{bucket.url}/c", winner)


@pytest.mark.parametrize("replaced", [False, True])
@pytest.mark.parametrize("stage", ["load_matched", "load_resolved", "load_checked"])
def test_a_checkpoint_is_deleted_during_a_load(tmp_path, path, stage, replaced):
    def job():
        job_at(1).save(path)
        job_at(2).save(tmp_path / "other")
        model = job_at(0)

        def delete():
            shutil.rmtree(path)
            if replaced:  # by files of the same names and sizes, each with good checksums of its own
                shutil.copytree(tmp_path / "other", path)

        with at(stage, delete), pytest.raises(InvalidCheckpointError) as caught:
            model.load(path)
        if stage == "load_matched":
            assert_same(model.weights(), weights_at(0))
        assert ("partly overwritten" in str(caught.value)) == (stage != "load_matched")
        dist.barrier()
        model.load(tmp_path / "other")
        assert_same(model.weights(), weights_at(2))

    run(2, job)


def read_across_a_replacement(path, delete):
    values = np.arange(320_000, dtype=np.float32).reshape(-1, 16)
    embzarr.write(path, {"t": values})
    weight = embzarr.open(path).tables["t"].weight
    np.testing.assert_array_equal(weight[[3]], values[[3]])
    delete()
    with pytest.raises(InvalidCheckpointError, match="file-present"):
        weight[[19_000]]
    embzarr.write(path, {"t": -values})
    for rows in ([3], [19_000], slice(None)):
        with pytest.raises(InvalidCheckpointError):
            weight[rows]


def test_an_open_folder_never_gives_the_rows_of_its_replacement(path):
    read_across_a_replacement(path, lambda: shutil.rmtree(path))


def test_an_open_url_never_gives_the_rows_of_its_replacement(bucket):
    read_across_a_replacement(f"{bucket.url}/c", lambda: [bucket.delete(name) for name in bucket.names()])
