import os

from hypothesis import settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Tests also run ONNX Runtime themselves.

# Seeded, so that a failure repeats. No deadline, since test machines are noisy.
settings.register_profile("workspace", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("workspace")
