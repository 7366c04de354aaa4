"""Commands that start a Python with an ncnn wheel, for ARM under qemu-user or for this machine.

Debian 12's packages and the wheels are unpacked into a cache when first needed. Nothing is
installed, and the Pythons have no numpy.
"""

import contextlib
import getpass
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

CACHE = Path(__file__).resolve().parent.parent / ".ci/tools/emulators"
CURRENT = int(version("ncnn").split(".")[-1])
_PACKAGES = [
    *("python3.11-minimal", "libpython3.11-minimal", "libpython3.11-stdlib", "libc6", "libgcc-s1"),
    *("libstdc++6", "libexpat1", "zlib1g", "libffi8"),
]


class Architecture(NamedTuple):
    """Attributes:
    getppid: The number of that system call, which marks where instructions are counted.
    """

    debian: str
    wheels: str
    qemu: str
    getppid: int


ARM64 = Architecture("arm64", "aarch64", "qemu-aarch64", 173)
ARM32 = Architecture("armhf", "armv7l", "qemu-arm", 64)
# For each target, a CPU on which ncnn takes its kernels.
CPUS = {
    "armv7": (ARM32, "cortex-a7"),
    "armv8": (ARM64, "cortex-a53"),
    "armv8.2": (ARM64, "cortex-a76"),
    "armv8.6": (ARM64, "max,sve=off,pauth=off"),
}


def can_emulate() -> bool:
    release = Path("/etc/debian_version")
    is_debian_12 = release.exists() and release.read_text().startswith("12")
    return is_debian_12 and all(shutil.which(x.qemu) for x in (ARM64, ARM32))


@contextlib.contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """The folder appears whole or not at all, also where two processes make it at once."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        (made := Path(name, "made")).mkdir()
        yield made
        with contextlib.suppress(OSError):
            made.rename(folder)


def _system(architecture: Architecture) -> Path:
    if not (folder := CACHE / architecture.debian).exists():
        with _filling(folder) as made:
            scratch = made.with_name("apt")
            (scratch / "partial").mkdir(parents=True)
            (scratch / "status").touch()
            settings = {
                "APT::Architecture": architecture.debian,
                "APT::Architectures": architecture.debian,
                "APT::Sandbox::User": getpass.getuser(),
                "Dir::State::Lists": scratch,
                "Dir::State::status": scratch / "status",
                "Dir::Cache": scratch,
            }
            apt = ["apt-get", "-qq", *(f"-o{key}={x}" for key, x in settings.items())]
            for step in (["update"], ["download", *_PACKAGES]):
                subprocess.run([*apt, *step], cwd=scratch, check=True)
            for package in scratch.glob("*.deb"):
                subprocess.run(["dpkg", "--extract", package, made], check=True)
            for link in (x for x in made.rglob("*") if x.is_symlink()):
                if (target := link.readlink()).is_absolute():
                    link.unlink()
                    link.symlink_to(os.path.relpath(made / target.relative_to("/"), link.parent))
    return folder


def _wheel(release: int, architecture: Architecture | None) -> Path:
    kind = architecture.wheels if architecture else f"python3.{sys.version_info.minor}"
    if not (folder := CACHE / f"ncnn-{release}-{kind}").exists():
        tags = [f"--platform=manylinux{x}_{kind}" for x in ("2014", "_2_28", "_2_31")]
        with _filling(folder) as made:
            pip = ["uvx", "--quiet", "pip", "install", "--quiet", "--no-deps", f"--target={made}"]
            python = f"--python-version=3.{11 if architecture else sys.version_info.minor}"
            wanted = ["--only-binary=:all:", python, *(tags if architecture else [])]
            subprocess.run([*pip, *wanted, f"ncnn==1.0.{release}"], check=True, stdout=sys.stderr)
    return folder


def _counter() -> Path:
    if not (folder := CACHE / "counter").exists():
        with _filling(folder) as made:
            source = Path(__file__).with_name("instruction_counter.c")
            subprocess.run(
                ["gcc", "-shared", "-fPIC", "-O2", source, "-o", made / "x.so"], check=True
            )
    return folder / "x.so"


def command(target: str, release: int = CURRENT, counting: bool = False) -> str:
    """For `--on`. Any target but ARM's runs on this machine.

    If `counting`, each `os.getppid()` prints the number of instructions so far.
    """
    if target not in CPUS:
        return shlex.join(["env", f"PYTHONPATH={_wheel(release, None)}", sys.executable, "-S"])
    architecture, cpu = CPUS[target]
    system, wheel = _system(architecture), _wheel(release, architecture)
    plugin = ["-plugin", f"{_counter()},mark={architecture.getppid}"] if counting else []
    qemu = [architecture.qemu, *plugin, "-cpu", cpu, "-L", str(system), "-E", f"PYTHONPATH={wheel}"]
    libraries = ":".join(
        map(str, (x for top in ("", "usr/") for x in system.glob(f"{top}lib/*-linux-gnu*")))
    )
    return shlex.join(
        [*qemu, "-E", f"LD_LIBRARY_PATH={libraries}", str(system / "usr/bin/python3.11"), "-S"]
    )
