/*
 * The configuration: every object that the operator has declared, as the calls that make it again.
 * framework_get_config and the state file both come from here. For the control thread only.
 *
 * An object is in it from config_add() until config_remove(), which is for a deletion alone. One
 * whose disk has gone stays, and waits; see bdev_identity.h. One that cannot exist without its
 * device is suspended, and its calls are then *pending*, as are those of a state file that failed.
 */
#pragma once

#include <jansson.h>
#include <penstock/util.h>

/* A subsystem's calls are made in this order. */
enum config_stage {
	CONFIG_OPTIONS,
	CONFIG_PROVISIONS, /* what must be there before an object comes: a connection, a split */
	CONFIG_OBJECTS,
	CONFIG_GROUPS,
	CONFIG_SETTINGS,
	CONFIG_LAST,
	CONFIG_STAGE_COUNT
};

struct config_object;

struct config_kind {
	const char *name; /* kinds of the same name share a name space */
	const char *subsystem;
	enum config_stage stage;
	/* Appends the calls that make the object again. */
	void (*save)(const struct config_object *object, json_t *calls);
	/* May be NULL. The operator has deleted the object of that name, pending or not. */
	void (*deleted)(const char *name);
	/* Its calls and its parts (take_over.h) are all that a successor needs. Or it refuses. */
	bool hands_over;
};

/* Embedded in the object. All zeros to begin with. */
struct config_object {
	struct config_entry *entry;
};

/*
 * Once the object is sure to stay. It takes the place of a pending one of that kind and name. The
 * name is "" where there is only one of the kind, and NULL where it has none that lasts.
 */
void config_add(struct config_object *object, const struct config_kind *kind, const char *name);

/* These do nothing to an object that is not in the configuration. */
void config_changed(const struct config_object *object);
void config_remove(struct config_object *object);
void config_suspend(struct config_object *object, const char *why);

/* The parameters of the pending call that would make that object, borrowed; or NULL. */
const json_t *config_pending(const struct config_kind *kind, const char *name);
void config_drop_pending(const struct config_kind *kind, const char *name);

/* Whether that pending call is being made at this moment. */
bool config_is_restoring(const struct config_kind *kind, const char *name);

/* For `save`. Takes over the reference to `params`, which may be NULL. */
void config_call(json_t *calls, const char *method, json_t *params);

/*
 * The same, for a call that has not had its effect, unless `why` is NULL. The state file has it,
 * and framework_retry_state lists it. framework_get_config leaves it out and, if it is the object's
 * first, the rest as well.
 */
void config_waiting_call(json_t *calls, const char *method, json_t *params, const char *why);

/* The same, for one that only the state file has. */
void config_state_call(json_t *calls, const char *method, json_t *params);

/*
 * Whether a call that is still to be made gives a guest the right to write the disk that has this
 * name, or this UUID in its identity.
 */
bool config_gives_to_guest(const char *key);

/* Whether a start is still making the state file's calls. */
bool config_is_loading(void);

/* The parameter that ties a saved call to one disk, whatever has that disk's name by then. */
#define CONFIG_IDENTITY "identity"

/*
 * Returns when the state file has every change so far, or with an error: it may then be the old
 * file or the new. Succeeds where there is none to keep, and fails once a stop has begun.
 */
int config_save_wait(struct error *err);

/* The same, but writes it even if nothing has changed, to find out whether that works. */
int config_rewrite_wait(struct error *err);

/* Around several changes, that are to be saved together. No wait in between is for a device. */
void config_hold(void);
void config_release(void);
