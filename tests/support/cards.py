"""Stand-ins for what torch reports of NVIDIA's cards, by the figures of their data sheets."""

from types import SimpleNamespace


def card(major, minor, processors, l2_mib, shared_kib, threads):
    return SimpleNamespace(
        major=major,
        minor=minor,
        multi_processor_count=processors,
        L2_cache_size=l2_mib << 20,
        shared_memory_per_block_optin=shared_kib << 10,
        max_threads_per_multi_processor=threads,
    )


CARDS = {
    "sm_75": card(7, 5, 40, 4, 64, 1024),  # T4
    "sm_80": card(8, 0, 108, 40, 163, 2048),  # A100
    "sm_86": card(8, 6, 82, 6, 99, 1536),  # GeForce RTX 3090
    "sm_89": card(8, 9, 58, 48, 99, 1536),  # L4
    "sm_90": card(9, 0, 132, 50, 227, 2048),  # H100
    "sm_120": card(12, 0, 170, 96, 99, 1536),  # GeForce RTX 5090
}
