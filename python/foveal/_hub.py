"""Finding a model's folder or GGUF file, on disk or on the Hugging Face hub."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias, TypeVar
from urllib.parse import unquote

from foveal import _native
from foveal._files import read_any_json, read_json
from foveal._gguf_names import files_in, is_whole, mmproj_folders, pick, pick_mmproj
from foveal._images.files import PROCESSOR_FILES, find_mmproj, has_tower

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
OPTIONAL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tokenizer.json",
)
_URL = re.compile(
    r"(https?://)?(www\.)?(hf|huggingface)\.co/(?P<name>[^/:?#]+/[^/:?#]+)"
    r"(:(?P<tag>.+)|/(?P<view>tree|blob|resolve)/(?P<revision>[^/?#]+)(?P<path>/[^?#]*)?|/)?([?#].*)?"
)
_HEADER_SIZES = (1 << 18, 1 << 24, 1 << 27)  # with no vocabulary, with one, and past the limit
_MAY_SEE = ("llama", "gemma3", "gemma4", "qwen3vl", "qwen35")  # the starts of GGUF's architectures
_ADVICE = "check the spelling or, if it is private or gated, log in with `hf auth login`"

Result = TypeVar("Result")
Location: TypeAlias = str | os.PathLike[str]
FolderOnHub: TypeAlias = Callable[[str, str | None], Path]


def find_model(model: Location, with_modules: bool = False) -> Path:
    """`with_modules` makes sure of sentence-transformers' files, which other programs leave out."""

    def on_hub(name: str, revision: str | None) -> Path:
        folder = _cached(name, revision)
        if folder and with_modules:
            _fetch_modules(name, folder.name)
        return folder or _download(name, revision)

    if not os.fspath(model):
        raise ValueError("model is empty, but needs a hub name, a folder or a GGUF file")
    path = _find(model, on_hub)
    if (path / ADAPTER_CONFIG).exists() and not (path / "config.json").exists():
        raise ValueError(f"{model} is an adapter: name its base model, and give this as `lora`")
    return path


def pull_model(model: Location) -> Path:
    """Also makes sure of the files for images, which earlier downloads may lack."""
    path = find_model(model)
    from huggingface_hub import constants

    if not path.is_relative_to(constants.HF_HUB_CACHE):
        return path
    repository, *rest = path.relative_to(constants.HF_HUB_CACHE).parts
    name = repository.removeprefix("models--").replace("--", "/", 1)
    with contextlib.suppress(ConnectionError):  # the model itself is here
        match rest:
            case ["snapshots", _]:
                _fetch_processor(name, path / "config.json")
            case ["snapshots", revision, *file] if not find_mmproj(path):
                _download_gguf(name, "/".join(file), revision)
    return path


def find_adapter(adapter: Location) -> Path:
    path = _find(adapter, _download_adapter)
    return path.parent if path.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) else path


def _find(model: Location, folder_on_hub: FolderOnHub) -> Path:
    name = os.fspath(model)
    path = Path(name).expanduser()
    files = files_in(path, "*.gguf") if path.is_dir() else []
    if files and not any((path / file).exists() for file in ("config.json", ADAPTER_CONFIG)):
        return path / pick(name, files, "")[0]
    if path.exists():
        return path
    before, _, tag = name.rpartition(":")
    if before not in ("", path.drive[:-1]) and (folder := Path(before).expanduser()).is_dir():
        return folder / pick(before, files_in(folder), tag)[0]
    if url := _URL.fullmatch(name.strip()):
        inner = unquote(url["path"] or "").strip("/")
        names_gguf = url["view"] == "tree" or inner.lower().endswith(".gguf")
        tag = url["tag"] or (inner if names_gguf else "")
        return _from_hub(
            url["name"], tag, url["revision"] and unquote(url["revision"]), folder_on_hub
        )
    repository, _, tag = name.partition(":")
    if (
        not isinstance(model, str)
        or name.startswith((".", "/", "~"))
        or path.drive
        or "\\" in repository
        or repository.count("/") > 1
        or repository.endswith(".gguf")
    ):
        raise FileNotFoundError(f"there is no model folder or file {name}")
    return _from_hub(repository, tag, None, folder_on_hub)


def _from_hub(name: str, tag: str, revision: str | None, folder_on_hub: FolderOnHub) -> Path:
    from huggingface_hub import errors, utils  # a local model starts sooner without this import

    try:
        utils.validate_repo_id(name)  # type: ignore[attr-defined]
    except errors.HFValidationError:
        raise FileNotFoundError(f"{name!r} is neither a folder nor a valid hub name") from None
    if revision == "main":
        revision = None
    if tag:
        return _cached_gguf(name, tag, revision) or _download_gguf(name, tag, revision)
    return folder_on_hub(name, revision)


def _cached_gguf(name: str, tag: str, revision: str | None) -> Path | None:
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    for folder in sorted(snapshots.glob("*"), key=os.path.getmtime, reverse=True):
        with contextlib.suppress(FileNotFoundError):
            if revision in (None, folder.name) and is_whole(
                parts := pick(name, files_in(folder), tag)
            ):
                return folder / parts[0]
    return None


