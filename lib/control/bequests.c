/* Listening sockets that a predecessor has left, until the listeners that they belong to are
 * opened. */
#include "internal.h"

#include <string.h>

struct bequest {
	struct listener_socket socket;
	struct list link;
};

static struct list bequests = LIST_INIT(bequests);

void listener_bequeath(struct listener_socket socket)
{
	struct bequest *bequest = zalloc(sizeof(*bequest));

	bequest->socket = socket;
	bequest->socket.name = string_copy(socket.name);
	list_append(&bequests, &bequest->link);
}

struct listener_socket bequest_take(const char *name)
{
	struct listener_socket socket = {.fd = -1};
	struct bequest *bequest;

	list_for_each(bequest, &bequests, link) {
		if (strcmp(bequest->socket.name, name))
			continue;
		socket = bequest->socket;
		list_remove(&bequest->link);
		free((char *)socket.name);
		free(bequest);
		break;
	}
	socket.name = NULL;
	return socket;
}

int listener_inherited_fd(const char *name)
{
	return bequest_take(name).fd;
}

const char *listener_unclaimed(void)
{
	const struct bequest *bequest = list_first(&bequests, struct bequest, link);

	return bequest ? bequest->socket.name : NULL;
}
