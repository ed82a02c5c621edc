"""What the signatures and configs of some pipeline classes do not show. A key is a class's name."""

import re

# The package with the safety checker of the classes whose names start so.
SAFETY_PACKAGES = {"PAN2": "pan2_guardrail", "Cosmos3": "cosmos_guardrail"}
# These check the length that is asked for and cut to it, and not the one that they round it up to.
CUT_TO_LENGTH = ("PikaH3FlexModularPipeline",)
# In these, is_distilled turns guidance off. Other pipelines mean other things by it.
UNGUIDED_IF_DISTILLED = re.compile("Flux2Klein.*")
# These arguments take a list of images for one output: references, or one control image for each mode. Others
# with a singular name would take it as a batch, or read only its first item.
TAKE_SEVERAL = re.compile(
    "(Flux2(Klein(KV)?)?|QwenImageEditPlus|QwenImage21|GlmImage|BriaFibo(Edit|2)|ZImageOmni)Pipeline.image"
    "|(Flux[23].*|QwenImageEditPlus|QwenImage21|MiniMaxH3Image|PH3Image)ModularPipeline.image"
    "|.*ControlNetUnion.*Pipeline.control_image"
)