def _download_gguf(name: str, tag: str, revision: str | None) -> Path:
    from huggingface_hub import model_info

    listing = _ask(name, "the list of files", lambda: model_info(name, revision=revision))
    if listing is None:
        raise FileNotFoundError(f"{name} is not a model on the hub: {_ADVICE}")
    files = [file.rfilename for file in listing.siblings or []]
    parts = pick(name, files, tag)
    architecture, *_ = [_check_gguf(name, part, listing.sha) for part in parts]
    folders = mmproj_folders(Path(parts[0]))
    mmproj = pick_mmproj(Path(parts[0]), (it for it in map(Path, files) if it.parent in folders))
    if mmproj and architecture.startswith(_MAY_SEE):
        _fetch_weights(name, mmproj.as_posix(), listing.sha)
    return min(_fetch_weights(name, part, listing.sha) for part in parts)


def _check_gguf(name: str, file: str, revision: str | None) -> str:
    """Refuses by its header a file that would not run. Gives its architecture, if it tells."""
    from huggingface_hub import get_session, hf_hub_url, utils

    from foveal._text import gguf_tokenizer

    def start(size: int) -> bytes:
        url = hf_hub_url(name, file, revision=revision)
        headers = utils.build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}  # type: ignore[attr-defined]
        with get_session().stream("GET", url, headers=headers, follow_redirects=True) as reply:
            utils.hf_raise_for_status(reply)  # type: ignore[attr-defined]
            return next(reply.iter_bytes(size), b"")  # a mirror may send the whole file

    source = f"{name}/{file}"
    for size in _HEADER_SIZES:
        data = _ask(name, file, functools.partial(start, size)) or b""
        if metadata := _native.gguf_header(data, source):
            gguf_tokenizer.translate(keys := json.loads(metadata), source)
            return str(keys.get("general.architecture"))
        if len(data) < size:
            break
    return ""


def _shards(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise ValueError(f"{index} has no weight_map")
    return sorted(set(map(str, files.values())))


def is_complete(folder: Path) -> bool:
    weights = _shards(folder / INDEX) if (folder / INDEX).exists() else [WEIGHTS]
    return all((folder / file).exists() for file in weights)


def _cached(name: str, revision: str | None) -> Path | None:
    """Weights are fetched last, so a folder that has them all needs no network."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    if not is_complete(folder):
        return None
    if not (folder / "tokenizer.json").exists():  # another program may have fetched weights alone
        with contextlib.suppress(OSError):
            return _download(name, revision)
    return folder


def _download(name: str, revision: str | None) -> Path:
    config = _fetch(name, "config.json", revision)
    if config is None:
        raise FileNotFoundError(
            f"{name} is neither a folder nor a model on the hub with a config.json: {_ADVICE}."
            f" A GGUF file is named as in {name}:Q4_K_M"
        )
    _native.check_architecture(config)
    revision = config.parent.name
    for file in OPTIONAL_FILES:
        _fetch(name, file, revision)
    _fetch_modules(name, revision)
    _fetch_processor(name, config)
    index = _fetch(name, INDEX, revision)
    for file in _shards(index) if index else [WEIGHTS]:
        _fetch_weights(name, file, revision)
    return config.parent


def _fetch_processor(name: str, config: Path) -> None:
    if has_tower(config.parent):
        for file in (*PROCESSOR_FILES, "chat_template.json"):
            _fetch(name, file, config.parent.name)


def _fetch_modules(name: str, revision: str) -> None:
    from huggingface_hub import try_to_load_from_cache

    def fetch(file: str) -> Path | None:
        known = try_to_load_from_cache(name, file, revision=revision)  # or known to be absent
        if known is None:
            return _fetch(name, file, revision)
        return Path(known) if isinstance(known, str) else None

    is_new = try_to_load_from_cache(name, "modules.json", revision=revision) is None
    if (listing := fetch("modules.json")) is None:
        return
    if is_new:  # later, their absence must not call for the network
        fetch("sentence_bert_config.json")
        fetch("config_sentence_transformers.json")
    modules = read_any_json(listing)
    for module in modules if isinstance(modules, list) else []:  # the loader names what is wrong
        kind = isinstance(module, dict) and str(module.get("type")).rpartition(".")[2]
        if kind in ("Pooling", "Dense"):
            fetch(f"{module.get('path')}/config.json")
        if kind == "Dense":
            fetch(f"{module.get('path')}/{WEIGHTS}")


def _download_adapter(name: str, revision: str | None) -> Path:
    config = _fetch(name, ADAPTER_CONFIG, revision)
    if config is None:
        raise FileNotFoundError(
            f"{name} is neither a folder nor a PEFT adapter on the hub: {_ADVICE}"
        )
    return _fetch_weights(name, ADAPTER_WEIGHTS, config.parent.name).parent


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
