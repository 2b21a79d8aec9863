"""The model hub and its cache. Its failures become errors with a remedy."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import huggingface_hub as hf
from huggingface_hub import constants, errors

from spectre_runtime.deploy.units import gib
from spectre_runtime.errors import SpectreError, UsageError

TIMEOUT_S = 20


def cached_snapshot(repo: str) -> tuple[str, Path] | None:
    """The id as the cache spells it, and its folder there. Asks nothing of the network."""
    wanted = f"models--{repo.replace('/', '--')}".lower()
    for entry in sorted(Path(constants.HF_HUB_CACHE).glob("models--*")):
        if entry.name.lower() == wanted:
            spelled = "/".join(entry.name.split("--")[1:])
            config = hf.try_to_load_from_cache(spelled, "config.json")
            if isinstance(config, str):
                return spelled, Path(config).parent
    return None


def list_files(repo: str) -> tuple[str, dict[str, int | None]]:
    """The id as the hub spells it, and the sizes of its top-level files where it tells them."""
    with _explained(repo):
        info = hf.model_info(repo, files_metadata=True, timeout=TIMEOUT_S)
    files = {file.rfilename: file.size for file in info.siblings or ()}
    return info.id or repo, {name: size for name, size in files.items() if "/" not in name}


def file_size(repo: str, name: str) -> int:
    with _explained(repo):
        return hf.get_hf_file_metadata(hf.hf_hub_url(repo, name), timeout=TIMEOUT_S).size or 0


def download(repo: str, names: Iterable[str]) -> list[Path]:
    with _explained(repo):
        return [Path(hf.hf_hub_download(repo, name)) for name in names]


def check_room(repo: str, folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise SpectreError(
            f"{repo} needs {gib(needed)} on disk, and {constants.HF_HUB_CACHE} has {gib(free)} "
            "free. Make room, or point HF_HOME at a larger disk."
        )


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise UsageError(
            f"{repo} is gated. Accept its licence on its hub page, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except (httpx.HTTPError, OSError, errors.HFValidationError) as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise UsageError(
                f"Unknown model {repo}: it is no folder here, and the hub does not have it or "
                "does not let you see it. Check the spelling; for a private model, set HF_TOKEN."
            ) from None
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise SpectreError(
            f"Could not download {repo}: {cause}\nCheck the network, HTTPS_PROXY and "
            "HF_HUB_OFFLINE, then run again: finished files are kept. A local folder works too."
        ) from None
