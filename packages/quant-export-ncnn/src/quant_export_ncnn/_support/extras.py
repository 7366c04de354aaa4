import importlib.util

from .._errors import QuantizeError


def require_extra(extra: str, module: str, needer: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise QuantizeError(
            f"{needer} needs {module}, which is not installed. With REPO set to our repository, "
            f'run: uv pip install "quant-export-ncnn[{extra}] @ '
            'git+$REPO#subdirectory=packages/quant-export-ncnn"'
        )
