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
