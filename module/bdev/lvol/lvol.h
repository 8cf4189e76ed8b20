/* The lvol module: finds volume stores on new bdevs, and offers lib/lvstore as methods. */
#pragma once

#include <penstock/bdev_identity.h>
#include <penstock/lvstore.h>
#include <penstock/rpc.h>

/* A store is named by one of these. */
struct store_args {
	const char *uuid, *lvs_name;
};

#define STORE_PARAMS \
	RPC_OPTIONAL(uuid, "The store's UUID"), RPC_OPTIONAL(lvs_name, "Or else its name")

int store_get(const char *uuid, const char *name, struct lvstore **store, struct error *err);
int store_get_locked_wait(const char *uuid, const char *name, struct lvstore **store,
			  struct error *err);

#define VOLUME_HELP "The volume's UUID, or store/volume"

struct lvol *volume_get(const char *name, struct error *err);

/* Returns with the volume's store locked, or NULL. */
struct lvol *volume_get_locked_wait(const char *name, struct lvstore **store, struct error *err);

/* The same, once no job is using the volume. `job` is the caller's own, or NULL. */
struct lvol *volume_get_idle_wait(const char *name, struct job *job, struct lvstore **store,
				  struct error *err);

/* Unlocks, and makes the reply to an operation. `created` may be NULL. */
int volume_reply(struct lvstore *store, int rc, const struct lvol *created, json_t **result);
