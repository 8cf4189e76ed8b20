/* Room for the most descriptors that Linux passes in one message on a UNIX socket. */
#pragma once

#include <sys/socket.h>

#define SOCKET_MAX_FDS 253

union socket_rights {
	struct cmsghdr header;
	char space[CMSG_SPACE(SOCKET_MAX_FDS * sizeof(int))];
};
