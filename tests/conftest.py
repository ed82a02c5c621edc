import os
from collections import defaultdict
from functools import cache
from itertools import count

import pytest

# The worker sets these for its ranks. Tests that run the engine in their own process need the same.
os.environ |= {"USE_HUB_KERNELS": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}

# `make test-fast` leaves these out. They start many processes or pipelines, or compile.
SLOW_MODULES = {
    "test_auto_offload",
    "test_bucket",
    "test_budget",
    "test_caches",
    "test_combinations",
    "test_compile",
    "test_composition",
    "test_concurrent_requests",
    "test_edit_sizes",
    "test_entry_points",
    "test_families_served",
    "test_generate",
    "test_gpu_check",
    "test_hub",
    "test_imports",
    "test_inputs",
    "test_job_stores",
    "test_lora_stacks",
    "test_loras",
    "test_openapi",
    "test_packaging",
    "test_photo_edits",
    "test_prequantized",
    "test_production",
    "test_ranks",
    "test_real_devices",
    "test_rehearsal",
    "test_remote_files",
    "test_single_files",
    "test_start_time",
    "test_store",
    "test_strict_device",
    "test_supervision",
    "test_unusual_images",
    "test_unusual_pipelines",
    "test_unusual_videos",
    "test_warmup",
    "test_zoo",
}
CASE_NUMBERS = defaultdict(count)


def pytest_addoption(parser):
    parser.addoption("--accelerator", default="emulated", help="The platform for the engine's tests.")
    parser.addoption(
        "--write-model-table", action="store_true", help="Rewrite docs/models.md from the zoo's run."
    )


@pytest.fixture(scope="session")
def accelerator(request):
    return request.config.getoption("--accelerator")


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a family of the zoo, or of a builder's pipeline. Copy it before changing it."""
    from tests import zoo

    @cache
    def folder(family):
        named = isinstance(family, str)
        path = tmp_path_factory.mktemp("zoo") / (family if named else "model")
        build = zoo.FAMILIES[family].build if named else family
        zoo.make(build, keep=("safety_checker",)).save_pretrained(path)
        return path

    return folder


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "accelerator" in item.fixturenames:
            item.add_marker(pytest.mark.device)
        if item.path.stem in SLOW_MODULES:
            item.add_marker(pytest.mark.slow)


def pytest_itemcollected(item):
    """Mark the cases that are not in their test's sample as exhaustive."""
    if not (sample := item.get_closest_marker("sample")):
        return
    number = next(CASE_NUMBERS[item.parent, item.originalname])
    if item.callspec.id not in sample.args if sample.args else number % sample.kwargs["every"]:
        item.add_marker(pytest.mark.exhaustive)
