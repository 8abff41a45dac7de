"""Import paths (`module:name`) of user-defined backbones, loss terms and degradations.

Configs, work directories and exports store only the import path. Resolving one never imports a
module: it must already be loaded, by `load_code` or by the program's own `import` statement.
"""

import functools
import importlib
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8

from awr_jax.errors import UserError, require

type Pixels = UInt8[np.ndarray, "height width 3"]
type Degradation = Callable[[Pixels, np.random.Generator], Pixels]

# A file runs under this prefix, so that one named `random.py` does not shadow that module. It is
# not left in `sys.modules`, so its functions are pickled by value for the data workers.
_FILE_MODULE_PREFIX = "awr_file_"
_file_namespaces: dict[Path, dict[str, Any]] = {}


def load_code(file_or_module: str | Path) -> dict[str, Any]:
    """Runs a Python file, or imports a module, and returns its namespace.

    Import paths into `file_or_module` can then be resolved. A file can import its siblings.
    """
    source, path = str(file_or_module), Path(file_or_module).resolve()
    require(path.is_file() or not source.endswith(".py"), f"The file {source} does not exist.")
    try:
        if not path.is_file():
            return vars(importlib.import_module(source))
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        _file_namespaces[path] = runpy.run_path(str(path), run_name=_FILE_MODULE_PREFIX + path.stem)
    except Exception as error:  # User code can raise any type.
        raise UserError(f"Loading {source} failed with {error!r}") from error
    return _file_namespaces[path]


def get_import_path(definition: Any) -> str:
    """Returns the import path of `definition`, a top-level function or class."""
    name = getattr(definition, "__qualname__", "")
    require(
        name.isidentifier(),
        f"definition must be a function or class at the top level of a module, got {definition!r}.",
    )
    module_name = definition.__module__.removeprefix(_FILE_MODULE_PREFIX)
    main_namespace = vars(sys.modules["__main__"])
    if module_name == "__main__" and "__file__" in main_namespace:
        script = Path(main_namespace["__file__"]).resolve()  # Other processes load it as a file.
        _file_namespaces[script], module_name = main_namespace, script.stem
    return f"{module_name}:{name}"


def resolve_import_path(import_path: str) -> Any:
    """Returns the function or class at `import_path`, whose module must already be loaded."""
    module_name, _, name = import_path.partition(":")
    require(name.isidentifier(), f"An import path must be MODULE:NAME, got {import_path!r}.")
    files = [
        path
        for path, namespace in _file_namespaces.items()
        if path.stem == module_name and name in namespace
    ]
    require(
        len(files) <= 1,
        f"{import_path} is ambiguous: {' and '.join(map(str, files))} define it. Rename one file.",
    )
    namespace = (
        _file_namespaces[files[0]]
        if files
        else getattr(sys.modules.get(module_name), "__dict__", {})
    )
    require(
        name in namespace,
        f"The user-defined code {import_path!r} is not loaded. If you trust it, name its file or "
        "module with --code, or with `code=` in Python.",
    )
    return namespace[name]


def load_degradation(import_path: str) -> Degradation | None:
    """Returns the degradation at `import_path` with its output checked, or None for ""."""
    if not import_path:
        return None
    return functools.partial(_apply_degradation, import_path, resolve_import_path(import_path))


def _apply_degradation(
    import_path: str, degradation: Degradation, clean: Pixels, rng: np.random.Generator
) -> Pixels:
    degraded = np.asarray(degradation(clean.copy(), rng))  # It may modify its argument in place.
    require(
        degraded.shape == clean.shape and degraded.dtype == np.uint8,
        f"data.degradation ({import_path}) must return uint8 of shape {clean.shape}, got "
        f"{degraded.dtype} of shape {degraded.shape}.",
    )
    return degraded
