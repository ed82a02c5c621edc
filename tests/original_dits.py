"""The denoisers of the zoo in the layouts of their original code, and diffusers' way back from those."""

from unittest import mock

import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

from tests import single_files
from tests.single_files import fused, renamed

QKV = (".to_q.", ".to_k.", ".to_v.")


def swapped(tensors, *layers):
    """diffusers holds a last modulation's scale before its shift, and the original code after it."""
    return {k: torch.cat(t.chunk(2)[::-1]) if k.startswith(layers) else t for k, t in tensors.items()}


def flux(model):
    return swapped(single_files.original_flux(model), "final_layer.adaLN_modulation")


def sd3(model):
    tensors = renamed(
        model.state_dict(),
        (r"^transformer_blocks", "joint_blocks"),
        (r"\.attn\.add_(.)_proj", r".context_block.ATTN.to_\1"),
        (r"\.attn\.to_add_out", ".context_block.ATTN.proj"),
        (r"\.(attn2?)\.", r".x_block.\1."),
        ("ATTN", "attn"),
        (r"to_out\.0", "proj"),
        (r"norm1\.linear", "x_block.adaLN_modulation.1"),
        (r"norm1_context\.linear", "context_block.adaLN_modulation.1"),
        (r"\.ff\.", ".x_block.mlp."),
        (r"\.ff_context\.", ".context_block.mlp."),
        (r"net\.0\.proj", "fc1"),
        (r"net\.2", "fc2"),
        (r"pos_embed\.proj", "x_embedder.proj"),
        (r"pos_embed\.pos_embed", "pos_embed"),
        (r"time_text_embed\.timestep_embedder", "t_embedder"),
        (r"time_text_embed\.text_embedder", "y_embedder"),
        (r"linear_(\d)", lambda m: f"mlp.{2 * int(m[1]) - 2}"),
        ("^proj_out", "final_layer.linear"),
        (r"^norm_out\.linear", "final_layer.adaLN_modulation.1"),
    )
    last = f"joint_blocks.{model.config.num_layers - 1}.context_block.adaLN"
    return swapped(fused(tensors, QKV, ".qkv."), "final_layer.adaLN", last)


def wan(model):
    return renamed(
        model.state_dict(),
        (
            r"condition_embedder\.(time|text)_embedder\.linear_(\d)",
            lambda m: f"{m[1]}_embedding.{2 * int(m[2]) - 2}",
        ),
        (r"condition_embedder\.time_proj", "time_projection.1"),
        ("attn1", "self_attn"),
        ("attn2", "cross_attn"),
        (r"to_out\.0", "o"),
        (r"\.to_(.)\.", r".\1."),
        (r"^scale_shift_table", "head.modulation"),
        ("scale_shift_table", "modulation"),
        ("^proj_out", "head.head"),
        (r"ffn\.net\.(\d)(\.proj)?", r"ffn.\1"),
        ("norm2", "norm3"),
    )


def z_image(model):
    tensors = renamed(
        model.state_dict(),
        (r"all_(\w+)\.2-1", r"\1"),
        (r"to_out\.0", "out"),
        (r"norm_(q|k)", r"\1_norm"),
    )
    return fused(tensors, QKV, ".qkv.")


def ltx_video(model):
    rules = ("^proj_in", "patchify_proj"), ("^time_embed", "adaln_single"), (r"norm_(q|k)", r"\1_norm")
    return renamed(model.state_dict(), *rules)


