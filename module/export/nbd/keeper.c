/*
 * A device's keeper: a process that waits in NBD_DO_IT, and has nothing but the device.
 *
 * The device lasts as long as that call, which a thread of ours could not carry through a
 * take-over. The call returns when the last daemon's end of the connection has closed, however that
 * came about, and the keeper then fails the requests that are left. A device that is set up by
 * netlink needs no such call, but after a kill nobody would fail its requests, and their writers
 * would hang for good.
 *
 * It is this program again, so that it keeps none of a daemon's memory and has its capabilities.
 */
#include "kernel.h"

#include <fcntl.h>
#include <linux/nbd.h>
#include <spawn.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define NAME "penstock-nbd"

/* The device is its input. Its output is a pipe, for its status. */
static __attribute__((constructor(101))) void keep_if_asked(int argc, char **argv)
{
	if (argc != 3 || strcmp(argv[0], NAME) != 0 || strcmp(argv[1], "keeps") != 0)
		return;
	prctl(PR_SET_NAME, NAME);

	int status = ioctl(STDIN_FILENO, NBD_DO_IT, 0) ? -errno : 0;

	ioctl(STDIN_FILENO, NBD_CLEAR_SOCK, 0);
	close(STDIN_FILENO);
	_exit(write(STDOUT_FILENO, &status, sizeof(status)) != sizeof(status));
}

/* Any signal would end the call, so it blocks all, and leaves our terminal's session. */
static int spawn(struct kernel_device *device, int output)
{
	char *argv[] = {NAME, "keeps", (char *)device->path, NULL};
	posix_spawn_file_actions_t files;
	posix_spawnattr_t attributes;
	sigset_t all;

	sigfillset(&all);
	posix_spawnattr_init(&attributes);
	posix_spawn_file_actions_init(&files);

	int rc = posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK)
			 ?: posix_spawnattr_setsigmask(&attributes, &all)
			 ?: posix_spawn_file_actions_adddup2(&files, device->fd, STDIN_FILENO)
			 ?: posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO)
			 ?: posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO)
			 ?: posix_spawn(&device->keeper_pid, "/proc/self/exe", &files, &attributes,
					argv, environ);

	posix_spawn_file_actions_destroy(&files);
	posix_spawnattr_destroy(&attributes);
	return -rc;
}

int kernel_device_start_keeper(void *arg)
{
	struct kernel_device *device = arg;
	int ends[2];

	if (pipe2(ends, O_CLOEXEC))
		return -errno;

	int rc = spawn(device, ends[1]);

	close(ends[1]);
	if (rc)
		close(ends[0]);
	else
		device->keeper_fd = ends[0];
	return rc;
}

int kernel_device_reap_keeper(void *arg)
{
	struct kernel_device *device = arg;
	int status;

	if (read(device->keeper_fd, &status, sizeof(status)) != sizeof(status))
		status = -ECHILD;
	if (device->keeper_pid)
		waitpid(device->keeper_pid, NULL, 0);
	return status;
}
