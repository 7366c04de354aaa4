"""What a prepared model does with each call."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from quant_observers import FakeQuantize, NonFiniteError, QConfig
from quant_observers.algorithms import without_tf32

from .._errors import warn
from .._modules import is_within, parent_of
from .._structure import tensors
from .._watch.handler import Handler
from .._watch.identify import Identity, identify
from .._watch.keys import Key
from .._watch.ops import BY_NAME, OPS, Call
from .._watch.origin import origin
from .._watch.rounding import input_names, run_rounded
from .._watch.scope import PLACE, Run, original_class
from .dataflow import Chain, Dataflow
from .layers import class_of
from .quantizers import for_products, made_by
from .rules import Kind, Rules, Target
from .usage import Usage


class Prepared(Handler):
    """The handler of a prepared model, which observes and simulates its functional ops.

    Attributes:
        layers: By path, why a stock layer stays float, or nothing.
        closed: By path, why a module is left alone.
        missed: The calls that first ran when nothing was observing.
        called: For each module and kind, the layers and keys that it called, in order.
        chains: By layer path or key, what follows each convolution. None if nothing is to be fused.
        dataflow: Only during the example run, in which everything is float.
    """

    def __init__(self, root: nn.Module, rules: Rules, output_dtypes: Sequence[torch.dtype]) -> None:
        super().__init__(root, rules.requested, output_dtypes)
        self.rules = rules
        self.layers: dict[str, str] = {}
        self.closed: dict[str, str] = {}
        self.missed: set[Key] = set()
        self.called: dict[tuple[str, Kind], list[str | Key]] = {}
        self.chains: dict[str, Chain] | None = None
        self.dataflow: Dataflow | None = None
        self.usage = Usage()

    def handle(self, run: Run, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        place, op = run.places[-1], OPS.get(func)
        if op is not None and op.on_request and op.name not in self.requested:
            op = None
        parameters = [] if torch.compiler.is_compiling() else _parameters((args, kwargs))
        if op is None and not parameters and self.dataflow is None:
            return func(*args, **kwargs)
        layer, position = origin()
        identity = None
        if op is not None and layer is None and not place.closed:
            call = Call(op, func, args, kwargs)
            identity = identify(call, place.path, position, lambda x: self.find(run, x))
        site = self._site(identity) if identity else None
        result = _simulate(call, site, identity) if identity and site else func(*args, **kwargs)

        if layer is None:
            for x in parameters:
                if stored := self.find(run, x):
                    is_weight = identity and identity.key.weight in stored.names
                    as_site = bool(identity and is_weight and identity.key not in self.floats)
                    matters = bool(identity) or bool(run.forwards and not self.training)
                    self.usage.note(stored, func, args, result, as_site, matters)
        if self.dataflow is not None:
            name = layer
            if layer is not None:
                self.index(place.path, class_of(self.root.get_submodule(layer)), layer)
            elif identity and not identity.why_float:
                name = str(identity.key)
            conv = name if op and op.kind == "conv" else None
            self.dataflow.note(func, args, kwargs, result, conv, identity is not None)
        return result

    def index(self, caller: str, kind: Kind, member: str | Key) -> tuple[str, Kind, int]:
        members = self.called.setdefault((caller, kind), [])
        if member not in members:
            members.append(member)
        return caller, kind, members.index(member)

    def target(self, path: str, order: tuple[str, Kind, int]) -> Target:
        """The op that is the module at `path`, or that is in its code."""
        module = self.root.get_submodule(path)
        names = [n for n, m in self.root.named_modules(remove_duplicate=False) if m is module]
        kinds: list[Kind] = [*_classes(module), order[1]]
        around: list[type] = []
        while path:
            path = parent_of(path)
            around += _classes(self.root.get_submodule(path))
        return Target(names, kinds, around, order)

    def target_of(self, key: Key) -> Target:
        owner = parent_of(key.weight)
        path = owner if key.weight and is_within(owner, key.path) else key.path
        is_linear = key.weight and BY_NAME[key.op].kind == "matmul"
        target = self.target(path, self.index(key.path, key.op, key))
        return replace(target, op="linear" if is_linear else key.op, has_weight=bool(key.weight))

    def sites(self) -> Iterator[tuple[Key, nn.Module]]:
        for name, site in self.named_children():
            if key := Key.parse(name):
                yield key, site

    def filters(self, key: Key) -> Tensor:
        return key.view.of(self.root.get_parameter(key.weight).detach())

    def add_site(self, key: Key) -> nn.Module | None:
        """Or note why the rules leave it float."""
        qconfig, why_float = self.rules.resolve(self.target_of(key))
        if qconfig is None:
            self.floats[key] = why_float
            return None
        site, (observing, rounding) = self._new_site(key, qconfig), self._switches()
        for quantizer in site.modules():
            if isinstance(quantizer, FakeQuantize):
                quantizer.enable_observer(observing or quantizer.for_weight)
                quantizer.enable_fake_quant(rounding)
        self.missed.discard(key)
        vars(self.root.get_submodule(key.path))[PLACE].eager = True
        # DDP pairs the processes' tensors by their order, and each may find sites in its own.
        self._modules = dict(sorted({**self._modules, str(key): site}.items()))
        return site

    def make_quantizer(self, name: str) -> None:
        """Add a site that another run found, given the name of one of its tensors or quantizers."""
        text = name.partition(".")[0]
        if text not in self._modules and (key := Key.parse(text)) and key.op in BY_NAME:
            modules, parameters = self.root.named_modules(), self.root.named_parameters
            has_weight = not key.weight or key.weight in dict(parameters(remove_duplicate=False))
            if has_weight and any(p == key.path and PLACE in vars(m) for p, m in modules):
                self.add_site(key)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not mode:
            self._follow_weights()
        return self

    def _follow_weights(self) -> None:
        """Bring the weights' scales up to date, since an export runs no observers."""
        for key, site in self.sites():
            if key.weight and isinstance(quantizer := site.weight_quantizer, FakeQuantize):
                try:
                    quantizer.follow(self.filters(key))
                except NonFiniteError:
                    continue  # The next call will raise it.

    def _site(self, identity: Identity) -> nn.Module | None:
        key = identity.key
        if identity.why_float:
            self.floats.setdefault(key, identity.why_float)
            return None
        if (site := self._modules.get(str(key))) is not None or key in self.floats:
            return site
        if self.dataflow is not None:
            self.index(key.path, key.op, key)
            return None
        observing, rounding = self._switches()
        # A process that gained a site by itself in training would hang the others.
        apart = rounding and dist.is_available() and dist.is_initialized()
        wanted = self.rules.resolve(self.target_of(key))[0] is not None
        if not wanted or (observing and not apart and not torch.compiler.is_compiling()):
            return self.add_site(key)
        if key not in self.missed:
            self.missed.add(key)
            warn(
                f"The {key.op} of {key.label!r} runs in float: neither the example nor calibration "
                "reached it. Calibrate again, with data that does."
            )
        return None

    def _switches(self) -> tuple[bool, bool]:
        """Whether the model's quantizers observe, and whether they round."""
        every = [m for m in self.root.modules() if isinstance(m, FakeQuantize)]
        observing = [q.observer_enabled for q in every if not q.for_weight]
        rounding = [q.fake_quant_enabled for q in every]
        return any(observing or [True]), any(rounding or [True])

    def _new_site(self, key: Key, qconfig: QConfig) -> nn.Module:
        site, op = nn.Module(), BY_NAME[key.op]
        if op.kind in ("linear", "matmul"):
            qconfig = for_products(qconfig)
        for name in input_names(op, bool(key.weight)):
            site.add_module(f"{name}_quantizer", made_by(qconfig)[0])
        like = self.filters(key) if key.weight else next(self.root.parameters(), torch.empty(0))
        vars(site)["corrects_bias"] = op.kind in ("linear", "conv")
        if key.weight:
            site.weight_quantizer = made_by(qconfig, len(like))[1]
        with torch.inference_mode(False):
            return site.to(like.device).train(self.training)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        names = [name.removeprefix(prefix) for name in state_dict if name.startswith(prefix)]
        for name in names:
            self.make_quantizer(name)
        if not names:  # A float checkpoint: the quantizers keep what they have.
            state_dict.update(self.state_dict(prefix=prefix))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _simulate(call: Call, site: Any, identity: Identity) -> Any:
    if not identity.key.weight:
        return run_rounded(call, site)
    x, weight = call.operands()
    if identity.weight_first:
        rounded = (
            site.input_quantizer(weight.mT).mT if weight.ndim > 1 else site.input_quantizer(weight)
        )
        return call.run(site.weight_quantizer(x), rounded)
    if call.op.kind == "matmul":
        weight = site.weight_quantizer(weight.t()).t()
    elif call.op.kind == "transposed":
        swap = identity.key.view.swap
        weight = swap(site.weight_quantizer(swap(weight)))
    else:
        weight = site.weight_quantizer(weight)
    if call.op.kind in ("conv", "transposed") and not torch.compiler.is_compiling():
        _describe(site, call)
    operands = [x if call.op.kind == "table" else site.input_quantizer(x), weight]
    correction = getattr(site.weight_quantizer, "bias_correction", None)
    if correction is not None and site.weight_quantizer.fake_quant_enabled:
        bias = call.get("bias")
        operands.append((correction if bias is None else bias + correction).to(weight.dtype))
    with without_tf32(weight, not site.training):
        return call.run(*operands)


def _describe(site: nn.Module, call: Call) -> None:
    """Give the site a convolution's attributes, by which a search can fit its weights."""
    defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    vars(site).update({name: call.get(name, value) for name, value in defaults.items()})
    vars(site)["transposed"] = call.op.kind == "transposed"


def _parameters(arguments: Any) -> list[Tensor]:
    """The tensors that are parameters, or views of one."""
    return [
        x
        for x in tensors(arguments)
        if isinstance(x, nn.Parameter) or isinstance(x._base, nn.Parameter)
    ]


def _classes(module: nn.Module) -> list[type]:
    mro = original_class(module).__mro__
    return [kind for kind in mro if issubclass(kind, nn.Module) and kind is not nn.Module]
