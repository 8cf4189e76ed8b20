/*
 * What the operator has set for one disk, as an object of the configuration. While the disk is
 * missing, this keeps the values for its return.
 */
#pragma once

#include "histogram.h"
#include "internal.h"
#include "qos.h"

#include <penstock/bdev_identity.h>
#include <penstock/config.h>

extern const struct config_kind settings_kind, shape_kind;

struct settings_values {
	struct qos_limits limits;
	struct qos_group *group; /* may be NULL; the disk is no member while it is missing */
	struct histogram_options histogram; /* no `ops` where there is none */
};

/* Why a disk is not examined. */
enum settings_skip {
	SKIP_NONE,
	SKIP_WRITTEN, /* by a guest */
	SKIP_COPY,
};

/* A bdev has one from its first setting on. `gone` in the waiter means that it was deleted. */
struct bdev_settings {
	struct config_object config;
	struct bdev_waiter waiter;
	struct bdev *bdev;	     /* NULL while it is missing */
	struct settings_values kept; /* meanwhile */
	enum settings_skip skip;
	struct list missing_link;

	/* shape.c's. */
	struct config_object shape_config; /* while it has either of these */
	struct bdev_shape shape;
	struct bdev_ancestor ancestor; /* none without a name */
};

/*
 * For a method that sets something. Gives the bdev where it is there. Otherwise it gives the
 * settings that wait for it, which an identity creates; a change to those ends in
 * settings_kept_changed().
 */
int settings_find(const char *name, json_t *identity, struct bdev **bdev,
		  struct bdev_settings **missing, struct error *err);
void settings_kept_changed(struct bdev_settings *missing);
void settings_changed(struct bdev *bdev);
void settings_set_skip(struct bdev *bdev, enum settings_skip skip);

struct bdev_settings *settings_of(struct bdev *bdev); /* made if need be; a change must follow */
struct bdev_settings *settings_by_name(const char *name); /* of a missing disk too; or NULL */

/* For a saved call: takes over `values`, and adds what names the disk. */
json_t *settings_params(const struct bdev_settings *settings, json_t *values);

void settings_keep(struct bdev *bdev); /* as its removal begins */
void settings_export_closed(const struct bdev_identity *missing);
void settings_leave_group(const struct qos_group *group);
void settings_drop_all(void);

/* rpc_qos.c and rpc_histogram.c: the parameters that set these again, or NULL for no need. */
json_t *qos_saved_params(const struct settings_values *values);
json_t *histogram_saved_params(const struct histogram_options *options);
