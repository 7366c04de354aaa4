"""Writes settings.h, the only C++ that differs from model to model."""

import math
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from .._report.usage import quoted
from .spec import Spec

_TEMPLATE = """\
// Written by `quant-ncnn bundle`. spec.h explains each field.
#pragma once

#include <net.h>

#include "conditions.h"

namespace quantmodel {{

inline Spec generated_settings() {{
    Spec spec;
{fields}
    return spec;
}}

// The first condition that these inputs fail, or null.
inline const char* first_unmet([[maybe_unused]] const Inputs& in) {{
{conditions}    return nullptr;
}}

inline void grow_caches_in_place([[maybe_unused]] ncnn::Extractor& extractor,
                                 [[maybe_unused]] ncnn::Allocator& memory) {{
{caches}}}

}} // namespace quantmodel
"""


def format_header(spec: Spec, has_own_caches: bool) -> str:
    fields = {name: value for name, value in spec.items() if name != "conditions"}
    conditions = (
        f"    if (!{_expression(term)}) return {_literal(text)};\n"
        for text, term in spec["conditions"]
    )
    return _TEMPLATE.format(
        fields=textwrap.indent("\n".join(_assignments("spec", fields)), " " * 4),
        conditions="".join(conditions),
        caches="    extractor.set_kvcache_allocator(&memory);\n" if has_own_caches else "",
    )


def _assignments(target: str, value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _assignments(f"{target}.{name}", item)
    elif not isinstance(value, list | tuple):
        yield from [f"{target} = {_literal(value)};"] if value != "" else ()
    elif value and isinstance(value[0], Mapping):
        yield f"{target}.resize({len(value)});"
        for index, item in enumerate(value):
            yield from _assignments(f"{target}[{index}]", item)
    elif value and isinstance(value[0], str):  # A list of strings would take long to compile.
        yield "static const char* const names[] = {"
        yield from (f"    {_literal(x)}," for x in value)
        yield from ("};", f"{target}.assign(names, names + {len(value)});")
    elif value:
        line = f"{target} = {{{', '.join(map(_literal, value))}}};"
        yield from textwrap.wrap(line, 96, subsequent_indent=" " * 4, break_on_hyphens=False)


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return quoted(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return str(value)
    if not isinstance(value, float) or not math.isfinite(value):
        raise ValueError(f"{value!r} is no setting")
    return f"{value!r}f"


def _expression(term: Any) -> str:
    if not isinstance(term, list):
        return repr(float(term))
    kind, *parts = term
    if kind in ("size", "least", "most"):
        return f"{kind}(in, {', '.join(map(_literal, parts))})"
    first, *others = map(_expression, parts)
    if kind == "among":
        return f"among({first}, {{{', '.join(others)}}})"
    return f"{kind}({first}, {others[0]})" if kind.isalpha() else f"({first} {kind} {others[0]})"
