/*
 * Ceph's exclusive lock, held so that librbd does not pass it to whoever else writes.
 *
 * Ceph knows a holder only by its connection, and takes it for alive for 30 s after that has gone.
 * So each holder leaves a note in the image's metadata. With it we can name the holder, break at
 * once the lock of a daemon that has died on this host, and tell whether another has had the lock.
 * Breaking a lock blocklists its holder, so none of its writes can land afterwards.
 */
#include "handle.h"

#include <penstock/claimant.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#define NOTE_KEY "penstock_lock_holder"
#define NOTE_SIZE 1024
#define NOTE_FORMAT "{ss ss ss sI sI si}"

/* Leaves `owner` empty where nobody has the lock. */
static int read_owner(const struct handle *handle, char owner[LOCK_OWNER_SIZE], struct error *err)
{
	rbd_lock_mode_t mode;
	char *address = NULL;
	size_t count = 1;
	int rc = ceph.rbd_lock_get_owners(handle->image, &mode, &address, &count);

	*owner = '\0';
	if (rc)
		return rc == -ENOENT ? 0 : handle_failed(handle, "find who has", rc, err);
	if (count)
		snprintf(owner, LOCK_OWNER_SIZE, "%s", address);
	ceph.rbd_lock_get_owners_cleanup(&address, count);
	return 0;
}

int handle_sign_lock(const struct handle *handle, struct error *err)
{
	struct claimant self;
	char boot_id[UUID_STR_LEN];

	claimant_identify_self(&self);
	uuid_unparse_lower(self.boot_id, boot_id);

	json_auto_t *host = json_string(self.host_name);
	json_auto_t *note = json_pack(NOTE_FORMAT, "owner", handle->lock_owner, "host",
				      json_string_value(host) ?: "", "boot_id", boot_id,
				      "pid_namespace", (json_int_t)self.pid_namespace, "start_time",
				      (json_int_t)self.start_time, "pid", (int)self.pid);
	AUTO_FREE char *text = json_dumps(note, JSON_COMPACT);
	int rc = text ? ceph.rbd_metadata_set(handle->image, NOTE_KEY, text) : -ENOMEM;

	return rc ? handle_failed(handle, "sign the lock of", rc, err) : 0;
}

/* False unless the note was left by `owner`. */
static bool read_note(const struct handle *handle, const char *owner, struct claimant *holder)
{
	char text[NOTE_SIZE];
	size_t size = sizeof(text);
	const char *signer, *host, *boot_id;
	json_int_t pid_namespace, start_time;
	int pid;

	if (ceph.rbd_metadata_get(handle->image, NOTE_KEY, text, &size))
		return false;

	json_auto_t *note = json_loads(text, 0, NULL);

	if (json_unpack(note, NOTE_FORMAT, "owner", &signer, "host", &host, "boot_id", &boot_id,
			"pid_namespace", &pid_namespace, "start_time", &start_time, "pid", &pid) ||
	    strcmp(signer, owner) != 0)
		return false;
	*holder = (struct claimant){
		.pid_namespace = pid_namespace, .start_time = start_time, .pid = pid};
	snprintf(holder->host_name, sizeof(holder->host_name), "%s", host);
	return !uuid_parse(boot_id, holder->boot_id);
}

/* The name of an abstract socket, since that ends with its process. */
int handle_announce_heir(const struct handle *handle, const char *owner)
{
	struct sockaddr_un name = {.sun_family = AF_UNIX};
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

	snprintf(name.sun_path + 1, sizeof(name.sun_path) - 1, "penstock-heir-%.24s-%.66s",
		 handle->info.block_name_prefix, owner);
	if (fd >= 0 && bind(fd, (struct sockaddr *)&name, sizeof(name)))
		close_fd(&fd);
	return fd;
}

static bool has_heir(const struct handle *handle, const char *owner)
{
	int fd = handle_announce_heir(handle, owner);
	bool is_taken = fd < 0;

	close_fd(&fd);
	return is_taken;
}