def hunyuan_video(model):
    tensors = renamed(
        model.state_dict(),
        (r"^single_transformer_blocks(\.\d+)\.attn\.to_(.)", r"single_blocks\1.part_\2"),
        (r"^single_transformer_blocks(\.\d+)\.attn\.norm_(.)", r"single_blocks\1.\2_norm"),
        (r"^single_transformer_blocks(\.\d+)\.norm\.linear", r"single_blocks\1.modulation.linear"),
        (r"^single_transformer_blocks(\.\d+)\.proj_out", r"single_blocks\1.linear2"),
        (r"^single_transformer_blocks", "single_blocks"),
        (r"^context_embedder\.time_text_embed\.timestep_embedder\.linear_1", "txt_in.t_embedder.mlp.0"),
        (r"^context_embedder\.time_text_embed\.timestep_embedder\.linear_2", "txt_in.t_embedder.mlp.2"),
        (r"^context_embedder\.time_text_embed\.text_embedder", "txt_in.c_embedder"),
        (r"^context_embedder\.proj_in", "txt_in.input_embedder"),
        (r"^context_embedder\.token_refiner\.refiner_blocks", "txt_in.individual_token_refiner.blocks"),
        (r"^(txt_in.*)\.attn\.", r"\1.self_attn."),
        (r"^(txt_in.*)\.norm_out\.linear", r"\1.adaLN_modulation.1"),
        (r"^(txt_in.*)\.ff\.", r"\1.mlp."),
        (r"^transformer_blocks", "double_blocks"),
        (r"\.attn\.norm_added_(.)", r".txt_attn_\1_norm"),
        (r"\.attn\.norm_(.)", r".img_attn_\1_norm"),
        (r"\.attn\.add_(.)_proj", r".txt_attn.to_\1"),
        (r"\.attn\.to_add_out", ".txt_attn_proj"),
        (r"\.attn\.", ".img_attn."),
        (r"\.to_out\.0", "_proj"),
        (r"norm1\.linear", "img_mod.linear"),
        (r"norm1_context\.linear", "txt_mod.linear"),
        (r"\.ff\.", ".img_mlp."),
        (r"\.ff_context\.", ".txt_mlp."),
        (r"net\.0\.proj", "fc1"),
        (r"net\.2", "fc2"),
        ("^x_embedder", "img_in"),
        (r"^time_text_embed\.timestep_embedder\.linear_(\d)", lambda m: f"time_in.mlp.{2 * int(m[1]) - 2}"),
        (
            r"^time_text_embed\.guidance_embedder\.linear_(\d)",
            lambda m: f"guidance_in.mlp.{2 * int(m[1]) - 2}",
        ),
        (r"^time_text_embed\.text_embedder\.linear_1", "vector_in.in_layer"),
        (r"^time_text_embed\.text_embedder\.linear_2", "vector_in.out_layer"),
        ("^proj_out", "final_layer.linear"),
        (r"^norm_out\.linear", "final_layer.adaLN_modulation.1"),
    )
    fused(tensors, (".part_q.", ".part_k.", ".part_v.", ".proj_mlp."), ".linear1.")
    return swapped(fused(tensors, QKV, "_qkv."), "final_layer.adaLN")


def minimax_h3(model):
    tensors = renamed(
        model.state_dict(),
        ("^transformer_blocks|refiner_blocks", "blocks"),
        ("^proj_in", "video_patch_proj"),
        ("^audio_proj_in", "audio_patch_proj"),
        ("^context_embedder", "condition_proj"),
        (r"^time_embedder\.linear_1", "time_embedder.proj_in"),
        (r"^time_embedder\.linear_2", "time_embedder.proj_out"),
        (r"^norm_out\.norm", "final_layer.norm"),
        (r"^norm_out\.linear", "final_layer.adaln_proj.linear"),
        ("^proj_out", "final_layer.video_out"),
        ("^audio_proj_out", "final_layer.audio_out"),
        (r"norm_(q|k)", r"\1_norm"),
        (r"to_out\.0", "out_proj"),
        (r"ff\.net\.0\.proj", "mlp.fc1"),
        (r"ff\.net\.2", "mlp.fc2"),
    )
    return swapped(fused(tensors, QKV, ".qkv_proj."), *(key for key in tensors if ".fc1." in key))


