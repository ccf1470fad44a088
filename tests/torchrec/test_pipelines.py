"""TorchRec's train pipelines, which are ahead of the step that a checkpoint is of."""

import itertools
import runpy
from pathlib import Path

import pytest
import torch
from torchrec.distributed import train_pipeline
from torchrec.distributed.train_pipeline.train_pipelines import TrainPipelineSemiSync

import embzarr
from embzarr import UsageError
from embzarr.torchrec import CheckpointManager, PipelineLoader, load, save
from tests.support.ranks import on_ranks

pytest.importorskip("torchdata")
EXAMPLE = str(Path(__file__).parents[2] / "reference/examples/pipeline.py")
CPU = torch.device("cpu")
KINDS = {
    "base": train_pipeline.TrainPipelineBase,
    "sparse_dist": train_pipeline.TrainPipelineSparseDist,
    "semi_sync": TrainPipelineSemiSync,
}


def build(kind):
    """The pipeline, the arguments of a save, and the loader."""
    example = runpy.run_path(EXAMPLE)
    # The semi-synchronous one calls these even on CPU.
    torch.Tensor.record_stream, torch.cuda.current_stream = lambda *_: None, torch.cpu.current_stream
    model, optimizer, loader = example["build"]()
    return KINDS[kind](model, optimizer, CPU), (model, optimizer), loader


def labels_of(pipeline, batches, steps):
    return [pipeline.progress(batches)[2].tolist() for _ in range(steps)]


def test_the_example_equals_the_unbroken_run_wherever_in_an_epoch_it_stops(tmp_path):
    @on_ranks(2)
    def _():
        train = runpy.run_path(EXAMPLE)["train"]
        unbroken = train(tmp_path / "unbroken", 33)
        # An epoch has 10 steps, so these leave two batches in the pipeline, then one, then none.
        assert [loss for stop in (3, 9, 12, 30, 33) for loss in train(tmp_path / "broken", stop)] == unbroken


@pytest.mark.parametrize("kind", KINDS)
def test_no_batch_is_skipped_or_repeated(tmp_path, kind):
    @on_ranks(2)
    def _():
        trained = []
        for _ in range(3):
            pipeline, job, loader = build(kind)
            loader = PipelineLoader(loader, pipeline)
            with CheckpointManager(tmp_path, *job, rank_state={"loader": loader}) as manager:
                step = manager.restore().step
                trained += labels_of(pipeline, iter(loader), 3)
                manager.save(step + 3)
        assert trained == [batch.labels.tolist() for batch in itertools.islice(build(kind)[2], 9)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_bare_loader_that_is_ahead_is_refused_and_nothing_else_is(tmp_path, kind):
    @on_ranks(2)
    def _():
        pipeline, job, loader = build(kind)
        others = {"scaler": torch.amp.GradScaler("cpu"), "metric": torch.nn.BatchNorm1d(2)}
        save(tmp_path / "before", *job, rank_state={"loader": loader, **others})
        labels_of(pipeline, (batch for batch in itertools.islice(loader, 8)), 2)
        with pytest.raises(UsageError, match="'loader' is . ahead of .*PipelineLoader"):
            save(tmp_path / "ahead", *job, rank_state={"loader": loader, **others})
        save(tmp_path / "others", *job, rank_state=others, rng=True)
        del pipeline
        save(tmp_path / "after", *job, rank_state={"loader": loader})


def test_a_load_is_refused_while_the_lookahead_would_make_it_wrong(tmp_path):
    @on_ranks(2)
    def _():
        for kind, message in (
            ("sparse_dist", "holds 2 batches of 'loader'"),
            ("semi_sync", "already looked up"),
        ):
            pipeline, job, loader = build(kind)
            state = {"loader": (loader := PipelineLoader(loader, pipeline))}
            labels_of(pipeline, batches := iter(loader), 2)
            save(path := tmp_path / kind, *job, rank_state=state)
            assert not CheckpointManager(tmp_path / "run", *job, rank_state=state).ids
            with pytest.raises(UsageError, match=message):
                load(path, *job, rank_state=state if kind == "sparse_dist" else None)
            if kind == "sparse_dist":
                load(path, *job)  # it has only sent the ids to their ranks
            labels_of(pipeline, batches, 8)
            load(path, *job, rank_state=state)


def test_a_lookup_ahead_is_not_counted_as_a_step(path):
    @on_ranks(2)
    def _():
        pipeline, job, loader = build("semi_sync")
        labels_of(pipeline, iter(loader), 3)
        save(path, *job)

    assert embzarr.open(path).tables["user"].optimizer.step == 3
