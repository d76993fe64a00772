"""Files of a model, from its folder or from the Hub. A failure to ask is never taken for a file that is absent."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from loratune.errors import InputError
from loratune.system.terminal import log

# By name and revision. Fetching a file has brought the cache's idea of their commit up to date, if the Hub answers.
_fetched_from: set[tuple[str, str | None]] = set()


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error, if the Hub answered."""
    response = getattr(error, "response", None)
    if response is None:
        response = getattr(error.__cause__, "response", None)
    return None if response is None else response.status_code


def _is_busy(error: BaseException) -> bool:
    status = _status(error)
    return status is not None and (status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR)


@contextmanager
def _hub_failures(name: str) -> Iterator[None]:
    """Turns whatever a download raises into one message."""
    try:
        yield
    except hub_errors.GatedRepoError:
        raise InputError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise InputError(f"{name} has no such revision. Correct or remove `revision`.") from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise InputError(
            f"{name} is neither a folder here nor a model on the Hub. Check the spelling; "
            "for a private model, run `hf auth login` or set HF_TOKEN."
        ) from None
    except (hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError) as error:
        cause = f"the Hub answered {_status(error)}" if _status(error) else "the Hub cannot be reached"
        if _is_busy(error):
            raise InputError(
                f"{name} is not wholly in the download cache, and {cause}: it is busy or limiting requests. "
                "Run it again in a few minutes. Setting HF_TOKEN raises the limit."
            ) from None
        raise InputError(
            f"{name} is not a folder here or in the download cache, and {cause}. Check the name, the network, "
            "HF_HUB_OFFLINE and HF_TOKEN, or name a local folder."
        ) from None
    except Exception as error:  # a proxy, a broken transfer or a full disk; their messages may hold signed URLs
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise InputError(
            f"Downloading {name} failed ({cause}). Check the network and HF_HOME's disk, and run it again."
        ) from None


def _is_noted_as_absent(name: str, filename: str, revision: str | None) -> bool:
    """The client notes what a commit lacks, and asks again all the same: with no network, for 23 s or more a file."""
    known = huggingface_hub.try_to_load_from_cache(name, filename, revision=revision)
    return known is not None and not isinstance(known, str)


@cache
def _say_unreachable(name: str) -> None:
    log.warning(
        f"The Hub cannot be reached, so {name} is taken to be just what the download cache holds of it. "
        "With no network, set HF_HUB_OFFLINE=1, or each file that it lacks is waited for."
    )


def find_file(name: str, filename: str, revision: str | None = None) -> Path | None:
    """A file of a folder or Hub repository, downloaded if need be, or None if it has none."""
    if Path(name).is_dir():
        path = Path(name) / filename
        return path if path.exists() else None
    with _hub_failures(name):
        if (name, revision) in _fetched_from and _is_noted_as_absent(name, filename, revision):
            return None
        try:
            downloaded = huggingface_hub.hf_hub_download(name, filename, revision=revision)
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except hub_errors.LocalEntryNotFoundError as error:
            # Offline, the cached repository stands for the whole. While the Hub is busy, only a noted absence counts.
            witness = filename if _is_busy(error) else "config.json"
            if not huggingface_hub.try_to_load_from_cache(name, witness, revision=revision):
                raise
            if not _is_busy(error) and not huggingface_hub.is_offline_mode():
                _say_unreachable(name)
            return None
    _fetched_from.add((name, revision))
    return Path(downloaded)


def fetch_files(name: str, filenames: list[str], revision: str | None) -> None:
    """Download these files of a Hub repository, several at once. A folder needs nothing."""
    if not Path(name).is_dir():
        with _hub_failures(name):
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=filenames)