static bool has_died_here(const struct handle *handle, const char *owner)
{
	struct claimant holder, self;

	claimant_identify_self(&self);
	return read_note(handle, owner, &holder) &&
	       claimant_presence(&holder, &self) == PRESENCE_GONE;
}

static int name_holder(const struct handle *handle, struct error *err)
{
	char owner[LOCK_OWNER_SIZE];
	struct claimant holder;

	if (read_owner(handle, owner, err))
		return err->code;

	AUTO_FREE char *who =
		read_note(handle, owner, &holder)
			? string_printf("process %u on host '%s'", holder.pid, holder.host_name)
			: string_printf("Ceph's client %s", owner);

	return error_set(err, -EBUSY, "RBD image %s/%s is locked by %s; stop that writer first",
			 handle->pool_name, handle->rbd_name, who);
}

/* This waits out a holder that does not answer, and breaks its lock. One that answers may refuse.
 */
static int acquire(struct handle *handle, struct error *err)
{
	int rc = ceph.rbd_lock_acquire(handle->image, RBD_LOCK_MODE_EXCLUSIVE);

	if (rc == -EROFS || rc == -EBUSY)
		return name_holder(handle, err);
	return rc ? handle_failed(handle, "lock", rc, err)
		  : read_owner(handle, handle->lock_owner, err);
}

static int keep_unless_failed(struct handle *handle, int rc)
{
	if (rc)
		handle_unlock(handle, NULL);
	return rc;
}

int handle_lock(struct handle *handle, struct error *err)
{
	char owner[LOCK_OWNER_SIZE];
	uint64_t features = 0;
	int rc = ceph.rbd_get_features(handle->image, &features);

	if (rc)
		return handle_failed(handle, "read the features of", rc, err);
	if (!(features & RBD_FEATURE_EXCLUSIVE_LOCK))
		return 0;
	if (read_owner(handle, owner, err))
		return err->code;
	if (*owner && has_heir(handle, owner))
		return name_holder(handle, err);
	/* This breaks that owner's lock alone. If it fails, acquiring finds out why. */
	if (*owner && has_died_here(handle, owner))
		ceph.rbd_lock_break(handle->image, RBD_LOCK_MODE_EXCLUSIVE, owner);
	return keep_unless_failed(handle, acquire(handle, err) ?: handle_sign_lock(handle, err));
}

int handle_unlock(struct handle *handle, struct error *err)
{
	int is_owner = 0;

	*handle->lock_owner = '\0';
	if (ceph.rbd_is_exclusive_lock_owner(handle->image, &is_owner) || !is_owner)
		return 0;

	int rc = ceph.rbd_lock_release(handle->image);

	return rc ? handle_failed(handle, "unlock", rc, err) : 0;
}

static int superseded(const struct handle *handle, struct error *err)
{
	return error_set(err, -ESTALE, "another writer may have had RBD image %s/%s meanwhile",
			 handle->pool_name, handle->rbd_name);
}

int handle_take_back_lock(struct handle *handle, const char *old_owner, struct error *err)
{
	char owner[LOCK_OWNER_SIZE];
	struct claimant holder;

	if (!*old_owner)
		return superseded(handle, err);
	if (read_owner(handle, owner, err))
		return err->code;
	if (strcmp(owner, old_owner) != 0)
		return superseded(handle, err);

	int rc = ceph.rbd_lock_break(handle->image, RBD_LOCK_MODE_EXCLUSIVE, owner);

	if (rc)
		return handle_failed(handle, "break our own lock on", rc, err);
	rc = acquire(handle, err);
	/* The lock was free for a moment, and a daemon that had it then has changed the note. */
	if (rc == -EBUSY || (!rc && !read_note(handle, owner, &holder)))
		rc = superseded(handle, err);
	return keep_unless_failed(handle, rc);
}
