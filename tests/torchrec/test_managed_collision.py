"""After a load, every raw id must still find its own embedding."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchrec
import zarr
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import sharding_plan
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.types import ShardingPlan
from torchrec.inference.modules import quantize_embeddings, quantize_inference_model
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.modules.hash_mc_evictions import HashZchEvictionConfig, HashZchEvictionPolicyName
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad
from torchrec.quant import embedding_modules as quant_modules

import embzarr
from embzarr import MismatchError, UnsupportedError
from embzarr.array.reader import ArrayReader
from embzarr.cli import main
from embzarr.torchrec import CheckpointManager, Follower, load, save
from tests.support.histories import files_of
from tests.support.models import Job, Table, assemble, assert_same, local_shards, place
from tests.support.ranks import on_ranks, run
from tests.support.reads import bytes_read, size_of

pytestmark = pytest.mark.stack

# Below and above input_hash_size, which are routed differently.
IDS = torch.cat(
    [torch.randperm(4000, generator=torch.Generator().manual_seed(0))[:24], 10**12 + 7 * torch.arange(24)]
)
TYPES = {8: torch.qint8, 4: torch.quint4x2, 16: torch.float16}


class Model(nn.Module):
    def __init__(
        self,
        rows=240,
        bags=False,
        policy=mc_modules.DistanceLFU_EvictionPolicy,
        hash_size=4000,
        buckets=0,
        interval=1,
    ):
        super().__init__()
        self.bags = bags
        device = torch.device("meta" if dist.is_initialized() else "cpu")
        configs = [
            (torchrec.EmbeddingBagConfig if bags else torchrec.EmbeddingConfig)(
                rows, 8, "t", feature_names=["f"]
            )
        ]
        tables = (torchrec.EmbeddingBagCollection if bags else torchrec.EmbeddingCollection)(
            configs, device=device
        )
        id_map = mc_modules.MCHManagedCollisionModule(rows, device, policy(), interval, hash_size)
        if buckets:
            eviction = (
                HashZchEvictionPolicyName.SINGLE_TTL_EVICTION,
                HashZchEvictionConfig(["f"], single_ttl=1),
            )
            id_map = HashZchManagedCollisionModule(
                rows, device, buckets, eviction_policy_name=eviction[0], eviction_config=eviction[1]
            )
        wrapper = getattr(mc_embedding_modules, f"ManagedCollisionEmbedding{'Bag' * bags}Collection")
        self.sparse = wrapper(tables, mc_modules.ManagedCollisionCollection({"t": id_map}, configs), True)
        _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.1, "eps": 1e-3})

    def forward(self, ids):
        found, _ = self.sparse(torchrec.KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids)))
        return found.values() if self.bags else found["f"].values()


def build(bags=False, **options):
    torch.manual_seed(place()[0])
    model = Model(bags=bags, **options)
    if not dist.is_initialized():
        return model
    sharder = (
        ManagedCollisionEmbeddingBagCollectionSharder if bags else ManagedCollisionEmbeddingCollectionSharder
    )()
    plan = sharding_plan.construct_module_sharding_plan(
        model.sparse, {"t": sharding_plan.row_wise()}, sharder, device_type="cpu"
    )
    return DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
    )


def train(model, steps, ids=IDS):
    """The first ids are used the most."""
    model.train()
    torch.manual_seed(place()[0])  # a new id's row is initialised at random
    for step in steps:
        batch = torch.cat([ids[:8].repeat(1 if step else 3), ids[8:], ids[:8].repeat(2 if step else 0)])
        # This clears the state of a row that changes hands, and has no CPU operator.
        with mock.patch.object(SplitTableBatchedEmbeddingBagsCodegen, "reset_embedding_weight_momentum"):
            (model(batch) * (batch[:, None] % 13 + 1)).sum().backward()
    return model


def embeddings(model, ids=IDS):
    with torch.no_grad():
        return model.eval()(ids).numpy()


def buffers(model):
    return {key: assemble(local_shards(value)) for key, value in model.state_dict().items()}


def by_id(path, name):
    """An array of a checkpoint in the order of its raw ids, read with no help from the code under test."""

    def read(array):
        return zarr.open_array(path / "tables/t" / array, mode="r")[:]

    raw_ids = read("id_map/raw_ids")
    entries = np.argsort(raw_ids)[: (raw_ids != 2**63 - 1).sum()]
    return read(name)[entries if name.startswith("id_map") else read("id_map/rows")[entries]]


@pytest.mark.parametrize("bags", [False, True])
def test_the_same_shards_restore_exactly(path, bags):
    @on_ranks(2)
    def _():
        save(path, source := train(build(bags), range(3)))
        report = load(path, target := train(build(bags), range(5), IDS + 1))
        assert not report.converted
        assert_same(buffers(target), buffers(source))
        assert_same(buffers(train(target, [3, 4])), buffers(train(source, [3, 4])))

    table = embzarr.open(path).tables["t"]
    assert (table.row_space, list(embzarr.open(path).dense)) == ("slot", [])
    assert embzarr.verify(path).ok


@pytest.mark.parametrize("hash_size", [4000, 2**63 - 1])
@pytest.mark.parametrize("worlds", [(2, 4), (4, 3), (3, 2), (4, 1), (2, None), (None, 3)], ids=str)
def test_another_world_size_re_routes_every_id(tmp_path, worlds, hash_size):
    ids = IDS if hash_size == 4000 else IDS * 9_000_000

    def start():
        save(tmp_path / "before", model := train(build(hash_size=hash_size), range(3), ids))
        return embeddings(model, ids)

    def resume():
        report = load(tmp_path / "before", model := train(build(hash_size=hash_size), [0], ids + 1))
        assert "ids re-routed" in str(report)
        save(tmp_path / "after", model)
        found = embeddings(model, ids)
        train(model, [3], torch.cat([ids[:-1], ids[-1:] + 1]))  # admits one new id
        assert (embeddings(model, ids)[-1] == found[-1]).all()
        return found

    before, after = (
        run(world, job)[0] if world else job() for world, job in zip(worlds, (start, resume), strict=True)
    )
    assert len(np.unique(before, axis=0)) == len(ids)
    np.testing.assert_array_equal(after, before)
    for name in ("id_map/raw_ids", "id_map/counts", "id_map/last_access_iter", "weight", "optimizer/sum"):
        assert by_id(tmp_path / "before", name).any()
        np.testing.assert_array_equal(by_id(tmp_path / "after", name), by_id(tmp_path / "before", name))
    assert embzarr.verify(tmp_path / "after").ok
    assert main(["diff", str(tmp_path / "before"), str(tmp_path / "after")]) == 0


def feed(model, steps):
    """Ids that are new at each step, in batches of several sizes."""
    for step in steps:
        ids = (torch.arange(2 + step % 3) * 811 + 37 * step) % 4000
        train(model, [1], torch.cat([IDS[:8], ids]))
    return model


def known_ids(model, path):
    save(path, model)
    return set(embzarr.open(path).tables["t"].ids[:].compressed().tolist())


@pytest.mark.parametrize("policy", [mc_modules.DistanceLFU_EvictionPolicy, mc_modules.LFU_EvictionPolicy])
@pytest.mark.parametrize("world", [None, 2])
def test_ids_seen_since_the_last_eviction_round_come_back(tmp_path, world, policy):
    def start():
        for at in (3, 5):
            first, resumed = (feed(build(interval=5, policy=policy), steps) for steps in (range(at), [9, 8]))
            save(tmp_path / str(at), first)
            load(tmp_path / str(at), resumed)
            assert_same(buffers(feed(resumed, range(at, 11))), buffers(feed(first, range(at, 11))))
        return known_ids(first, tmp_path / "unbroken")

    def resume():
        load(tmp_path / "3", model := build(interval=5, policy=policy))
        return known_ids(feed(model, range(3, 11)), tmp_path / "resumed")

    expected = run(world, start)[0] if world else start()
    assert len(expected) > 30 and run(3, resume)[0] == expected


def test_a_shorter_eviction_interval_still_has_its_rounds(tmp_path):
    save(tmp_path / "before", feed(build(interval=9), range(6)))
    load(tmp_path / "before", model := build(interval=2))
    assert 37 in known_ids(feed(model, [6]), tmp_path / "after")


def quantized_by_default(model, bits):
    return quantize_inference_model(model, quantization_dtype=TYPES[bits])


def quantized_explicitly(model, bits):
    wrapper = type(model.sparse)
    if not hasattr(quant_modules, name := f"Quant{wrapper.__name__}"):
        pytest.skip(f"this TorchRec has no {name}")
    mapping = {wrapper: getattr(quant_modules, name)}
    return quantize_embeddings(
        model, TYPES[bits], True, additional_qconfig_spec_keys=[wrapper], additional_mapping=mapping
    )


@pytest.mark.parametrize("quantized", [quantized_by_default, quantized_explicitly])
@pytest.mark.parametrize("bags", [False, True])
@pytest.mark.parametrize("world", [None, 2])
def test_a_quantized_model_serves_each_id_its_own_vector(tmp_path, world, bags, quantized):
    def start():
        save(tmp_path / "float", train(build(bags), range(3)))

    run(world, start) if world else start()
    assert main(["quantize", str(tmp_path / "float"), str(tmp_path / "small"), "--bits", "4"]) == 0
    load(tmp_path / "float", control := build(bags))
    expected = {bits: embeddings(quantized_by_default(copy.deepcopy(control).eval(), bits)) for bits in TYPES}
    assert len(np.unique(expected[8], axis=0)) == len(IDS)
    for source, bits in [("float", 8), ("float", 4), ("float", 16), ("small", 4)]:
        load(tmp_path / source, model := quantized(build(bags).eval(), bits))
        np.testing.assert_array_equal(embeddings(model), expected[bits])


def test_diff_follows_raw_ids(tmp_path, capsys):
    run(2, lambda: save(tmp_path / "a", train(build(), [0])))

    @on_ranks(3)
    def _():
        load(tmp_path / "a", model := build())
        save(tmp_path / "b", train(model, [1], torch.tensor([IDS[30]] * 9 + [4001])))

    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 1
    out = capsys.readouterr().out
    assert f"weight differs in 1 raw ids ({IDS[30]})" in out and "1 raw ids are only in B (4001)" in out


def test_an_overflow_is_refused_with_its_count_unless_eviction_is_allowed(path):
    ids = torch.arange(40)  # all routed to the first shard

    @on_ranks(1)
    def before():
        save(path, model := train(build(rows=64), range(3), ids))
        return embeddings(model, ids)

    @on_ranks(4)
    def _():
        model = build(rows=64)
        untouched = buffers(model)
        with pytest.raises(MismatchError, match=r"25 ids do not fit.*evict=True"):
            load(path, model)
        assert_same(buffers(model), untouched)
        with pytest.warns(embzarr.CheckpointWarning, match="25 of its least used ids were evicted"):
            load(path, model, evict=True)
        kept = (embeddings(model, ids) == before[0]).all(axis=1)
        assert kept.sum() == 15 and kept[:8].all()


@pytest.mark.parametrize(("rows", "option"), [(400, "grow"), (120, "evict")])
def test_a_changed_capacity(path, rows, option):
    @on_ranks(2)
    def _():
        save(path, source := train(build(), range(2)))
        with pytest.raises(MismatchError, match=f"{option}=True"):
            load(path, model := build(rows=rows))
        load(path, model, **{option: True})
        np.testing.assert_array_equal(embeddings(model), embeddings(source))


def test_maps_that_do_not_fit(tmp_path):
    @on_ranks(2)
    def _():
        save(tmp_path / "slots", build())
        plain = Job([Table("t", rows=240, dim=8)], "rowwise_adagrad").save(tmp_path / "plain")
        for path, model, message in [
            ("slots", plain.model, "only the checkpoint has it as a managed-collision table"),
            ("plain", build(), "only the model has it"),
            ("slots", build(policy=mc_modules.LFU_EvictionPolicy), "last_access_iter"),
            ("slots", build(buckets=4), "is hashed with"),
        ]:
            with pytest.raises(MismatchError, match=message):
                load(tmp_path / path, model)

    with pytest.raises(UnsupportedError, match="an id map must be in"):
        save(tmp_path / "bare", Model().sparse._managed_collision_collection)


def test_hash_zch_buffers_round_trip_at_the_same_bucket_count(path):
    def saved_buffers():
        model = build(buckets=12)
        for key, value in model.state_dict().items():
            for offsets, shard in local_shards(value) if "bucket" not in key else ():
                shard.copy_(torch.arange(len(shard))[:, None] + offsets[0] + len(key) + place()[0])
        save(path, model)
        return buffers(model)

    expected = run(4, saved_buffers)[0]
    assert any("identities" in key for key in expected) and any("metadata" in key for key in expected)

    @on_ranks(3)
    def _():
        load(path, model := build(buckets=12))
        assert_same(buffers(model), expected)
        with pytest.raises(MismatchError, match="buckets is 6 in the model and 12 in the checkpoint"):
            load(path, build(buckets=6))


def hash_zch_holding(ids, rows, buckets, **options):
    """It cannot train without a GPU, so each id is put in the bucket that the module itself names."""
    config = torchrec.EmbeddingConfig(rows, 1, "t", feature_names=["f"])
    id_map = HashZchManagedCollisionModule(rows, torch.device("cpu"), buckets, **options)
    kept, _, starts = id_map.input_mapper(ids)
    places = starts + torch.arange(len(ids))
    id_map._hash_zch_identities[places, 0] = kept
    collection = mc_modules.ManagedCollisionCollection({"t": id_map}, [config])
    tables = torchrec.EmbeddingCollection([config], device=torch.device("cpu"))
    return mc_embedding_modules.ManagedCollisionEmbeddingCollection(tables, collection), places


@pytest.mark.parametrize(("hash_size", "least"), [(0, -(10**12)), (10**12 + 1, 0)])
def test_a_hash_zch_lookup_reads_one_bucket(path, monkeypatch, hash_size, least):
    rows, ids = 2**20, torch.from_numpy(np.random.default_rng(0).integers(least, 10**12, 40))
    model, places = hash_zch_holding(ids, rows, 16, input_hash_size=hash_size)
    save(path, model)
    (table,) = embzarr.open(path).tables.values()
    sizes, read = [], ArrayReader.read
    monkeypatch.setattr(ArrayReader, "read", lambda *call: sizes.append(len(out := read(*call))) or out)
    assert [int(table.rows_of(id_)) for id_ in ids.tolist()] == places.tolist()
    assert sizes == [rows // 16] * len(ids)
    assert table.rows_of([*ids.tolist(), 5], missing=-1).tolist() == [*places.tolist(), -1]


def test_the_parts_of_ids_that_hash_zch_can_keep_are_not_taken_for_ids(path):
    ids = torch.tensor([13, 3])
    model, places = hash_zch_holding(ids, 16, 4, inference_dispatch_div_train_world_size=True)
    save(path, model)
    (table,) = embzarr.open(path).tables.values()
    with pytest.raises(embzarr.UsageError, match="hashes_input"):
        table.rows_of([3])  # which is what the map holds for 13
    assert table.rows_of(ids // 4, hashed=True).tolist() == places.tolist()
    load(path, model)
    with pytest.raises(MismatchError, match="hashes_input"):
        load(path, hash_zch_holding(ids, 16, 4)[0])


def test_a_hash_zch_map_that_does_not_say_if_it_keeps_parts_still_loads(path):
    save(path, saved := hash_zch_holding(torch.tensor([13]), 16, 4)[0])
    model, _ = hash_zch_holding(torch.tensor([2]), 16, 4, inference_dispatch_div_train_world_size=True)
    load(path, model)
    assert_same(buffers(model), buffers(saved))


@pytest.mark.parametrize(
    ("buffer", "rule"), [("_mch_sorted_raw_ids", "order"), ("_mch_remapped_ids_mapping", "rows")]
)
def test_a_map_that_would_lose_ids_is_refused(path, buffer, rule):
    source = train(build(), [0])
    values = next(value for key, value in source.state_dict().items() if key.endswith(buffer))
    values[1] = values[0]
    save(path, source)
    with pytest.raises(embzarr.InvalidCheckpointError, match=f"id-map-{rule}"):
        load(path, build())


@pytest.mark.parametrize("world", [1, 2])
def test_a_changed_id_map_costs_what_changed_and_a_server_follows_it(tmp_path, world):
    rows, ids = 24_000, torch.arange(15_000) * 7 + 10**9

    def day(number):
        model = build(rows=rows, policy=mc_modules.LFU_EvictionPolicy)
        with CheckpointManager(tmp_path / "run", model, incremental=True, keep_last=None) as manager:
            manager.restore()
            train(
                model,
                [number],
                torch.cat([ids[:20], 5 + 11 * torch.arange(10) + 1000 * number]) if number else ids,
            )
            for step in [number + 1] if number else [0, 1]:  # the first two saves are both bases
                manager.save(step)
        save(tmp_path / f"whole-{number}", model)

    served = {
        "float": lambda: build(rows=rows, policy=mc_modules.LFU_EvictionPolicy).eval(),
        "8-bit": lambda: quantized_by_default(
            build(rows=rows, policy=mc_modules.LFU_EvictionPolicy).eval(), 8
        ),
    }
    followers = {name: (model := make(), Follower(tmp_path / "run", model)) for name, make in served.items()}
    asked = torch.cat([ids[::50], 5 + 11 * torch.arange(10) + 1000, 5 + 11 * torch.arange(10) + 2000])
    for number in range(3):
        run(world, day, number)
        latest, whole = tmp_path / f"run/step-{number + 1}", tmp_path / f"whole-{number}"
        assert embzarr.verify(latest).ok and embzarr.diff(latest, whole).same
        assert not number or size_of(latest) < size_of(whole) / 20
        for name, (model, follower) in followers.items():
            with bytes_read() as read:
                follower.update()
            assert not number or read.total < size_of(whole) / 10
            load(whole, fresh := served[name](), weights_only=True)
            with torch.no_grad():
                assert torch.equal(model(asked), fresh(asked))


def test_an_erased_id_is_gone_and_every_other_keeps_its_row(path, tmp_path):
    options = {"interval": 2}  # so that the ids are also among those seen since the last round
    model, erased, others = train(build(**options), range(4)), IDS[24::3], IDS[25::3]
    save(path, model)
    embzarr.erase(path, tmp_path / "new", "t", erased)
    for folder, is_there in ((path, True), (tmp_path / "new", False)):
        data = b"".join(files_of(folder).values())
        assert {each.tobytes() in data for each in erased.numpy()} == {is_there}
    load(tmp_path / "new", resumed := build(**options))
    np.testing.assert_array_equal(embeddings(resumed, others), embeddings(model, others))
    rows = embzarr.open(path).tables["t"].rows_of(others)
    save(tmp_path / "later", train(resumed, [4], others))
    np.testing.assert_array_equal(embzarr.open(tmp_path / "later").tables["t"].rows_of(others), rows)
