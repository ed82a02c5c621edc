"""Which workflows and components are offered of a modular pipeline, from its index alone."""

import diffusers
import pytest

from diffusion_api.reasons import Failure, Reason
from diffusion_worker.pipelines.modular.workflows import offer


def offered(class_name, asked=(), lacks=(), **index):
    """The offer for a model that has every component of its class, except those that it `lacks`."""
    blocks = getattr(diffusers, getattr(diffusers, class_name).default_blocks_name)()
    saved = (spec for spec in blocks.expected_components if spec.default_creation_method == "from_pretrained")
    return offer({"_class_name": class_name} | index, None, asked, {spec.name for spec in saved} - {*lacks})


def names(found):
    return {workflow.name for workflow in found.workflows}


def refusal(*args, **kwargs):
    with pytest.raises(Failure) as raised:
        offered(*args, **kwargs)
    return raised.value


def test_a_workflow_whose_component_is_absent_is_not_offered():
    found = offered("QwenImageModularPipeline", lacks=["controlnet"])
    assert names(found) == {"text2image", "image2image", "inpainting"}
    assert set(found.components) == {"text_encoder", "tokenizer", "vae", "scheduler", "transformer"}


def test_only_the_listed_workflows_components_are_loaded():
    assert {"transformer", "transformer_ref"} & set(
        offered("MiniMaxH3ModularPipeline", ["t2va"]).components
    ) == {"transformer"}


def test_a_workflow_that_no_request_can_reach_loads_nothing():
    found = offered("StableDiffusionXLModularPipeline")
    assert not any("ip_adapter" in name for name in names(found))
    assert "image_encoder" not in found.components


def test_listing_a_workflow_that_no_request_can_reach_is_refused():
    failure = refusal("StableDiffusionXLModularPipeline", ["ip_adapter_text2image"])
    assert "needs ip_adapter_image, which no request can carry" in failure.message


def test_listing_a_workflow_whose_component_is_absent_is_refused():
    failure = refusal("QwenImageModularPipeline", ["controlnet_text2image"], ["controlnet"])
    assert (failure.reason, failure.component) == (Reason.CHECKPOINT_FILE_MISSING, "controlnet")
    assert "model.components.controlnet.uri" in failure.message


def test_a_component_that_every_workflow_needs_is_named():
    assert refusal("WanModularPipeline", lacks=["vae"]).component == "vae"


def test_a_misspelt_workflow_gets_a_suggestion():
    assert "text2image" in refusal("FluxModularPipeline", ["text2img"]).message


def test_a_component_that_the_blocks_do_without_may_be_absent():
    found = offered("StableDiffusion3ModularPipeline", lacks=["text_encoder_3", "tokenizer_3"])
    assert names(found) == {"text2image", "image2image"}


@pytest.mark.parametrize(
    ("class_name", "flag", "component"),
    [
        ("ErnieImageModularPipeline", "use_pe", "pe"),
        ("Ideogram4ModularPipeline", "prompt_upsampling", "prompt_enhancer_head"),
        ("LTX2ModularPipeline", "enable_prompt_enhancement", "prompt_enhancer"),
    ],
)
def test_a_flags_component_is_loaded_only_if_the_flag_is_listed(class_name, flag, component):
    assert component not in offered(class_name).components
    assert component in offered(class_name, [flag]).components
    assert refusal(class_name, [flag], [component]).component == component


def test_a_pipeline_of_audio_is_refused():
    assert "makes audio only" in refusal("MiniMaxMusic3ModularPipeline").message


@pytest.mark.parametrize(
    "index", [{"_blocks_class_name": "MyBlocks"}, {"_class_name": "MyModularPipeline"}, {"auto_map": {}}]
)
def test_custom_code_is_refused(index):
    assert "remote code" in refusal("FluxModularPipeline", **index).message


def test_the_blocks_are_those_that_the_index_names():
    found = offer(
        {"_class_name": "WanModularPipeline", "_blocks_class_name": "Wan22Blocks"},
        None,
        (),
        {"text_encoder", "tokenizer", "transformer", "transformer_2", "scheduler", "vae"},
    )
    assert "transformer_2" in found.components


def test_a_pipeline_that_was_saved_with_one_workflow_gets_its_classs_blocks():
    found = offered("FluxModularPipeline", _blocks_class_name="SequentialPipelineBlocks")
    assert names(found) == {"text2image", "image2image"}


def test_cosmos_makes_images_if_that_is_its_only_workflow():
    made = [
        offered("Cosmos3OmniModularPipeline", asked, enable_safety_checker=False).makes
        for asked in ([], ["text2image"])
    ]
    assert made == ["video", "images"]
