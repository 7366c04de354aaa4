"""An observer and a config of your own. They inherit nothing; mypy checks that they fit."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quant_observers import FakeQuantize, Observer, QConfig, Quantizer, QuantSpec, get_qconfig


@dataclass
class KnownRange:
    """For values whose range is known in advance, such as those after tanh."""

    amax: float
    spec = QuantSpec()

    def __call__(self, x: Tensor) -> Tensor:
        return x

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        return torch.tensor([self.amax / self.spec.qmax]), torch.zeros(1, dtype=torch.int32)


class TanhConfig:
    def activation(self) -> KnownRange:
        return KnownRange(1.0)

    def weight(self) -> Observer:
        return get_qconfig("x86").weight()


def input_quantizer(qconfig: QConfig) -> Quantizer:
    made = qconfig.activation()
    return made if isinstance(made, Quantizer) else FakeQuantize(made)


def refused_by_mypy() -> None:
    """Strict mypy reports an `ignore` that is not needed, so these must stay errors."""
    input_quantizer(KnownRange(1.0))  # type: ignore[arg-type]
    FakeQuantize(torch.nn.Identity().forward)  # type: ignore[arg-type]


if __name__ == "__main__":
    x = torch.tensor([0.5, 2.0])
    configs: list[QConfig] = [TanhConfig(), get_qconfig("ncnn")]
    for qconfig in configs:
        print(input_quantizer(qconfig)(x))