def flux3(model):
    return renamed(
        model.state_dict(),
        ("^mode_blocks", "content_mode_blocks"),
        ("^single_transformer_blocks", "single_blocks"),
        (r"attn\.to_(q|k|v)\.", r"\1_proj."),
        (r"attn\.to_out\.0", "attn_out"),
        (r"ff\.linear_(in|out)", r"mlp_\1"),
    )


def cosmos(model):
    modulated = {"1": "self_attn", "2": "cross_attn", "3": "mlp"}
    return renamed(
        model.state_dict(),
        ("^transformer_blocks", "blocks"),
        (r"norm(\d)\.linear_(\d)", lambda m: f"adaln_modulation_{modulated[m[1]]}.{m[2]}"),
        (r"attn(\d)", lambda m: modulated[m[1]]),
        (r"to_out\.0", "output_proj"),
        (r"to_(q|k|v)\.", r"\1_proj."),
        (r"ff\.net\.0\.proj", "mlp.layer1"),
        (r"ff\.net\.2", "mlp.layer2"),
        (r"^norm_out\.linear_(\d)", r"final_layer.adaln_modulation.\1"),
        ("^proj_out", "final_layer.linear"),
        (r"^time_embed\.t_embedder", "t_embedder.1"),
        (r"^patch_embed\.proj", "x_embedder.proj.1"),
    )


def krea2(model):
    return renamed(
        model.state_dict(),
        ("^transformer_blocks", "blocks"),
        ("^text_fusion", "txtfusion"),
        (r"to_out\.0", "wo"),
        ("to_gate", "gate"),
        (r"to_(q|k|v)\.", r"w\1."),
        (r"\.ff\.", ".mlp."),
        ("^img_in", "first"),
        (r"^final_layer\.linear", "last.linear"),
        (r"^time_embed\.linear_(\d)", lambda m: f"tmlp.{2 * int(m[1]) - 2}"),
        ("^time_mod_proj", "tproj.1"),
        (r"^txt_in\.linear_(\d)", lambda m: f"txtmlp.{2 * int(m[1]) - 1}"),
    )


def ideogram4(model):
    return fused(renamed(model.state_dict(), (r"to_out\.0", "o")), QKV, ".qkv.")


WRITERS = {
    "MiniMaxH3Transformer3DModel": minimax_h3,
    "Flux3Transformer2DModel": flux3,
    "CosmosTransformer3DModel": cosmos,
    "Krea2Transformer2DModel": krea2,
    "Ideogram4Transformer2DModel": ideogram4,
    "FluxTransformer2DModel": flux,
    "Flux2Transformer2DModel": single_files.original_flux2,
    "SD3Transformer2DModel": sd3,
    "WanTransformer3DModel": wan,
    "ZImageTransformer2DModel": z_image,
    "LTXVideoTransformer3DModel": ltx_video,
    "HunyuanVideoTransformer3DModel": hunyuan_video,
    "UNet2DConditionModel": lambda model: single_files.original_unet(model),
}


def original(model):
    """The model's checkpoint. A family with no layout of its own keeps diffusers' names."""
    return WRITERS.get(type(model).__name__, lambda model: renamed(model.state_dict()))(model)


def load_original(model, checkpoint):
    """Load a checkpoint in the original layout as `from_single_file` does."""
    name, split = type(model).__name__, torch.split
    if name in WRITERS:

        def at_this_width(tensor, sizes, dim):
            """The converters of FLUX.1 and HunyuanVideo assume their published width."""
            width = len(tensor) // 7
            return split(tensor, (width, width, width, 4 * width), dim)

        prefix = single_files.COMFY if name == "UNet2DConditionModel" else ""
        with mock.patch("torch.split", at_this_width):
            checkpoint = SINGLE_FILE_LOADABLE_CLASSES[name]["checkpoint_mapping_fn"](
                checkpoint=single_files.prefixed(prefix, checkpoint), config=model.config
            )
    model.load_state_dict(checkpoint)
