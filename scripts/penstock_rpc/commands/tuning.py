"""Methods that only tune SPDK. Scripts call them, so they succeed; the daemon logs a notice."""

from penstock_rpc.table import IgnoredCommand

METHODS = """
    accel_assign_opc accel_set_driver accel_set_options
    dsa_scan_accel_module iaa_scan_accel_module ioat_scan_accel_module
    bdev_iscsi_set_options iscsi_set_options
    framework_disable_cpumask_locks framework_enable_cpumask_locks
    framework_set_scheduler scheduler_set_options
    fsdev_set_opts iobuf_set_options keyring_linux_set_options log_enable_timestamps
    sock_impl_set_options sock_set_default_impl
"""

COMMANDS = [IgnoredCommand(name) for name in METHODS.split()]
