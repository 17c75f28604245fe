import pytest

from moorage_kit.gpus import parse_nvidia_smi


@pytest.mark.parametrize(
    ("reported", "name", "memory_gb", "capability"),
    [
        ("NVIDIA H100 80GB HBM3, 81559, 9.0", "H100", 80, (9, 0)),
        ("NVIDIA H100 PCIe, 81559, 9.0", "H100", 80, (9, 0)),
        ("NVIDIA H200, 143771, 9.0", "H200", 141, (9, 0)),
        ("NVIDIA A100-SXM4-40GB, 40960, 8.0", "A100", 40, (8, 0)),
        ("NVIDIA A100-SXM4-80GB, 81920, 8.0", "A100", 80, (8, 0)),
        ("NVIDIA A100 80GB PCIe, 81920, 8.0", "A100", 80, (8, 0)),
        ("Tesla T4, 15360, 7.5", "T4", 16, (7, 5)),
        ("Tesla V100-SXM2-16GB, 16384, 7.0", "V100", 16, (7, 0)),
        ("NVIDIA L40S, 46068, 8.9", "L40S", 48, (8, 9)),
        ("NVIDIA GeForce RTX 4090, 24564, 8.9", "RTX4090", 24, (8, 9)),
        ("NVIDIA RTX A6000, 49140, 8.6", "A6000", 48, (8, 6)),
        ("NVIDIA A10G, 22888, 8.6", "A10G", 24, (8, 6)),
        ("NVIDIA A10G, 23028, 8.6", "A10G", 24, (8, 6)),
        ("NVIDIA GB10, [N/A], 12.1", "GB10", 0, (12, 1)),
    ],
)
def test_a_gpu_gets_the_name_and_size_that_users_write(reported, name, memory_gb, capability):
    (gpu,) = parse_nvidia_smi(f"3, {reported}\n")
    assert (gpu.vendor, gpu.index, gpu.name, gpu.memory_gb) == ("nvidia", 3, name, memory_gb)
    assert (gpu.compute_capability.major, gpu.compute_capability.minor) == capability


def test_an_unknown_capability_is_left_unset():
    (gpu,) = parse_nvidia_smi("0, Tesla T4, 15360, [N/A]")
    assert not gpu.HasField("compute_capability")


@pytest.mark.parametrize("output", ["No devices were found", "index, name, memory, capability"])
def test_other_output_is_not_taken_for_gpus(output):
    with pytest.raises(ValueError, match=r"unpack|invalid literal"):
        parse_nvidia_smi(output)
