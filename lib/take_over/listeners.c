/* Listening sockets pass as they are, so a peer that connects meanwhile waits in the backlog. */
#include "internal.h"

#include <limits.h>
#include <string.h>

#define KIND "listening sockets"

static int save(struct take_over_part *part, json_t *state, struct error *err)
{
	json_t *all = json_array();

	(void)part, (void)err;
	json_object_set_new(state, "all", all);
	for (const struct listener *each = NULL; (each = listener_next(each));) {
		struct listener_socket socket = listener_socket(each);

		json_array_append_new(
			all,
			json_pack("{so so sI sI}", "name",
				  take_over_give_bytes(socket.name, strlen(socket.name)), "fd",
				  take_over_give_fd(socket.fd), "device", (json_int_t)socket.device,
				  "inode", (json_int_t)socket.inode));
	}
	return 0;
}

void listeners_inherit(void)
{
	const json_t *saved;
	size_t i, size;

	listeners_set_accepting(false);
	json_array_foreach(json_object_get(take_over_inherited(KIND, ""), "all"), i, saved) {
		const char *bytes = take_over_bytes(json_object_get(saved, "name"), &size);
		AUTO_FREE char *name = string_printf("%.*s", (int)MIN(size, PATH_MAX), bytes ?: "");

		listener_bequeath((struct listener_socket){
			.name = name,
			.fd = take_over_fd(json_object_get(saved, "fd")),
			.device = json_integer_value(json_object_get(saved, "device")),
			.inode = json_integer_value(json_object_get(saved, "inode")),
		});
	}
}

static int hold_wait(struct take_over_part *part, struct error *err)
{
	(void)part, (void)err;
	listeners_set_accepting(false);
	fiber_yield_wait(); /* the fiber of one that has just been accepted makes itself known */
	return 0;
}

static void add_peer(pid_t peer, void *peers)
{
	const json_t *known;
	size_t i;

	json_array_foreach(peers, i, known)
		if (json_integer_value(known) == peer)
			return;
	json_array_append_new(peers, json_integer(peer));
}

static int save_own_peers(struct take_over_part *part, json_t *state, struct error *err)
{
	json_t *peers = json_array();

	(void)part, (void)err;
	listeners_list_own_peers(add_peer, peers);
	json_object_set_new(state, "own_peers", peers);
	return 0;
}

/* Every connection has been adopted by now. */
static int adopt_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	const char *name = listener_unclaimed();
	const json_t *peer;
	size_t i;

	(void)part;
	json_array_foreach(json_object_get(state, "own_peers"), i, peer)
		listeners_adopt_own_peer((pid_t)json_integer_value(peer));
	if (!name)
		return 0;
	return error_set(err, -EINVAL,
			 "nothing here would listen on %s; give the running daemon's flags", name);
}

static void accept_wait(struct take_over_part *part)
{
	(void)part;
	listeners_set_accepting(true);
}

TAKE_OVER_PART(listeners, .kind = KIND, .rank = TAKE_OVER_DAEMON, .objects.save = save,
	       .connections = {.hold_wait = hold_wait,
			       .save = save_own_peers,
			       .adopt_wait = adopt_wait},
	       .resume_wait = accept_wait, .serve_wait = accept_wait)
