/*
 * An RBD image as it is open on one connection. These functions are for a helper thread: each may
 * wait for as long as the cluster is down.
 */
#pragma once

#include "connection.h"

#define LOCK_OWNER_SIZE 128

struct handle {
	/* Set before it is opened. */
	struct connection *connection;
	const char *pool_name, *rbd_name;
	bool read_only;
	void (*changed)(void *arg); /* on one of librbd's threads, perhaps for a resize */
	void *arg;

	rados_ioctx_t pool;
	rbd_image_t image;
	rbd_image_info_t info;
	uint64_t watch;
	bool watching;
	char lock_owner[LOCK_OWNER_SIZE]; /* our address in Ceph while we have the lock, or empty */
};

/* handle.c */

int handle_open(struct handle *handle, struct error *err); /* close it after a failure too */
void handle_close(struct handle *handle);
int handle_stat(struct handle *handle, struct error *err);
int handle_grow(struct handle *handle, uint64_t size, struct error *err);

/* Returns `rc`, with a message such as "cannot open RBD image a/b: ...". */
int handle_failed(const struct handle *handle, const char *action, int rc, struct error *err);

/* lock.c. An image without the feature has no lock, and anybody may write to it. */

/* -EBUSY, with the holder's name, where another writer has it. */
int handle_lock(struct handle *handle, struct error *err);
int handle_unlock(struct handle *handle, struct error *err);

/* Takes it from an earlier self. -ESTALE where anybody else can have written in between. */
int handle_take_back_lock(struct handle *handle, const char *old_owner, struct error *err);

/* Follows that. It waits 5 s for any client that has died with the image open; requests need not.
 */
int handle_sign_lock(const struct handle *handle, struct error *err);

/*
 * For as long as the descriptor is open, this host's daemons leave that owner's lock to us, even
 * once the owner has ended. It does not block, and gives -1 on failure.
 */
int handle_announce_heir(const struct handle *handle, const char *owner);
