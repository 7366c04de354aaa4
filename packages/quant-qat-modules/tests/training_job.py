"""A model with every kind of layer. Under torchrun, it trains and writes each step's scales."""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import quant_qat_modules as qat
from comparing import quantizers
from quant_observers import get_qconfig


class Everything(nn.Module):
    def __init__(self, recurrent=True, **options):
        super().__init__()
        torch.manual_seed(0)
        qconfig = get_qconfig("ncnn", every_layer=True, **{"method": "moving_average", **options})
        with qat.switch_on_quantization(qconfig=qconfig):
            self.down, self.up = qat.ConvBn2d(2, 4, 3), qat.ConvTransposeBn2d(4, 4, 2, 2, groups=2)
            self.pool, self.position = nn.AdaptiveAvgPool2d(2), nn.Embedding(4, 4)
            self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
            self.rnns = nn.ModuleList([nn.LSTM(4, 4), nn.GRU(4, 4)] if recurrent else [])
            self.head = nn.Linear(4, 3)

    def forward(self, x):
        x = self.pool(self.up(self.down(x).relu())).flatten(2).transpose(1, 2)
        x = x + self.position(torch.arange(4, device=x.device))
        x = x + self.attention(x, x, x, need_weights=False)[0]
        for rnn in self.rnns:
            x = x + rnn(x)[0]
        return self.head(x)


def images(seed):
    return torch.randn(3, 2, 6, 6, generator=torch.Generator().manual_seed(seed)) * (1 + seed)


def train(rank, **options):
    model = nn.parallel.DistributedDataParallel(Everything(**options))
    optimizer, history = torch.optim.Adam(model.parameters(), 0.01), []
    for step in range(4):
        optimizer.zero_grad()
        model(images(2 * step + rank)).square().mean().backward()
        optimizer.step()
        history.append({name: q.scale.tolist() for name, q in quantizers(model).items()})
    return history


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    results = {
        "observed": train(rank),
        "histogram": train(rank, method="mse"),
        "learned": train(rank, learnable=True),
    }
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
