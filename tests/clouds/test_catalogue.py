"""A machine type that the catalogue lacks takes its model from the cloud's words, and never a wrong one."""

import pytest

from gpufleet.adapter.catalogue import Catalogue, MachineType


@pytest.mark.parametrize(
    ("cloud", "words", "vendor", "model"),
    [
        ("oci", "NVIDIA® H100", "NVIDIA", "H100"),
        ("oci", "NVIDIA® A100", "NVIDIA", "A100"),
        ("oci", "NVIDIA® A10", "NVIDIA", "A10"),
        ("oci", "NVIDIA GB200", "NVIDIA", "GB200"),
        ("oci", "NVIDIA® Tesla® V100-SXM2-16GB", "NVIDIA", "V100"),
        ("oci", "AMD Instinct™ MI300X", "AMD", "MI300X"),
        ("oci", "AMD Instinct(TM) MI450X", "AMD", "MI450X"),
        ("oci", "NVIDIA® GH200 96GB", "NVIDIA", "GH200"),
        ("oci", "NVIDIA GB200 with B200 GPUs", "NVIDIA", None),
        ("oci", "NVIDIA GPU", "NVIDIA", None),
        ("oci", "N/A", None, None),
        ("gcp", "nvidia-b300-288gb", "NVIDIA", "B300"),
        ("gcp", "nvidia-rtx-pro-6000-96gb", "NVIDIA", "RTX PRO 6000"),
        ("gcp", "nvidia-l40", "NVIDIA", "L40"),
        ("gcp", "tpu-v5-lite-podslice", None, None),
    ],
)
def test_an_unlisted_type_takes_the_described_model(cloud, words, vendor, model):
    expected = {"gpu_vendor": vendor, "gpu_model": model, "gpu_count": 8, "gpu_memory_mib": None}
    assert Catalogue(cloud).gpus("a9-new", 8, words) == expected


def test_the_catalogue_and_the_config_come_before_the_description():
    catalogue = Catalogue("oci", {"BM.GPU.NEW.8": MachineType(gpu_model="H200")})
    assert catalogue.gpus("BM.GPU.GB200.4", 4, "NVIDIA® B200")["gpu_model"] == "GB200"
    assert catalogue.gpus("BM.GPU.NEW.8", 8, "NVIDIA® H100")["gpu_model"] == "H200"
