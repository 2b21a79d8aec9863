"""The model hub and its cache. Its failures become errors with a remedy."""

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from pathlib import Path

import httpx
import huggingface_hub as hf
from huggingface_hub import constants, errors

from spectre_runtime.deploy.models.disk_cache import cached
from spectre_runtime.deploy.units import gib
from spectre_runtime.errors import SpectreError, UsageError
from spectre_runtime.telemetry.saved_costs import store

TIMEOUT_S = 20
RETRY_PAUSES_S = (1, 2, 4)

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
_download_dir: ContextVar[str | None] = ContextVar("download_dir", default=None)


@contextmanager
def downloads_in(folder: str | Path | None) -> Iterator[None]:
    """Use this folder as the cache for a while. None is the hub library's own."""
    token = _download_dir.set(os.path.abspath(os.path.expanduser(folder)) if folder else None)
    try:
        yield
    finally:
        _download_dir.reset(token)


def cache_folder() -> Path:
    return Path(_download_dir.get() or constants.HF_HUB_CACHE)


def cached_snapshot(repo: str, revision: str | None = None) -> tuple[str, Path] | None:
    """The id as the cache spells it, and its folder there. Asks nothing of the network."""
    wanted = f"models--{repo.replace('/', '--')}".lower()
    with _explained(repo, revision):
        for entry in sorted(cache_folder().glob("models--*")):
            if entry.name.lower() == wanted:
                spelled = "/".join(entry.name.split("--")[1:])
                config = hf.try_to_load_from_cache(spelled, "config.json", cache_folder(), revision)
                if isinstance(config, str):
                    return spelled, Path(config).parent
    return None


def list_files(repo: str, revision: str | None = None) -> tuple[str, dict[str, int | None]]:
    """The id in the hub's case, and the sizes of its top-level files where the hub tells them."""
    with _explained(repo, revision):
        info = _model_info(repo, revision)
    files = {file.rfilename: file.size for file in info.siblings or () if "/" not in file.rfilename}
    # A renamed repository is cached under the name that was asked for, to be found offline.
    return info.id if str(info.id).lower() == repo.lower() else repo, files


def _model_info(repo: str, revision: str | None) -> hf.ModelInfo:
    """The hub's library repeats a download that meets a server error, but not this request."""
    ask = partial(hf.model_info, repo, revision=revision, files_metadata=True, timeout=TIMEOUT_S)
    for pause_s in RETRY_PAUSES_S:
        try:
            return ask()
        except errors.HfHubHTTPError as error:
            if not error.response.is_server_error:
                raise
        time.sleep(pause_s)
    return ask()


@lru_cache(maxsize=64)  # a plan opens a model several times, and a silent hub costs a timeout
def listing(repo: str, commit: str) -> list[str]:
    """The commit's files, asked for once. Empty if the hub cannot be asked."""
    with suppress(SpectreError):
        return keep_listing(commit, lambda: list(list_files(repo, commit)[1]))
    return []


def keep_listing(commit: str, names: Callable[[], list[str]]) -> list[str]:
    """Not in the hub's cache, which may be read-only."""
    return cached(store.cache_folder() / "listings" / f"{commit}.json", list[str], names)


def file_size(repo: str, name: str, revision: str | None = None) -> int:
    with _explained(repo, revision, name):
        url = hf.hf_hub_url(repo, name, revision=revision)
        return hf.get_hf_file_metadata(url, timeout=TIMEOUT_S).size or 0


def tensor_names(repo: str, name: str, revision: str | None) -> list[str]:
    """Fetches only the file's header."""
    with _explained(repo, revision, name):
        return list(hf.parse_safetensors_file_metadata(repo, name, revision=revision).tensors)


def download(repo: str, name: str, revision: str | None = None) -> Path:
    with _explained(repo, revision, name):
        return Path(hf.hf_hub_download(repo, name, revision=revision, cache_dir=cache_folder()))


def check_room(repo: str, folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise SpectreError(
            f"{repo} needs {gib(needed)} on disk, and {cache_folder()} has {gib(free)} free. "
            "Make room, or point --download-dir or HF_HOME at a larger disk."
        )


@contextmanager
def _explained(repo: str, revision: str | None, file: str = "") -> Iterator[None]:
    try:
        yield
    except (
        httpx.HTTPError,
        OSError,
        RuntimeError,  # from the Xet transfer
        errors.HFValidationError,
        errors.SafetensorsParsingError,
        errors.XetDownloadError,
    ) as error:
        # A download that finds nothing in the cache either says only that, and chains the cause.
        wrapped = isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__
        raise _explanation(wrapped or error, repo, revision, file) from None


def _explanation(error: BaseException, repo: str, revision: str | None, file: str) -> SpectreError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    name = f"{repo}@{revision}" if revision else repo
    if isinstance(error, errors.GatedRepoError):
        return UsageError(
            f"{repo} is gated. Accept its licence on its hub page, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return UsageError(
            f"{repo} has no revision {revision!r}. Give a branch, tag or commit from its hub page."
        )
    if isinstance(error, errors.DisabledRepoError):
        return UsageError(f"{repo} has been disabled on the hub. Use another model, or a folder.")
    if status == 404 and file:
        return UsageError(
            f"The hub has no {file} for {name}. Check the id, and any mirror in HF_ENDPOINT. "
            "A local folder works too."
        )
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        parts = " of the id and of the revision" if revision else ""  # a mirror may not say which
        return UsageError(
            f"Unknown model {name}: it is no folder here, and the hub does not have it or "
            f"does not let you see it. Check the spelling{parts}; "
            "for a private model, set HF_TOKEN."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return SpectreError(
            f"{name} is not complete in {cache_folder()}, and HF_HUB_OFFLINE forbids a download. "
            "Unset it, or point --download-dir at a cache that holds the model."
        )
    if status == 429:
        return SpectreError(
            f"The hub is limiting requests for {name}. Set HF_TOKEN, or run again in a few minutes."
        )
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return SpectreError(
            f"Cannot keep {name} in {cache_folder()}: {error.strerror}. "
            "Point --download-dir or HF_HOME at a writable folder with room."
        )
    cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    return SpectreError(
        f"Could not download {name}: {cause}\nCheck the network, HTTPS_PROXY and HF_ENDPOINT, "
        "then run again: finished files are kept. A local folder works too."
    )
