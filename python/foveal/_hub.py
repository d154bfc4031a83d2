"""Finding a model's folder, on disk or on the Hugging Face hub."""

import contextlib
import os
from pathlib import Path

from foveal import _native
from foveal._files import read_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
OPTIONAL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tokenizer.json",
)


def find_model(model: str | os.PathLike[str]) -> Path:
    name = os.fspath(model)
    path = Path(name).expanduser()
    if not name:
        raise ValueError("model is empty, but needs a hub name or a folder")
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"{name} is a file, but foveal needs the folder that holds config.json")
    if not isinstance(model, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"there is no model folder {name}")
    return _from_hub(name)


def _from_hub(name: str) -> Path:
    from huggingface_hub import errors  # a local model starts sooner without this import

    try:
        return _cached(name) or _download(name)
    except errors.HFValidationError:
        raise FileNotFoundError(f"{name!r} is neither a folder nor a valid hub name") from None


def _shards(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise ValueError(f"{index} has no weight_map")
    return sorted(set(map(str, files.values())))


def _cached(name: str) -> Path | None:
    """Weights are fetched last, so a folder that has them all needs no network."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    weights = _shards(folder / INDEX) if (folder / INDEX).exists() else [WEIGHTS]
    if not all((folder / file).exists() for file in weights):
        return None
    if not (folder / "tokenizer.json").exists():  # another program may have fetched weights alone
        with contextlib.suppress(OSError):
            return _download(name)
    return folder


def _download(name: str) -> Path:
    config = _fetch(name, "config.json")
    if config is None:
        raise FileNotFoundError(
            f"{name} is neither a folder nor a model on the hub with a config.json: check the"
            " spelling or, if it is private, log in with `hf auth login`"
        )
    _native.check_architecture(config)
    revision = config.parent.name
    for file in OPTIONAL_FILES:
        _fetch(name, file, revision)
    index = _fetch(name, INDEX, revision)
    for file in _shards(index) if index else [WEIGHTS]:
        if not _fetch(name, file, revision):
            raise FileNotFoundError(f"{name} has no {file} on the hub; foveal reads safetensors")
    return config.parent


def _fetch(name: str, file: str, revision: str | None = None) -> Path | None:
    """None if the hub has no such model or file."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.HFValidationError:
        raise
    except errors.GatedRepoError:
        raise PermissionError(
            f"{name} is gated: accept its terms on the hub, then log in with `hf auth login`"
        ) from None
    except Exception as error:  # each transport under the hub's client has its own types
        cause = error if hasattr(error, "response") else error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status == 404 or isinstance(error, errors.RepositoryNotFoundError):
            return None
        if status in (401, 403):
            raise PermissionError(
                f"the hub refuses access to {name} (status {status}): check the spelling or, if it"
                " is private or gated, log in with `hf auth login`"
            ) from None
        reason = str(cause).strip().partition("\n")[0]
        raise ConnectionError(f"cannot download {file} of {name} from the hub: {reason}") from None
