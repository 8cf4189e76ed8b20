/* Methods that tune parts of SPDK which Penstock does without, and that users' scripts call. */
#include <penstock/rpc.h>

/* Pools: ours need no sizes. */
RPC_IGNORED_METHOD(accel_set_options, RPC_STARTUP);
RPC_IGNORED_METHOD(fsdev_set_opts, RPC_ANYTIME);
RPC_IGNORED_METHOD(iobuf_set_options, RPC_STARTUP);

/* Which engine copies and checksums. */
RPC_IGNORED_METHOD(accel_assign_opc, RPC_STARTUP);
RPC_IGNORED_METHOD(accel_set_driver, RPC_STARTUP);
RPC_IGNORED_METHOD(dsa_scan_accel_module, RPC_STARTUP);
RPC_IGNORED_METHOD(iaa_scan_accel_module, RPC_STARTUP);
RPC_IGNORED_METHOD(ioat_scan_accel_module, RPC_STARTUP);

/* Options of features that we lack, which SPDK saves even where they are not in use. */
RPC_IGNORED_METHOD(bdev_iscsi_set_options, RPC_ANYTIME);
RPC_IGNORED_METHOD(iscsi_set_options, RPC_STARTUP);
RPC_IGNORED_METHOD(keyring_linux_set_options, RPC_STARTUP);
RPC_IGNORED_METHOD(sock_impl_set_options, RPC_STARTUP);
RPC_IGNORED_METHOD(sock_set_default_impl, RPC_STARTUP);

/* Scheduling: a reactor with nothing to do sleeps by itself. */
RPC_IGNORED_METHOD(framework_disable_cpumask_locks, RPC_ANYTIME);
RPC_IGNORED_METHOD(framework_enable_cpumask_locks, RPC_ANYTIME);
RPC_IGNORED_METHOD(framework_set_scheduler, RPC_ANYTIME);
RPC_IGNORED_METHOD(scheduler_set_options, RPC_STARTUP);

RPC_IGNORED_METHOD(log_enable_timestamps, RPC_ANYTIME);
