"""Finds and reads a model's config.json, with its nested parts and the file that may lie beside it."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from veritune.storage.errors import InputError
from veritune.storage.formats import files

_NESTED = ("thinker_config", "text_config", "llm_config", "language_config", "ffn_config", "moe")
_QUANT_KEYS = ("quantization_config", "compression_config", "quantization")
_QUANT_FILE = "hf_quant_config.json"  # ModelOpt's checkpoints declare their quantisation here.
_MAX_BYTES = 16 << 20


def read_config(source: str) -> dict[str, Any]:
    """The language model's values, from a file, a folder or a Hub id, with their `quantization_config`."""
    path = Path(source).expanduser()
    with files.reported("read"):
        if path.is_dir():
            path /= "config.json"
        elif not (path.exists() or source.endswith(".json") or source.startswith((".", "/", "~"))):
            path = _download(source)
    config = _read_object(path)
    # Early compressed-tensors and Mistral's params.json have other names for it.
    declared = next(filter(None, map(config.get, _QUANT_KEYS)), None)
    if declared is None and (beside := path.with_name(_QUANT_FILE)).exists():
        declared = _read_object(beside)
    if isinstance(declared, dict) and isinstance(declared.get("quantization"), dict):
        declared = declared["quantization"]
    if isinstance(declared, dict) and isinstance(method := declared.get("quant_method"), str):
        declared["quant_method"] = method.lower().replace("compressed_", "compressed-")  # As the engines do.
    return _flattened(config | {"quantization_config": declared})


def _read_object(path: Path) -> dict[str, Any]:
    config = files.load_json(files.read_text(path, _MAX_BYTES, "a model's config"), str(path))
    if not isinstance(config, dict) or not config:
        raise InputError(f"{path} is no model's config: it must be a JSON object with the model's sizes.")
    return config


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path = Path(hf_hub_download(name, "config.json"))
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(name, _QUANT_FILE)  # It lands beside the config.
        return path
    except Exception as error:  # The Hub's client passes on those of its HTTP library too.
        why = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(
            f"{name} is no file or folder, and its config.json could not be fetched from Hugging Face: "
            f"{type(error).__name__}: {why}."
        ) from None


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's values, with those of the model around it where it has none."""
    flat = {name: value for name, value in config.items() if value is not None}
    for part in map(config.get, _NESTED):
        flat |= _flattened(part) if isinstance(part, dict) else {}
    return flat
