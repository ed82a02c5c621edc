"""The bodies of requests and replies: OpenAI's, with the controls of a diffusion pipeline added.

The docstrings of these classes can appear in the OpenAPI schema, so they are written for clients.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, BinaryIO, Generic, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    model_validator,
)

from diffusion_api.fields import as_stored
from diffusion_worker.requests import bounded_json


def _from_form(value: Any) -> Any:
    """A form's fields are all text, so an object arrives as JSON."""
    return bounded_json.loads(value) if isinstance(value, str) else value


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Whole = Annotated[int, BeforeValidator(_reject_bool)]
Number = Annotated[float, BeforeValidator(_reject_bool)]
Prompt = Annotated[str, Field(max_length=32_000)]
Guidance = Annotated[Number, Field(ge=0, le=1000)]
Seed = Annotated[Whole, Field(ge=-1, lt=2**63), AfterValidator(lambda seed: None if seed == -1 else seed)]
_IGNORED = "It has no effect, and a Warning header says so."


class Body(BaseModel):
    """The base of all request bodies. An unknown field is an error, and a null counts as absent."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return as_stored(data)


class RequestedLora(Body):
    """A LoRA to apply, and its strength."""

    model_config = ConfigDict(title="LoraChoice")  # Its name in the OpenAPI schema.

    name: str = Field(description="A name from the resource's model.loras or model.loraFolder.")
    scale: Number | None = Field(None, ge=-100, le=100, description="Absent: the scale in model.loras.")


_LORA_LIST = TypeAdapter(Annotated[list[RequestedLora], Field(max_length=256)])


def _lora_list(value: Any) -> list[RequestedLora] | None:
    """One LoRA or a list of them. A union of the two would put the names of types into an error's `param`."""
    if (value := _from_form(value)) is None:
        return None
    return (
        _LORA_LIST.validate_python(value)
        if isinstance(value, list)
        else [RequestedLora.model_validate(value)]
    )


class GenerationBody(Body):
    """The fields that requests for images and for video share."""

    prompt: Prompt | None = Field(
        None,
        description="Required unless the model reads no text or has a default. For a class-conditional "
        "model: a label, or its number.",
    )
    model: str | None = Field(None, description="The name that /v1/models lists, or one of serving.aliases.")
    size: str | None = Field(None, description="WIDTHxHEIGHT, or auto.", examples=["1024x1024"])
    seed: Seed | None = Field(None, description="Absent or -1: a random one, given in the reply.")
    num_inference_steps: Whole | None = Field(None, ge=1)
    guidance_scale: Guidance | None = None
    true_cfg_scale: Guidance | None = Field(None, description="For pipelines that have it.")
    negative_prompt: Prompt | None = None
    lora: Annotated[
        list[RequestedLora] | None,
        BeforeValidator(_lora_list, json_schema_input_type=RequestedLora | list[RequestedLora] | None),
    ] = Field(None, description="One LoRA, or a list. Absent: the default ones. An empty list: none.")
    extra_params: Annotated[dict[str, Any], BeforeValidator(_from_form)] = Field(
        {}, description="Further arguments of the pipeline: numbers, booleans, text, lists and objects."
    )
    user: str | None = Field(None, description="OpenAI's label for the caller. It changes nothing.")
    safety_identifier: str | None = Field(None, description=_IGNORED)
    # These are vLLM-Omni's.
    guidance_scale_2: Guidance | None = Field(None, description="The guidance of the low-noise expert.")
    boundary_ratio: Number | None = Field(None, ge=0, le=1, description="Where the low-noise expert begins.")
    flow_shift: Number | None = Field(None, ge=0.01, le=1000, description="The shift of a flow scheduler.")
    vae_use_tiling: bool | None = Field(None, description="Run the VAE on one tile at a time.")
    vae_use_slicing: bool | None = Field(None, description="Run the VAE on one image at a time.")
    strength: Number | None = Field(None, ge=0, le=1, description="The same as extra_params.strength.")
    generator_device: str | None = Field(None, description=_IGNORED)
    return_stage_metrics: bool | None = Field(None, description=_IGNORED)


