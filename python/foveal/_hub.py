"""Finding a model's folder or GGUF file, on disk or on the Hugging Face hub."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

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
_PART = r"-\d{5}-of-(\d{5})"  # of a split GGUF file
_ADVICE = "check the spelling or, if it is private or gated, log in with `hf auth login`"

Result = TypeVar("Result")


def find_model(model: str | os.PathLike[str]) -> Path:
    name = os.fspath(model)
    path = Path(name).expanduser()
    if not name:
        raise ValueError("model is empty, but needs a hub name, a folder or a GGUF file")
    if path.is_dir() and not (path / "config.json").exists() and (files := _gguf_files(path)):
        return path / _pick(name, files, "")[0]
    if path.exists():
        return path
    repository, _, tag = name.partition(":")
    if (
        not isinstance(model, str)
        or name.startswith((".", "/", "~"))
        or repository.count("/") > 1
        or repository.endswith(".gguf")
    ):
        raise FileNotFoundError(f"there is no model folder or file {name}")
    return _from_hub(repository, tag)


def _from_hub(name: str, tag: str) -> Path:
    from huggingface_hub import errors, utils  # a local model starts sooner without this import

    try:
        utils.validate_repo_id(name)  # type: ignore[attr-defined]
    except errors.HFValidationError:
        raise FileNotFoundError(f"{name!r} is neither a folder nor a valid hub name") from None
    if tag:
        return _cached_gguf(name, tag) or _download_gguf(name, tag)
    return _cached(name) or _download(name)


def _gguf_files(folder: Path, pattern: str = "*.gguf") -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.glob(pattern)]


def _pick(source: str, files: Iterable[str], tag: str) -> list[str]:
    """The parts of the one model whose name ends in `tag`, such as Q4_K_M."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf") and "mmproj" not in file:  # which holds only a vision encoder
            models.setdefault(re.sub(rf"({_PART})?\.gguf$", "", file), []).append(file)
    ending = rf"(?i)(^|[-._/]|$){re.escape(tag.removesuffix('.gguf'))}$"
    matches = [stem for stem in models if re.search(ending, stem)]
    if not matches:
        listed = ", ".join(models) or "none at all"
        raise FileNotFoundError(f"{source} has no GGUF file for {tag!r}; it has {listed}")
    if len(matches) > 1:
        raise ValueError(f"{source} has several GGUF files, so name one: {', '.join(matches)}")
    return models[matches[0]]


def _cached_gguf(name: str, tag: str) -> Path | None:
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    for folder in sorted(snapshots.glob("*"), key=os.path.getmtime, reverse=True):
        with contextlib.suppress(FileNotFoundError):
            parts = _pick(name, _gguf_files(folder, "**/*.gguf"), tag)
            split = re.search(_PART, parts[0])
            if len(parts) == (int(split[1]) if split else 1):
                return folder / parts[0]
    return None


def _download_gguf(name: str, tag: str) -> Path:
    from huggingface_hub import model_info

    listing = _ask(name, "the list of files", lambda: model_info(name))
    if listing is None:
        raise FileNotFoundError(f"{name} is not a model on the hub: {_ADVICE}")
    parts = _pick(name, (file.rfilename for file in listing.siblings or []), tag)
    return min(_fetch_weights(name, part, listing.sha) for part in parts)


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
            f"{name} is neither a folder nor a model on the hub with a config.json: {_ADVICE}."
            f" A GGUF file is named as in {name}:Q4_K_M"
        )
    _native.check_architecture(config)
    revision = config.parent.name
    for file in OPTIONAL_FILES:
        _fetch(name, file, revision)
    index = _fetch(name, INDEX, revision)
    for file in _shards(index) if index else [WEIGHTS]:
        _fetch_weights(name, file, revision)
    return config.parent


def _fetch_weights(name: str, file: str, revision: str | None) -> Path:
    if path := _fetch(name, file, revision):
        return path
    raise FileNotFoundError(
        f"{name} has no {file} on the hub; foveal reads safetensors, and GGUF as in {name}:Q4_K_M"
    )


def _fetch(name: str, file: str, revision: str | None = None) -> Path | None:
    from huggingface_hub import hf_hub_download

    return _ask(name, file, lambda: Path(hf_hub_download(name, file, revision=revision)))


def _ask(name: str, subject: str, request: Callable[[], Result]) -> Result | None:
    """None if the hub has no such model or file."""
    from huggingface_hub import errors

    try:
        return request()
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
                f"the hub refuses access to {name} (status {status}): {_ADVICE}"
            ) from None
        reason = str(cause).strip().partition("\n")[0]
        raise ConnectionError(
            f"cannot download {subject} of {name} from the hub: {reason}"
        ) from None
