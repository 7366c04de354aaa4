"""What a report says of other machines: estimates for targets, and what `verify` measured."""

from .schema import DeviceEntry, Report

PHONES = "armv8.2"  # Nearly all since 2018.
_WORTHWHILE = 1.15


def estimated_speed(report: Report, target: str) -> float:
    """Over that of float."""
    estimate = report["estimates"][target]
    return estimate["float_work"] / max(estimate["int8_work"], 1)


def is_slower_on_phones(report: Report) -> bool:
    is_for_phones = report["target"] in ("cpu", PHONES) and PHONES in report["estimates"]
    return is_for_phones and estimated_speed(report, PHONES) < 1


def describe_estimate(report: Report) -> str | None:
    """The estimate for the report's target; or for phones, if a target would help there."""
    if not any(x["precision"] == "int8" for x in report["layers"]) or not report["estimates"]:
        return None
    target = PHONES if report["target"] == "cpu" else report["target"]
    if target not in report["estimates"]:
        return None
    speed, unit = estimated_speed(report, target), report["estimates"][target]["unit"]
    basis = "counts of instructions" if unit == "instructions" else "times on a CPU with AVX2"
    line = f"{speed:.2f}x on {target}, as an estimate from {basis}"
    if report["target"] == "cpu":
        return (
            f"{line}; for phones, add --target {target} --prefer speed"
            if speed < _WORTHWHILE
            else None
        )
    if speed < _WORTHWHILE and report["prefer"] != "speed":
        return line + "; --prefer speed would choose layers for it"
    return line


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
