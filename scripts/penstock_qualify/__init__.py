"""Qualifies an NVMe drive: integrity through resets and kills, and speed beside the kernel."""
