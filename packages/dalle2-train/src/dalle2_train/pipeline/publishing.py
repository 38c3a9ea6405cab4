"""Uploading an export to the Hugging Face Hub."""

import warnings
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.utils import HFValidationError, validate_repo_id

from diffusion_core.bases import read_bases
from diffusion_core.errors import InputError
from diffusion_core.files import read_json
from diffusion_core.hub import CARD_FILE
from diffusion_core.model_folder import CONFIG_FILE

from ..layout import PARTS, parts_in
from .adapters import LORA
from .card import SAMPLES_FILE


def check_hub_id(name: str) -> None:
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise InputError(f"--push is {name!r:.100}, but should be a Hub id such as OWNER/MODEL.") from None


def push(export: Path, name: str, public: bool) -> str:
    """One commit, which replaces the model that the repository held. Returns the repository's address."""
    for part in parts_in(export):
        for base in read_bases(read_json(export / part / CONFIG_FILE), export / part):
            if base.used and base.origin.is_local:
                raise InputError(f"These adapters need {base.origin}, which others do not have. Add --merge.")
    hub = HfApi()
    try:
        address = hub.create_repo(name, private=not public, exist_ok=True)
        if hub.repo_info(address.repo_id).private == public:
            now, remedy = ("private", "Leave out --public") if public else ("public", "Add --public")
            raise InputError(f"{address.repo_id} exists and is {now}. {remedy}, or give a new name.")
        stale = [f"{folder}/*" for folder in (*PARTS, LORA)] + [SAMPLES_FILE]
        kept = [CARD_FILE] if hub.file_exists(address.repo_id, CARD_FILE) else []  # It may have been edited.
        hub.upload_folder(
            repo_id=address.repo_id, folder_path=export, delete_patterns=stale, ignore_patterns=kept
        )
    except InputError:
        raise
    except Exception as error:  # The Hub client's errors differ between its HTTP back ends.
        status = getattr(getattr(error, "response", None), "status_code", None)
        remedy = "Check your connection and any proxy, and try again."
        if status in (401, 403):
            remedy = "Log in with a token that may write there: `hf auth login`."
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"The Hub did not take {name} ({cause}). {remedy}") from error
    if kept:
        warnings.warn(
            f"The repository keeps its own {CARD_FILE}. Delete it there to get a new one.", stacklevel=1
        )
    return str(address)
