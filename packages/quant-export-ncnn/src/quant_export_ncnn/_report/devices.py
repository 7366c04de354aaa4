"""What a report says of other machines: estimates for targets, and what `verify` measured."""

from .schema import ALL_INT8, FP16, WRITTEN, Comparison, DeviceEntry, Report

_WORTHWHILE = 0.97  # Of the work of fp16.


def work_shares(comparison: Comparison) -> dict[str, float]:
    """Each model's work over that of the first, where that is known."""
    first = comparison["models"][0]["work"]
    return {x["name"]: x["work"] / first for x in comparison["models"] if x["work"] and first}


def target_speed(report: Report) -> float | None:
    """The estimated speed on the report's target, over that of the float model."""
    share = work_shares(report["comparison"]).get(WRITTEN) if report["comparison"] else None
    return 1 / share if share else None


def is_slower_than_float(report: Report) -> bool:
    """By the estimate for its target."""
    comparison = report["comparison"]
    return comparison is not None and work_shares(comparison).get(WRITTEN, 0) > 1 / _WORTHWHILE


def describe_estimate(report: Report) -> str | None:
    """What int8 buys on the report's target."""
    if not (comparison := report["comparison"]) or WRITTEN not in (
        shares := work_shares(comparison)
    ):
        return None
    target, share = comparison["target"], shares[WRITTEN]
    floats = "float" if target in ("x86", "armv7", "armv8") else FP16
    if share <= _WORTHWHILE:
        return f"{1 / share:.2f}x the speed of {floats} on {target}, as an estimate"
    if is_slower_than_float(report):
        return f"int8 makes this model slower on {target}: {share:.2f}x the work of {floats}"
    why = "that keeps its accuracy " if shares.get(ALL_INT8, 1) <= _WORTHWHILE else ""
    return f"int8 {why}buys this model no speed on {target}, by our estimate; it is only smaller"


def describe_release(report: Report) -> str:
    needed = report["needs_ncnn"]
    reason = f"since {needed['reason']}" if needed["reason"] else "the oldest that we test"
    return f"ncnn {needed['release']} or later, {reason}"


def device_warning(device: DeviceEntry) -> str | None:
    if device["matches"]:
        return None
    advice = "Try the current ncnn there, or --keep-float."
    if device["float_sqnr_db"] < device["here_sqnr_db"] + 6:
        advice = f"The float model has only {device['float_sqnr_db']:.1f} dB there too. "
        advice += (
            "If --no-fp16 puts that right, turn fp16 off in the application."
            if device["fp16"]
            else "Try the current ncnn there."
        )
    if layer := device["first_wrong_layer"]:
        advice = f"The first layer that differs is {layer}. {advice}"
    return (
        f"On the device, the worst part of the output has {device['sqnr_db']:.1f} dB, "
        f"and here {device['here_sqnr_db']:.1f} dB. {advice}"
    )
