"""How many samples can be in work at once, within the cores and the memory."""

from .._support import machine

_DEFAULT_MOST_JOBS = 16
# The jobs and the main process's weights get this share of the memory. The rest is for torch and
# the kept samples, and for the user's other programs.
_SHARE, _MAIN_BYTES = 4, 2**29
# What one job needs: a Python with ncnn, up to four forms of the model, and its live activations
# several times over, for ncnn's workspace and the copies on both sides. As measured.
_CHILD_BYTES, _FORMS, _COPIES = 2**26, 4, 20
# Beyond so many jobs, their activations together get no more than this on any machine.
_MANY_JOBS, _MANY_JOBS_BYTES = 8, 3 * 2**29


class MemoryAllowance:
    """The memory that the jobs may use, and how many fit in it.

    Attributes:
        most_jobs: What `--jobs` or the cores allow.
        limit: The bytes that this process and its children may use.
        share: The part of that for all jobs together.
    """

    def __init__(self, jobs: int | None) -> None:
        self.most_jobs = jobs or min(machine.usable_cores(), _DEFAULT_MOST_JOBS)
        self.limit = machine.usable_memory()
        self.share = self.limit // _SHARE
        self._weights = self._activations = 0

    def count_weights(self, size: int) -> None:
        self._weights = max(self._weights, size)

    def count_activations(self, size: int) -> None:
        """The bytes of the blobs that are alive at once, at the model's widest."""
        self._activations = max(self._activations, size)

    @property
    def job_bytes(self) -> int:
        return _CHILD_BYTES + _FORMS * self._weights + _COPIES * self._activations

    def jobs(self, extra_bytes: int = 0) -> int:
        many = max(_MANY_JOBS, _MANY_JOBS_BYTES // max(_COPIES * self._activations, 1))
        room = self.share - _FORMS * self._weights
        return max(min(self.most_jobs, many, room // (self.job_bytes + extra_bytes)), 1)

    def shortage(self) -> str | None:
        """A warning, if even one job may not fit."""
        if (needed := _MAIN_BYTES + _FORMS * self._weights + self.job_bytes) <= self.limit:
            return None
        return (
            f"One sample at a time needs about {needed / 2**30:.1f} GiB, and the limit here is "
            f"{self.limit / 2**30:.1f} GiB. If the run is killed, use smaller samples."
        )
