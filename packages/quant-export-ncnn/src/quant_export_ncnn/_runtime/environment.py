import os


def child_environment() -> dict[str, str]:
    """For the worker and for pnnx. Both hold ONNX Runtime, which by default sends telemetry."""
    return {"ORT_DISABLE_TELEMETRY": "1", **os.environ}
