/* Linux's side of /dev/nbdN. Every function that takes a `struct kernel_device` can block. */
#pragma once

#include <penstock/util.h>
#include <sys/types.h>

struct kernel_device {
	const char *path;
	int fd;		  /* of the device, or -1 */
	int socket;	  /* the kernel's end of the connection */
	int keeper_fd;	  /* readable once its keeper has ended; or -1 */
	pid_t keeper_pid; /* 0 unless it is our child */
	uint64_t size;
	uint32_t block_size;
	uint16_t flags; /* the transmission flags */
	struct error *err;
};

/* 0 for an NBD device that nobody has attached; -EBUSY for one that is not free. */
int kernel_device_check_free(const char *path, struct error *err);

/* Whether its keeper has got as far as taking requests. This one does not block. */
bool kernel_device_is_ready(const struct kernel_device *device);

/* These suit blocking_call_wait(), and are in the order of a device's life. */
int kernel_device_open(void *device);
int kernel_device_start_keeper(void *device);
int kernel_device_reap_keeper(void *device); /* returns the status with which it has ended */
int kernel_device_sync(void *device);
int kernel_device_disconnect(void *device);
int kernel_device_close(void *device);

/* -EBUSY where the device at `path`, or a partition of it, is mounted or held like that. */
int kernel_device_check_unused(void *path);
