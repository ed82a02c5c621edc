"""How diffusers and transformers each build a model, name its tensors and choose their dtypes."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

from diffusion_api.reasons import Failure, Reason
from diffusion_worker import turns
from diffusion_worker.compat import diffusers_compat, transformers_compat
from diffusion_worker.compat.transformers_compat import RenamedKey
from diffusion_worker.sources import weight_files


class Library(ABC):
    """One model class, behind an interface that hides the differences between diffusers and transformers."""

    name: str

    def __init__(self, model_class: Any) -> None:
        self.model_class = model_class

    @abstractmethod
    def _construct(self, folder: Path, dtype: torch.dtype) -> nn.Module: ...

    @abstractmethod
    def rename_keys(
        self, model: Any, state: Mapping[str, torch.Tensor], keys: list[str]
    ) -> dict[str, RenamedKey]:
        """Where the library's own loader would put each of a checkpoint's keys."""

    @abstractmethod
    def float32_modules(self) -> set[str]:
        """The names of the submodules that the class may keep in float32 when the rest is narrower."""

    @abstractmethod
    def dtype_rule(self, model: Any, dtype: torch.dtype) -> Callable[[str, torch.Tensor], torch.dtype]:
        """A function that gives the dtype that the ordinary loader would give a floating-point tensor."""

    def ties(self, model: Any) -> Mapping[str, str]:
        """The tied weights: a map from each name to the name whose tensor it shares."""
        return {}

    def meta_model(self, folder: Path, dtype: torch.dtype) -> nn.Module:
        """The model with parameters that have no memory. Buffers, such as rotary tables, are real."""
        with turns.alone(), _default_dtype(dtype), init_empty_weights(include_buffers=False):
            model = self._construct(folder, dtype).eval().requires_grad_(False)
        # Apply the dtypes and ties that loading would, so that the meta model has the loaded model's size.
        rule, state = self.dtype_rule(model, dtype), model.state_dict(keep_vars=True)
        for name, tensor in state.items():
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(rule(name, tensor))
        for name, source in self.ties(model).items():
            set_tensor(model, name, state[source])
        return _copyable(model)

    def load(self, folder: Path, **options: Any) -> tuple[nn.Module, list[str]]:
        """Run `from_pretrained`. Returns the model, and the names of tensors that the checkpoint lacks."""
        with turns.alone():  # The libraries patch torch meanwhile.
            model, info = self.model_class.from_pretrained(
                str(folder), output_loading_info=True, local_files_only=True, **options
            )
        return _copyable(model), sorted(info["missing_keys"])


class Diffusers(Library):
    """Builds and loads a subclass of diffusers' `ModelMixin`."""

    name = "diffusers"

    def _construct(self, folder: Path, dtype: torch.dtype) -> nn.Module:
        config = self.model_class.load_config(str(folder))
        model: nn.Module = diffusers_compat.concrete_class(self.model_class, config).from_config(config)
        return model

    def rename_keys(
        self, model: Any, state: Mapping[str, torch.Tensor], keys: list[str]
    ) -> dict[str, RenamedKey]:
        names = diffusers_compat.current_names(model, keys)
        return {key: RenamedKey(names.get(key, key)) for key in keys}

    def float32_modules(self) -> set[str]:
        return diffusers_compat.float32_modules(self.model_class)

    def dtype_rule(self, model: Any, dtype: torch.dtype) -> Callable[[str, torch.Tensor], torch.dtype]:
        kept = diffusers_compat.float32_modules(model)
        return lambda name, _: dtype if kept.isdisjoint(name.split(".")) else torch.float32


class Transformers(Library):
    """Builds and loads a subclass of transformers' `PreTrainedModel`."""

    name = "transformers"

    def _construct(self, folder: Path, dtype: torch.dtype) -> nn.Module:
        config = copy.deepcopy(_without_code(self.model_class.config_class.from_pretrained(str(folder))))
        for part in (config, *(getattr(config, key) for key in config.sub_configs)):
            if part is not None:
                part.dtype = dtype
        # The encoder of an encoder-decoder model may be saved with the config of both.
        is_encoder = self.model_class.__name__.endswith("Encoder") and "encoder" in config.sub_configs
        model = self.model_class(config.encoder if is_encoder else config)
        if model.can_generate() and (folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(str(folder))
        return model  # type: ignore[no-any-return]

    def rename_keys(
        self, model: Any, state: Mapping[str, torch.Tensor], keys: list[str]
    ) -> dict[str, RenamedKey]:
        return transformers_compat.rename_keys(model, state, keys)

    def float32_modules(self) -> set[str]:
        return transformers_compat.float32_modules(self.model_class)

    def dtype_rule(self, model: Any, dtype: torch.dtype) -> Callable[[str, torch.Tensor], torch.dtype]:
        kept = [
            re.compile(glob.replace("*", ".*")) for glob in transformers_compat.float32_globs(model, dtype)
        ]
        return lambda name, built: torch.float32 if any(p.search(name) for p in kept) else built.dtype

    def ties(self, model: Any) -> Mapping[str, str]:
        return dict(model.all_tied_weights_keys)


def _without_code(config: Any) -> Any:
    """transformers takes an attention named OWNER/NAME for a kernel on the Hub, and would download it."""
    for name in (name for name in transformers_compat.attention_names(config) if "/" in name):
        message = f"config.json asks for the attention {name}, which is remote code. Remove that setting."
        raise Failure(Reason.PIPELINE_UNSUPPORTED, message)
    return config


def _copyable(model: nn.Module) -> nn.Module:
    """`weight_norm` leaves a computed weight on its layer, which `deepcopy` refuses until it is detached."""
    for attributes in map(vars, model.modules()):
        computed = {name: t for name, t in attributes.items() if isinstance(t, torch.Tensor) and t.grad_fn}
        attributes.update((name, tensor.detach()) for name, tensor in computed.items())
    return model


def set_tensor(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def library_of(model_class: type) -> Library | None:
    if issubclass(model_class, diffusers.ModelMixin):
        return Diffusers(model_class)
    return Transformers(model_class) if issubclass(model_class, transformers.PreTrainedModel) else None


def is_model_container(model_class: type) -> bool:
    """Whether a class only holds a list of models, as MultiControlNetModel does. It has no config."""
    return issubclass(model_class, diffusers.ModelMixin) and not hasattr(model_class, "load_config")


def stock_class(package: str, name: str) -> type | None:
    """The class that model_index.json names, if it belongs to diffusers or transformers.

    No other package is ever imported.
    """
    try:
        known = package.partition(".")[0] in weight_files.LIBRARIES or hasattr(diffusers.pipelines, package)
        imported = diffusers_compat.import_class(package, name) if known else None
    except (AttributeError, ImportError, RuntimeError, ValueError):
        return None
    return imported if isinstance(imported, type) else None


def chosen_class(auto: Any, folder: Path, component: str) -> type | None:
    """The stock class that an AutoModel of either library would load from a folder, if there is one."""
    config = weight_files.read_json(folder / "config.json", component)
    if auto is diffusers.AutoModel:
        if "_class_name" in config:
            return stock_class("diffusers", str(config["_class_name"]))
        auto = transformers.AutoModel
    try:
        with turns.alone(), torch.device("meta"):
            saved = transformers.AutoConfig.from_pretrained(str(folder), trust_remote_code=False)
            return type(auto.from_config(_without_code(saved), trust_remote_code=False))
    except (OSError, ValueError):
        return None


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
