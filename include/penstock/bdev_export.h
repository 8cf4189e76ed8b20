/*
 * A disk as a guest has it: what every kind of controller needs of a bdev.
 *
 * An export is tied to one disk, by identity. It outlasts that disk, keeps the name that the guest
 * knows it by, and serves again when the disk is back. It writes only where both the operator and
 * the disk allow it. Everything here is for the control thread, with the owner locked.
 */
#pragma once

#include <penstock/bdev_identity.h>
#include <penstock/config.h>

#define BDEV_SERIAL_BYTES 20 /* as many as virtio-blk has */

struct bdev_export;

struct bdev_export_ops {
	/* May be NULL, where the lock of `owner` needs nothing more than ref_unlock(). */
	void (*unlock)(struct ref *owner);

	/* Begins to serve `desc`. It may refuse, where the guest could not cope with that disk. */
	int (*plug_wait)(struct bdev_export *export, struct error *err);

	/*
	 * Stops sending requests to it. Where some may still be out, it returns what `drain_wait`
	 * needs to wait for them. That runs with the owner unlocked, so as to hold up nothing else.
	 */
	void *(*unplug_wait)(struct bdev_export *export);
	void (*drain_wait)(void *remains);

	/* The disk has grown. The owner is not locked, and may be gone after any wait. */
	void (*resized_wait)(struct bdev_export *export);
};

struct bdev_export_options {
	const struct bdev_export_ops *ops;
	struct ref *owner;		    /* the controller's */
	unsigned number;		    /* the owner's, for one that has several */
	const char *user;		    /* "controller vhost.0", for messages */
	const struct config_object *config; /* that saves it */

	const char *bdev_name;
	json_t *identity;   /* from a saved call, or NULL. With it, a missing disk is waited for. */
	const char *serial; /* as the operator gave it, or NULL; copied */
	bool read_only;
	bool exclusive; /* claim the disk */
	bool active;	/* as after bdev_export_activate_wait() */
};

struct bdev_export {
	struct bdev_export_options options; /* without `bdev_name` and `identity` */
	struct bdev_desc *desc;		    /* NULL while the disk is missing */
	bool writable, may_have_lost_writes;
	bool has_returned; /* the disk was missing, and came back with no call for this export */
	char *guest_name;  /* what serials come from: the first disk's name; NULL until there is one
			    */

	struct bdev_waiter waiter;
	struct take_over_part take_over;
	struct ref ref;
	struct list link;
};

/*
 * *export is set before `plug_wait` is called. It may be one whose disk is missing: that is closed
 * if this succeeds, and put back if it fails.
 */
int bdev_export_open_wait(const struct bdev_export_options *options, struct bdev_export **export,
			  struct error *err);

/* A guard rail (guard.h) against taking its disk from a running guest. `export` may be NULL. */
int bdev_export_guard_close(const struct bdev_export *export, struct error *err);

/* Returns when the export's requests have ended. The owner may be gone by then. */
void bdev_export_close_and_unlock_wait(struct bdev_export *export);

/* In the order of their opening; NULL gives the first. Good until the next wait. Needs no lock. */
const struct bdev_export *bdev_export_next(const struct bdev_export *previous);

/* Around the time in which the guest may write; see bdev_activate_wait(). They outlast the disk. */
int bdev_export_activate_wait(struct bdev_export *export, struct error *err);
void bdev_export_deactivate_wait(struct bdev_export *export);

/* The disk's name, now or when it was last seen. */
static inline const char *bdev_export_disk_name(const struct bdev_export *export)
{
	return export->waiter.name;
}

/* NULL until it has had a disk, unless it was given one. */
static inline const char *bdev_export_serial(const struct bdev_export *export)
{
	return export->options.serial ?: export->guest_name;
}

#define BDEV_SERIAL_PARAM \
	RPC_OPTIONAL(serial, "Up to 20 printable ASCII characters; by default the bdev's name")

/* `serial` may be NULL. */
int bdev_check_serial(const char *serial, struct error *err);

/* For `plug_wait`, where a guest sees so many bytes of a serial number. */
void bdev_export_warn_of_same_serial(const struct bdev_export *export, size_t length);

/* Whether a guest that connected now would miss a disk that it has never been told is gone. */
static inline bool bdev_export_is_awaited(const struct bdev_export *export)
{
	return !export->desc && !export->waiter.gone;
}

/* For a call that would export that bdev: true, once, if it has come back to this one by itself. */
bool bdev_export_takes_back(struct bdev_export *export, const char *bdev_name, const char *serial);

/* Appends the call that makes it again. Takes over `params`, and adds the identity to them. */
void bdev_export_save(const struct bdev_export *export, json_t *calls, const char *method,
		      json_t *params);

/* Where its disk is missing, appends an object that says why: `bdev_name`, `error` and `key`. */
void bdev_export_describe_missing(const struct bdev_export *export, const char *key, json_t *list);
