"""The modular families that make video without sound."""

from tests import zoo
from tests.modular_zoo import parts
from tests.modular_zoo.family import Family
from tests.zoo import VIDEO


def wan21():
    return parts.own(zoo.wan21())


FAMILIES = {
    "modular-wan21": Family(
        "Wan 2.1", "WanModularPipeline", wan21, {"text2video": VIDEO}, output="videos", everyday=True
    ),
}
