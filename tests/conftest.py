import gc
import logging
import os
import signal
from functools import cache

import pytest

pytest_plugins = ["tests.plugins.sampling", "tests.plugins.scheduling", "tests.plugins.shared_processes"]

# Helpers assert too, and their failures should show the values.
pytest.register_assert_rewrite(
    "tests.cli", "tests.cluster", "tests.gateway", "tests.operator", "tests.worker"
)

# The worker sets these for its ranks. Tests that run the engine in their own process need the same.
os.environ |= {"USE_HUB_KERNELS": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}


def pytest_addoption(parser):
    parser.addoption("--accelerator", default="emulated", help="The platform for the engine's tests.")
    parser.addoption(
        "--write-model-table", action="store_true", help="Rewrite docs/models.md from the zoo's run."
    )


def pytest_configure():
    """Give SIGINT its usual effect, here and in every program that a test starts.

    A shell starts a background job with SIGINT ignored, and programs inherit that. They inherit no handler.
    """
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from scanning all that the imports create, as a rank does."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _freeze_later_imports():
    """Libraries import most of their models on first use, so each module adds to what is never freed."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _undo_a_programs_logging():
    """A program that runs in this process logs to the stream of its test, which is closed afterwards."""
    root, factory = logging.getLogger(), logging.getLogRecordFactory()
    before = list(root.handlers)
    yield
    logging.setLogRecordFactory(factory)
    root.handlers = [
        each for each in root.handlers if each in before or type(each) is not logging.StreamHandler
    ]


def pytest_itemcollected(item):
    if "accelerator" in item.fixturenames:
        item.add_marker(pytest.mark.device)


@pytest.fixture(scope="session")
def accelerator(request):
    return request.config.getoption("--accelerator")


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a family of either zoo, or of a builder's pipeline. Copy it before changing it."""
    from tests import modular_zoo, zoo

    @cache
    def folder(family):
        named = isinstance(family, str)
        path = tmp_path_factory.mktemp("zoo") / (family if named else "model")
        if isinstance(modular := modular_zoo.FAMILIES.get(family, family), modular_zoo.Family):
            modular_zoo.save(modular, path)
        else:
            build = zoo.FAMILIES[family].build if named else family
            zoo.make(build, keep=("safety_checker",)).save_pretrained(path)
        return path

    return folder


@pytest.fixture(scope="module")
def image_worker(tmp_path_factory):
    from tests.worker import small_workers

    yield from small_workers.for_images(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def video_worker(tmp_path_factory, saved):
    from tests.worker import small_workers

    yield from small_workers.for_video(tmp_path_factory.mktemp("video"), saved("wan21"))
