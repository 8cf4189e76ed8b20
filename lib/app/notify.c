/* The protocol is one datagram, which is not worth a library. */
#include "notify.h"

#include <limits.h>
#include <penstock/log.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

static char *inherited_path;

const char *notify_manager(void)
{
	return inherited_path ?: getenv("NOTIFY_SOCKET");
}

void notify_set_manager(const char *path)
{
	inherited_path = string_copy(path);
}

char *notify_own_group(void)
{
	char line[PATH_MAX];

	read_first_line("/proc/self/cgroup", line, sizeof(line));
	return string_printf("%.*s", (int)strcspn(line, "\n"), line);
}

void notify_service_manager(const char *state)
{
	const char *path = notify_manager();
	struct sockaddr_un address = {.sun_family = AF_UNIX};

	if (!path)
		return;

	size_t length = MIN(strlen(path), sizeof(address.sun_path));
	int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	memcpy(address.sun_path, path, length);
	if (*path == '@') /* in the abstract name space */
		address.sun_path[0] = '\0';
	if (fd < 0 || sendto(fd, state, strlen(state), 0, (struct sockaddr *)&address,
			     offsetof(struct sockaddr_un, sun_path) + length) < 0)
		log_warning("cannot tell the service manager at %s of %s: %m", path, state);
	close_fd(&fd);
}
