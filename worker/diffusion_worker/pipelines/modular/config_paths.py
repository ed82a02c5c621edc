"""Refuses a tokenizer or a processor whose config names a file outside its folder.

transformers would open that file, and an index may take a tokenizer from anybody's repository.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from diffusion_api.reasons import Failure, Reason
from diffusion_worker.sources import weight_files
from diffusion_worker.weights import libraries

# Old configs have paths here, which transformers replaces by those of the folder's own files.
_REPLACED = {"tokenizer_file", "special_tokens_map_file", "added_tokens_file"}


def check(name: str, kind: type, folder: Path) -> None:
    # A processor's further tokenizers have subfolders.
    for path in (*folder.glob("tokenizer_config.json"), *folder.glob("?*_tokenizer/tokenizer_config.json")):
        for key in _keys_with_paths(kind, weight_files.read_json(path, name), path.parent):
            raise _refusal(name, f"{key} from {path.relative_to(folder)}")
    for path in folder.glob("audio_tokenizer_config.json"):
        raise _refusal(name, path.name)
    for path in folder.glob("processor_config.json"):
        if "audio_tokenizer" in weight_files.read_json(path, name):
            raise _refusal(name, f"audio_tokenizer from {path.name}")


def _keys_with_paths(kind: type, config: Mapping[str, Any], folder: Path) -> Iterator[str]:
    if not hasattr(kind, "vocab_files_names"):  # A processor or an Auto class loads the one that is named.
        kind = libraries.stock_class("transformers", str(config.get("tokenizer_class"))) or kind
    replaced = _REPLACED.union(getattr(kind, "vocab_files_names", ()))
    # That file holds the vocabulary, so no other is read for it.
    if (folder / "tokenizer.json").exists() and "fast_tokenizer_files" not in config:
        replaced |= {"vocab_file", "merges_file"}
    for key, value in config.items():
        items = value if isinstance(value, list | dict) else [value]
        texts = [item for item in items if item and isinstance(item, str)]
        if key == "fast_tokenizer_files":  # These are names in the folder.
            names_a_path = any("/" in text for text in texts)
        elif key in ("vocab", "merges"):  # Each is either the data or its path.
            names_a_path = isinstance(value, str)
        else:
            names_a_path = bool(texts) and (key == "init_inputs" or key.endswith("_file"))
        if names_a_path and key not in replaced:
            yield key


def _refusal(name: str, what: str) -> Failure:
    message = f"{name} names a path, and a worker reads only a component's own folder. Remove {what}."
    return Failure(Reason.PIPELINE_UNSUPPORTED, message, name)
