"""`qconfig_dict` and `allow_list`: which config an op gets."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from quant_observers import QConfig, QConfigTraits

from .._compat import translated
from .._errors import DbrError, nearest, warn
from .._modules import is_within
from .._watch.ops import BY_NAME, op_name

Kind = type | str  # A module's class, or the name of an op.
# The fields of each rule before its config, from the weakest key to the strongest.
_FIELDS = {
    "object_type": ("class or function",),
    "module_name_regex": ("pattern",),
    "module_name": ("name",),
    "module_name_object_type_order": ("name", "class or function", "index"),
}


@dataclass(frozen=True)
class Target:
    """An op, as rules see it.

    Attributes:
        names: The paths of its module. A shared module has several.
        kinds: What it is, the most telling first.
        around: The classes of the modules that contain it, from the inside out.
        order: The module that calls it, its kind, and how many others of that kind came first.
        op: The layer or function, for a config that knows which of them its runtime rounds.
    """

    names: Sequence[str]
    kinds: Sequence[Kind]
    around: Sequence[type]
    order: tuple[str, Kind, int]
    op: nn.Module | str | None = None
    has_weight: bool = True


@dataclass(frozen=True)
class Rule:
    key: str
    fields: tuple[Any, ...]
    qconfig: QConfig | None

    def __str__(self) -> str:
        fields = ", ".join(getattr(field, "__name__", None) or repr(field) for field in self.fields)
        return f"{self.key} {fields}" if self.key else 'the rule ""'


class Rules:
    def __init__(self, qconfig_dict: Mapping[str, Any], allow_list: Iterable[Any] | None) -> None:
        if not isinstance(qconfig_dict, Mapping):
            raise DbrError(
                f"qconfig_dict must be a dict; got {type(qconfig_dict).__name__}. For one config "
                "everywhere, pass {'': get_qconfig('x86')}."
            )
        check_keys("qconfig_dict", qconfig_dict, ["", *_FIELDS])
        self._default = Rule("", (), _checked_qconfig(qconfig_dict.get(""), '""'))
        self._rules = {key: list(_parse(key, qconfig_dict.get(key) or ())) for key in _FIELDS}
        if allow_list is not None and (
            isinstance(allow_list, str) or not isinstance(allow_list, Iterable)
        ):
            raise DbrError(f"allow_list={allow_list!r} must be a set, as in {{nn.Linear}}.")
        self._allowed = None if allow_list is None else {_kind(x, "allow_list") for x in allow_list}
        self._matched: set[object] = set()

    @property
    def requested(self) -> set[str]:
        """Which of add, mul and cat are asked for anywhere."""
        ordered = self._rules["module_name_object_type_order"]
        kinds = self._asked_everywhere() | {r.fields[1] for r in ordered if r.qconfig is not None}
        return {name for name, op in BY_NAME.items() if op.on_request and name in kinds}

    def resolve(self, target: Target) -> tuple[QConfig | None, str]:
        """The config, or else None and the reason."""
        rules = list(self._matches(target))
        self._matched.update([*map(str, rules), *target.kinds])
        rule, kind = rules[0], target.order[1]
        if self._allowed is not None and self._allowed.isdisjoint(target.kinds):
            return None, "it is not in allow_list"
        if kind in self.requested - self._asked_everywhere() and len(rule.fields) != 3:
            return None, "no rule asks for it"
        traits = QConfigTraits.of(rule.qconfig)
        if traits.weight_only and not target.has_weight:
            return None, "it has no weight, and the config is for weights only"
        if target.op is not None and (reason := traits.float_reason(target.op)):
            return None, reason
        return rule.qconfig, f"it gets no config from {rule}" if rule.qconfig is None else ""

    def check_names(self, names: Collection[str]) -> None:
        """Refuse the rules that no run of a model with these modules could match."""
        for key in ("module_name", "module_name_object_type_order"):
            for rule in self._rules[key]:
                if rule.fields[0] not in names:
                    raise DbrError(
                        f"The model has no module {rule.fields[0]!r}, which {key} names. "
                        f"{nearest(rule.fields[0], names)}"
                    )
        for rule in self._rules["module_name_regex"]:
            if not any(re.match(rule.fields[0], name) for name in names):
                raise DbrError(
                    f"{rule} matches the start of no module's name. "
                    f"{nearest(rule.fields[0], names)}"
                )

    def report_unmatched(self, targets: Sequence[Target]) -> None:
        """Warn of unused rules. Their op may be in a branch that the example did not take."""
        kinds = [_name(k) for target in targets for k in (*target.kinds, *target.around)]
        names = [name for target in targets for name in target.names]
        orders = [str(Rule("module_name_object_type_order", t.order, None)) for t in targets]
        for key, known in zip(_FIELDS, (kinds, names, names, orders), strict=True):
            for rule in self._rules[key]:
                if str(rule) not in self._matched:
                    wanted = rule if known is orders else _name(rule.fields[0])
                    warn(f"{rule} matches no op that can be quantized. {nearest(wanted, known)}")
        for name in sorted(map(_name, (self._allowed or set()) - self._matched)):
            warn(f"{name} in allow_list matches no op of the model. {nearest(name, kinds)}")

    def _asked_everywhere(self) -> set[Kind]:
        by_type = {r.fields[0] for r in self._rules["object_type"] if r.qconfig is not None}
        return by_type | (self._allowed or set())

    def _matches(self, target: Target) -> Iterator[Rule]:
        """The strongest first."""
        by_type, by_pattern, by_name, by_order = self._rules.values()
        yield from (rule for rule in by_order if rule.fields == target.order)
        for rule in sorted(by_name, key=lambda rule: len(rule.fields[0]))[::-1]:
            if any(is_within(name, rule.fields[0]) for name in target.names):
                yield rule
        for rule in by_pattern:
            if any(re.match(rule.fields[0], name) for name in target.names):
                yield rule
        for kind in (*target.kinds, *target.around):
            yield from (rule for rule in reversed(by_type) if rule.fields[0] == kind)
        yield self._default


def check_keys(option: str, given: Iterable[Any], known: Sequence[str]) -> None:
    for key in given:
        if key not in known:
            raise DbrError(f"{option} has the unknown key {key!r}. {nearest(key, known)}")


def _parse(key: str, entries: Any) -> Iterator[Rule]:
    fields = _FIELDS[key]
    form = f"{key} takes a list of ({', '.join(fields)}, config or None)"
    entries = list(entries.items()) if isinstance(entries, Mapping) else entries
    if not isinstance(entries, list | tuple):
        raise DbrError(f"{form}; got {entries!r}.")
    for entry in entries:
        if not isinstance(entry, list | tuple) or len(entry) != len(fields) + 1:
            raise DbrError(f"{form}; got the entry {entry!r}.")
        values = tuple(
            _field(name, value, form) for name, value in zip(fields, entry, strict=False)
        )
        yield Rule(key, values, _checked_qconfig(entry[-1], f"{key} {entry[0]!r}"))


def _field(name: str, value: Any, form: str) -> Any:
    if name == "class or function":
        return _kind(value, form)
    if name == "pattern":
        try:
            re.compile(value)
        except (re.error, TypeError) as error:
            raise DbrError(f"{form}; {value!r} is no pattern: {error}.") from None
    elif not isinstance(value, int if name == "index" else str):
        raise DbrError(f"{form}; got the {name} {value!r}.")
    return value


def _kind(value: Any, context: str) -> Kind:
    if isinstance(value, type):
        return value
    if not isinstance(value, str) and not hasattr(value, "__name__"):
        raise DbrError(f"{context}: {value!r} is neither a class nor a function.")
    return op_name(value)


def _name(kind: Any) -> str:
    return str(getattr(kind, "__name__", kind))


def _checked_qconfig(value: Any, where: str) -> QConfig | None:
    if value is not None and (isinstance(value, type) or not isinstance(value, QConfig)):
        raise DbrError(
            f"The config for {where} must have activation() and weight(), as get_qconfig('x86') "
            f"does, or be None; got {value!r}."
        )
    return None if value is None else translated(value, where)
