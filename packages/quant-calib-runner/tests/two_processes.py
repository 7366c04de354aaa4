"""Run by test_processes.py under torchrun. Each case's outcome is written as JSON, per process."""

import hashlib
import json
import math
import os
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.ao import quantization as ao
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from nets import Net, batches, state
from quant_calib_runner import calibrate, collect_stats


def data():
    """Seven batches, of which only the second takes the rare branch."""
    all_batches = batches(7)
    all_batches[1][0, 0] = 99
    return all_batches


class Rows(Dataset):
    def __init__(self):
        self.rows, self.loaded = torch.cat(data())[:-2], 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.loaded += 1
        return self.rows[index]


def outcome(model, source, **options):
    own = []
    report = calibrate(model, source, callback=own.append, **options)
    digest = hashlib.sha256(repr(state(getattr(model, "module", model))).encode()).hexdigest()
    return {"state": digest, "batches": report.batches, "samples": report.samples, "own": len(own)}


def cases(rank, folder, device="cpu"):
    """With `rank` None, what one process does for the same result."""

    def net():
        return Net(branch=True).to(device)

    def own(*shards):
        return [batch for shard in shards for batch in shard] if rank is None else shards[rank]

    def loader():
        rows, generator = Rows(), torch.Generator().manual_seed(rank or 0)
        shuffled = DataLoader(rows, 8, shuffle=True, generator=generator)
        return outcome(net(), shuffled) | {"loaded": rows.loaded}

    def sampler():
        rows = Rows()
        shards = [DataLoader(rows, 8, sampler=DistributedSampler(rows, 2, r)) for r in (0, 1)]
        return outcome(net(), own(*shards))

    def earlier_statistics():
        collect_stats(model := net(), data()[:3])
        return outcome(model, data()[3:], reset=False)

    def resumed():
        def stop(progress):
            if rank == 1 and progress.batches == 2:
                raise OSError("preempted")

        with suppress(OSError, ValueError):
            calibrate(net(), data(), checkpoint=folder / "run.safetensors", callback=stop)
        return outcome(net(), data(), checkpoint=folder / "run.safetensors")

    def training():
        model = Net(method="moving_average").to(device)
        ddp, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.01)
        history = []
        for x in batches(8)[rank::2]:
            optimizer.zero_grad()
            ddp(x.to(device)).square().mean().backward()
            optimizer.step()
            history.append([model.first.input_q.scale.item(), *model.last.weight_q.scale.tolist()])
        return history

    def late():
        """In a group that has no CPU backend, and would give up on a process after a second."""
        group = dist.new_group(backend="cuda:gloo", timeout=timedelta(seconds=1))
        slow = (time.sleep(2 * rank) or batch for batch in data()[:1])
        return outcome(Net(), slow, distributed=group, shard=False)

    def wrapped():
        return net() if rank is None else DistributedDataParallel(net())

    nan = data()
    nan[3][2, 0] = math.nan
    torchs = ao.QConfig(ao.MinMaxObserver, ao.MinMaxObserver)
    return {
        "list": lambda: outcome(net(), data()),
        "generator": lambda: outcome(net(), iter(data()), method="kl"),
        "num_batches": lambda: outcome(net(), iter(data()), num_batches=5),
        "uneven": lambda: outcome(net(), own(data()[:2], data()[2:])),
        "uneven num_batches": lambda: outcome(net(), own(data()[1:2], data()[2:]), num_batches=4),
        "empty shard": lambda: outcome(net(), own([], data())),
        "loader": loader,
        "sampler": sampler,
        "ddp": lambda: outcome(wrapped(), data()),
        "earlier statistics": earlier_statistics,
        "resumed": resumed,
        "alone": lambda: outcome(net(), data(), distributed=False) if not rank else None,
        "training": training,
        "effort": lambda: outcome(Net().to(device), own(data()[:1], data()[1:]), effort="default"),
        "late": late,
        "nan": lambda: outcome(net(), nan),
        "not data": lambda: outcome(net(), own(data(), "photos/")),
        "unreached": lambda: outcome(net(), data()[2:]),
        "other model": lambda: outcome(Net(branch=bool(rank)).to(device), data()),
        "other options": lambda: outcome(net(), data(), num_batches=2 + rank),
        "same start": lambda: outcome(net(), own(data()[:2], data()[:4:3])),
        "no merge": lambda: outcome(Net(qconfig=torchs).to(device), data()),
    }


if __name__ == "__main__":
    folder, backend, rank = Path(sys.argv[1]), sys.argv[2], int(os.environ["RANK"])
    device = f"cuda:{rank}" if backend == "nccl" else "cpu"
    dist.init_process_group(backend, timeout=timedelta(seconds=60))
    results = {}
    for name, case in cases(rank, folder, device).items():
        try:
            results[name] = case()
        except Exception as error:
            results[name] = f"{type(error).__name__}: {error}"
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
