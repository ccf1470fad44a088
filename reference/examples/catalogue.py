"""Users and movies arrive day by day. A job saves a delta each day, and an 8-bit server follows it by id."""

import argparse
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import ratings
import torch
import torch.distributed as dist
import train
from launch import torchrun
from torchrec.distributed import sharding_plan
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.quant.embedding_modules import MODULE_ATTR_QUANT_STATE_DICT_SPLIT_SCALE_BIAS

import embzarr
import embzarr.cli
from embzarr.torchrec import CheckpointManager, Follower, load

TABLES = ("user", "item")
TOLERANCE = 0.05
"""In rating points."""


def train_daily(folder: Path, days: int, killed_on: int, shardings: list[str]) -> None:
    """On each rank. The tables have room to spare, and each new id takes the next row."""
    dist.init_process_group("gloo")
    data = dict(np.load(folder / "log.npz"))
    model, optimizer = train.build(int(data["room"][0]), int(data["room"][1]), shardings)
    with CheckpointManager(folder / "run", model, optimizer, incremental=True) as manager:
        first = manager.restore().step or 0
        rows = {name: {id_: row for row, id_ in enumerate(manager.ids.get(name, ()))} for name in TABLES}
        for day in range(first, days):
            if day == killed_on and not dist.get_rank():
                os.kill(os.getpid(), signal.SIGKILL)
            today = data["day"] == day
            users, items = (
                torch.tensor([known.setdefault(id_, len(known)) for id_ in data[name][today].tolist()])
                for name, known in rows.items()
            )
            train.train_step(
                model, optimizer, train.Data(users, items, torch.tensor(data["score"][today])), day
            )
            manager.save(day + 1, ids={name: list(known) for name, known in rows.items()})
    dist.destroy_process_group()


def serving_model(room: list[int]) -> Any:
    """8-bit tables in two shards each, all in this process."""
    model: Any = train.Recommender(room[0], room[1], device="cpu")
    setattr(model.ebc, MODULE_ATTR_QUANT_STATE_DICT_SPLIT_SCALE_BIAS, True)
    model = quantize_inference_model(model, quantization_dtype=torch.qint8)
    set_propogate_device(True)  # or TorchRec puts the shards on CUDA
    sharder = QuantEmbeddingBagCollectionSharder(
        fused_params={"__register_quant_state_dict_split_scale_bias": True}
    )
    per_table = {
        "user": sharding_plan.column_wise([1, 0], compute_kernel="quant"),
        "item": sharding_plan.row_wise(compute_kernel="quant"),
    }
    plan = sharding_plan.construct_module_sharding_plan(model.ebc, per_table, sharder, 2, 2, "cpu")
    return shard_quant_model(model, 2, "cpu", "cpu", [sharder], sharding_plan=ShardingPlan({"ebc": plan}))[0]


def run_job(folder: Path, days: int) -> None:
    torchrun(2, "catalogue.py", folder, days, days // 2, "row_wise", "table_wise", killed=True)
    torchrun(3, "catalogue.py", folder, days, -1, "column_wise", "row_wise")


@torch.no_grad()
def follow(folder: Path, log: dict[str, Any], days: int) -> None:
    room, updates = log["room"].tolist(), 0
    follower = Follower(folder / "run", served := serving_model(room))
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run_job, folder, days)
        while not job.done():
            updates += bool(follower.update())
            time.sleep(0.1)
        job.result()
    updates += bool(follower.update())

    asked = {name: log[name][log["day"] < days] for name in TABLES}
    with follower.lock:  # so that an update on another thread could not come between ids and rows
        scores = served(*(torch.from_numpy(follower.rows_of(name, asked[name])).int() for name in TABLES))
    latest = embzarr.Run(folder / "run")[days]
    rows = [torch.from_numpy(latest.tables[name].rows_of(asked[name])).int() for name in TABLES]
    load(latest.path, fresh := serving_model(room))
    load(latest.path, exact := train.Recommender(room[0], room[1], device="cpu"), weights_only=True)
    furthest = (scores - exact(*rows)).abs().max()
    if not torch.equal(scores, fresh(*rows)) or not furthest <= TOLERANCE:
        sys.exit("The server does not predict what a full load does.")
    users, items = (len(follower.ids[name]) for name in TABLES)
    print(f"After {updates} updates the server knows {users:,} users and {items:,} movies.")
    print(f"It predicts exactly what a full load does, and within {furthest:.3f} of the float model.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", type=Path, metavar="FILE", help=ratings.read.__doc__)
    parser.add_argument("--days", type=int, default=60, help="the most to train on; default: 60")
    options = parser.parse_args()
    try:
        data = ratings.read(options.ratings) if options.ratings else ratings.generate(20_000, 20_000, 10_000)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if (days := min(options.days, int(data.days.max()) + 1)) < 2:
        parser.error("it takes two days or more, and ratings that have a time in seconds in a fourth column")
    log: dict[str, Any] = {
        "user": data.user_ids[data.users],
        "item": data.item_ids[data.items],
        "day": data.days,
    }
    log |= {
        "score": data.scores - data.scores.mean(),
        "room": np.array([len(data.user_ids), len(data.item_ids)]),
    }
    with tempfile.TemporaryDirectory() as name:
        np.savez((folder := Path(name)) / "log.npz", **log)
        print(f"Train {days} days: on 2 ranks until a kill on day {days // 2}, and then on 3.\n", flush=True)
        follow(folder, log, days)
        embzarr.cli.main(["ls", str(folder / "run")])


if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        train_daily(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
    else:
        main()
