/*
 * The state file: a configuration that we write after every change, and load at the next start.
 *
 * It holds what the subsystems save and, after that, the calls that are pending: those that failed
 * when it was loaded. So it is never written before it has been loaded whole. It is replaced by a
 * rename, under a lock on a file beside it.
 */
#include "internal.h"

#include <fcntl.h>
#include <libgen.h>
#include <penstock/control.h>
#include <penstock/log.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

/* A killed predecessor holds the lock until the kernel has finished with it. */
#define LOCK_TRIES 500
#define LOCK_RETRY_US 10000

static struct {
	char *path; /* NULL without a state file */
	int lock_fd;
	bool restored;
	char *written; /* the file's text, where we know it */
	struct mutex mutex;
} state = {.lock_fd = -1};

static int take_lock(struct error *err)
{
	AUTO_FREE char *path = string_printf("%s.lock", state.path);

	state.lock_fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	if (state.lock_fd < 0)
		return error_set(err, -errno, "cannot create %s: %m%s", path,
				 errno == ENOENT ? "; create its folder first" : "");
	for (unsigned tries = 1; flock(state.lock_fd, LOCK_EX | LOCK_NB); tries++) {
		if (errno != EWOULDBLOCK)
			return error_set(err, -errno, "cannot lock %s: %m", path);
		if (tries == LOCK_TRIES)
			return error_set(
				err, -EBUSY,
				"another daemon uses it; stop that one, or choose another file");
		usleep(LOCK_RETRY_US);
	}
	return 0;
}

static int read_calls(struct error *err)
{
	json_auto_t *document = NULL;

	if (rpc_config_parse(state.path, &document, err) || pending_add_all(document, err))
		return error_prefix(err, "repair it, or remove it to start afresh");
	return 0;
}

int rpc_state_open(const char *path, bool *exists, struct error *err)
{
	/* A rename would replace a symbolic link, and not the file that it names. */
	state.path = realpath(path, NULL) ?: string_copy(path);

	int rc = take_lock(err);

	*exists = !access(state.path, F_OK) || errno != ENOENT;
	if (!rc && *exists)
		rc = read_calls(err);
	if (rc)
		rpc_state_close();
	return rc ? error_prefix(err, "state file %s", path) : 0;
}

void rpc_state_close(void)
{
	close_fd(&state.lock_fd);
	free(state.path);
	free(state.written);
	state.path = state.written = NULL;
	state.restored = false;
	pending_clear();
}

static int sync_folder(void)
{
	AUTO_FREE char *copy = string_copy(state.path);
	int fd = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	int rc = fd < 0 || fsync(fd) ? -errno : 0;

	close_fd(&fd);
	return rc;
}

/* For its owner only, since a configuration can hold keys. */
static int replace_file(void *text)
{
	AUTO_FREE char *draft = string_printf("%s.new", state.path);

	unlink(draft);

	int fd = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	int rc = fd < 0 || dprintf(fd, "%s\n", (char *)text) < 0 || fsync(fd) ||
				 rename(draft, state.path)
			 ? -errno
			 : 0;

	close_fd(&fd);
	if (rc)
		unlink(draft);
	return rc ?: sync_folder();
}

static char *present_text(void)
{
	json_auto_t *order = rpc_subsystems_describe();
	json_auto_t *document = json_pack("{s[]}", "subsystems");
	json_t *subsystems = json_object_get(document, "subsystems");

	for (size_t i = 0; i < json_array_size(order); i++) {
		json_t *name = json_object_get(json_array_get(order, i), "subsystem");

		json_array_append_new(subsystems,
				      json_pack("{sO so}", "subsystem", name, "config",
						rpc_subsystem_save(json_string_value(name))));
	}
	pending_merge_into(subsystems);
	return json_dumps(document, JSON_INDENT(2));
}

/* With the mutex held. */
static int save_wait(struct error *err)
{
	AUTO_FREE char *text = present_text();

	if (text && state.written && !strcmp(text, state.written))
		return 0;

	int rc = text ? blocking_call_wait(replace_file, text) : -ENOMEM;

	free(state.written);
	state.written = rc ? NULL : string_copy(text);
	return rc ? error_set(err, rc, "cannot write the state file %s: %s", state.path,
			      strerror(-rc))
		  : 0;
}

int rpc_state_restore_wait(const bool *cancel, struct error *err)
{
	struct error failure;

	if (!state.path)
		return 0;
	mutex_lock_wait(&state.mutex);

	int rc = pending_run_wait(cancel);

	state.restored |= !rc && rpc_phase() == RPC_RUNTIME;
	/* Guests are waiting, and a full disk is no reason to keep them from theirs. */
	if (state.restored && !rc && rpc_phase() == RPC_RUNTIME && save_wait(&failure))
		log_error("%s", failure.message);
	mutex_unlock(&state.mutex);
	return rc ? error_set(err, rc, "%s: loading was stopped", state.path) : 0;
}

int state_record_wait(const char *method, json_t *params, int rc, struct error *err)
{
	struct error failure;

	if (!state.path)
		return rc;
	mutex_lock_wait(&state.mutex);
	if (state.restored && pending_note_call(method, params, !rc))
		rc = 0;
	/* After a failure too: another call may have saved what this one had half made. */
	if (state.restored && rpc_phase() == RPC_RUNTIME && save_wait(&failure)) {
		log_error("%s", failure.message);
		rc = rc
			     ?: error_set(err, failure.code,
					  "%s took effect, but a restart would undo it: %s", method,
					  failure.message);
	}
	mutex_unlock(&state.mutex);
	return rc;
}