class ImageRequest(GenerationBody):
    """The body of a request for images."""

    n: Whole = Field(1, ge=1)
    response_format: Literal["b64_json", "url"] = Field("b64_json", description="A url is a data: URL.")
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: Whole | None = Field(None, ge=0, le=100, description="The quality of jpeg and webp.")
    background: Literal["auto", "opaque"] = Field(
        "auto", description="No background can be made transparent."
    )
    stream: bool = Field(False, description="Reply with server-sent events: progress, and then the images.")
    layers: Whole | None = Field(None, ge=1, le=10, description="The same as extra_params.layers.")
    resolution: Whole | None = Field(None, ge=1, description="The same as extra_params.resolution.")
    # OpenAI's clients may send these, and no pipeline has an equal.
    quality: Literal["auto", "standard", "hd", "low", "medium", "high", "xhigh", "max"] = Field(
        "auto", description=_IGNORED
    )
    complexity: Literal["low", "medium", "high"] | None = Field(None, description=_IGNORED)
    style: Literal["vivid", "natural"] | None = Field(None, description=_IGNORED)
    moderation: Literal["auto", "low"] = Field("auto", description=_IGNORED)
    input_fidelity: Literal["low", "high"] | None = Field(None, description=_IGNORED)
    partial_images: Whole = Field(0, ge=0, le=3, description=_IGNORED)
    frame_count: Whole | None = Field(None, description=_IGNORED)
    frame_duration_ms: Whole | None = Field(None, description=_IGNORED)
    store: bool = Field(False, description=_IGNORED)
    previous_request_id: str | None = Field(None, description=_IGNORED)
    encrypted_edit_state: str | None = Field(None, description=_IGNORED)


class VideoRequest(GenerationBody):
    """The body of a request for a video."""

    model_config = ConfigDict(title="VideoJobRequest")  # Its name in the OpenAPI schema.

    width: Whole | None = Field(None, ge=1)
    height: Whole | None = Field(None, ge=1)
    num_frames: Whole | None = Field(None, ge=1)
    fps: Whole | None = Field(None, ge=1, le=240, description="Absent: the model's own frame rate.")
    # These are vLLM-Omni's.
    num_outputs_per_prompt: Whole = Field(1, ge=1, le=1, description="A request makes one video.")
    generate_sound: bool | None = Field(None, description="For a model that makes sound only if asked to.")
    quality: Literal["lossless", "high"] | None = Field(None, description=_IGNORED)
    enable_frame_interpolation: bool = Field(False, description=_IGNORED)
    frame_interpolation_exp: Whole = Field(1, description=_IGNORED)
    frame_interpolation_scale: Number = Field(1, description=_IGNORED)
    # This is OpenAI's.
    seconds: Number | None = Field(
        None, gt=0, le=10_000, description="The video gets the nearest length that the model can make."
    )


BodyT = TypeVar("BodyT", bound=GenerationBody, covariant=True)


@dataclass(frozen=True)
class Submission(Generic[BodyT]):
    """A request's validated fields, and its files by the name of their field. No file has been decoded."""

    body: BodyT
    files: Mapping[str, Sequence[BinaryIO]]


class Picture(BaseModel):
    """One generated image, as a file in base64 or as a data: URL."""

    b64_json: str | None = None
    url: str | None = None


class ImageReply(BaseModel):
    """The reply to a request for images."""

    created: int
    data: list[Picture]
    output_format: str
    size: str
    seed: int


class CompletedEvent(BaseModel):
    """One image of a streamed request."""

    b64_json: str
    url: str | None
    created_at: int
    output_format: str
    size: str
    seed: int
    warnings: list[str]
    # OpenAI's clients require these. No tokens are counted.
    background: str = "auto"
    quality: str = "auto"
    usage: dict[str, Any] = {
        "input_tokens": 0,
        "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
        "output_tokens": 0,
        "total_tokens": 0,
    }
