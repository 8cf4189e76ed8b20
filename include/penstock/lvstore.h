/*
 * The volume store: thin volumes, snapshots and clones on one base bdev, each a bdev itself.
 * doc/lvol.md says what it guarantees, and doc/lvol-format.md how. For the control thread only.
 */
#pragma once

#include <penstock/bdev.h>

#define LVSTORE_DEFAULT_CLUSTER_SIZE (1 << 20)
#define LVSTORE_DEFAULT_SPACE_WAIT_S 60 /* with --protect */
#define LVSTORE_NAME_SIZE 64		/* of a store or a volume, with its final zero */

struct job;
struct lvstore;
struct lvol;

/* Stores. The pointers are good until the next wait, or while the store is locked. */

/* What happens on the base to space that comes free. No volume can read it in any case. */
enum lvstore_clear { LVSTORE_CLEAR_UNMAP, LVSTORE_CLEAR_NONE, LVSTORE_CLEAR_WRITE_ZEROES };

struct lvstore_options {
	const char *name;
	uint32_t cluster_size;
	enum lvstore_clear clear;
	bool force; /* even over another store, unless a daemon is seen to use that */
};

/* These two return with the store locked. It lasts until it is closed, or its base is removed. */
int lvstore_create_wait(struct bdev *base, const struct lvstore_options *options,
			struct lvstore **store, struct error *err);

enum lvstore_use {
	LVSTORE_SERVE,	 /* recover it and register its volumes, if it was made on this base */
	LVSTORE_TAKE,	 /* the same, even from a daemon that has fallen silent but may be alive */
	LVSTORE_INSPECT, /* only read its metadata, wherever it was made */
};

/*
 * -ENOENT where the base holds no store, -EXDEV where that belongs to another device, and -EBUSY
 * where another daemon has it.
 */
int lvstore_open_wait(struct bdev *base, enum lvstore_use use, struct lvstore **store,
		      struct error *err);

/* NULL gives the first. */
struct lvstore *lvstore_next(const struct lvstore *previous);

/* Fails (-ENODEV) where the store has been closed meanwhile. */
int lvstore_lock_wait(struct lvstore *store, struct error *err);
void lvstore_unlock(struct lvstore *store);

/* Every other function that waits needs the lock, and leaves it to the caller to unlock. */
void lvstore_close_wait(struct lvstore *store);
int lvstore_destroy_wait(struct lvstore *store, struct error *err);
int lvstore_rename_wait(struct lvstore *store, const char *name, struct error *err);
int lvstore_grow_wait(struct lvstore *store, struct error *err); /* to the size of its base */

/* For how long guests' writes wait for space: 0 for not at all, and -1 for the daemon's default. */
int lvstore_set_space_timeout_wait(struct lvstore *store, int32_t timeout_s, struct error *err);

/* Makes a store that could not write its metadata writable again, while its volumes stay in use. */
int lvstore_revive_wait(struct lvstore *store, struct error *err);

/* Does now what is otherwise done within a second: commits, and frees what has been given up. */
int lvstore_settle_wait(struct lvstore *store, struct error *err);

/* Does now what is otherwise done when the journal is half full. Requests go on meanwhile. */
int lvstore_checkpoint_wait(struct lvstore *store, struct error *err);

const char *lvstore_name(const struct lvstore *store);
const unsigned char *lvstore_uuid(const struct lvstore *store);

enum lvstore_space {
	LVSTORE_SPACE_OK,
	LVSTORE_SPACE_FULL,
	LVSTORE_SPACE_WAITING,	 /* guests' writes are, for space in the store or on its base */
	LVSTORE_SPACE_TIMED_OUT, /* so they fail, until there is some */
};

struct lvstore_info {
	const struct bdev *base;
	uint32_t version, block_size, cluster_size, granule_size;
	uint64_t total_clusters;    /* for data */
	uint64_t free_clusters;	    /* neither used nor promised to a thick volume */
	uint64_t clusters_to_clear; /* free already, but still to be cleared on the base */
	uint64_t max_size;
	uint32_t replayed_blocks, dropped_blocks; /* of the journal, when it was opened */
	unsigned damage_count;			  /* each has been logged */
	bool read_only;
	enum lvstore_space space;
	unsigned fill_warning; /* the percentage that it has warned of, or 0 */
	uint32_t space_timeout_s;
	uint64_t space_wait_us; /* in which some write has waited */
};

struct lvstore_info lvstore_info(const struct lvstore *store);

/*
 * Counts every reference afresh, and fails (-EUCLEAN) where the running accounts differ. First
 * writes wait for all of it, so it is for tools and tests.
 */
int lvstore_audit_wait(struct lvstore *store, struct error *err);

/* Volumes. Sizes are rounded up to whole clusters. */

/* The oldest first; NULL after the last. */
struct lvol *lvstore_volume_at(const struct lvstore *store, size_t index);

/* By UUID or "store/volume", whether it has a bdev or not. */
struct lvol *lvol_find(const char *name);

struct lvstore *lvol_store(const struct lvol *volume);
const char *lvol_name(const struct lvol *volume);
const unsigned char *lvol_uuid(const struct lvol *volume);
bool lvol_is_read_only(const struct lvol *volume);
struct bdev *lvol_bdev(const struct lvol *volume); /* NULL while its image is missing */

int lvol_create_wait(struct lvstore *store, const char *name, uint64_t size, bool thin,
		     struct lvol **created, struct error *err);
int lvol_snapshot_wait(struct lvol *volume, const char *name, struct lvol **created,
		       struct error *err);
int lvol_clone_wait(struct lvol *snapshot, const char *name, struct lvol **created,
		    struct error *err);

#define LVOL_MAX_SNAPSHOTS 40

struct lvol_snapshot {
	struct lvol *volume;
	const char *name;
	struct lvol *created;
};

/* Of one or more volumes of one store, at one instant: all of them or none. */
int lvol_snapshots_wait(struct lvol_snapshot *orders, size_t count, struct error *err);

/* A clone of an image, which is any bdev outside the store that nobody writes. */
int lvol_clone_image_wait(struct lvstore *store, struct bdev *image, const char *name,
			  struct lvol **created, struct error *err);

/* This unlocks the store now and then as it merges, so that may have been closed afterwards. */
int lvol_delete_wait(struct lvol *volume, struct error *err);

int lvol_rename_wait(struct lvol *volume, const char *name, struct error *err);
int lvol_resize_wait(struct lvol *volume, uint64_t size, struct error *err);
int lvol_set_read_only_wait(struct lvol *volume, struct error *err);
int lvol_revert_wait(struct lvol *volume, struct lvol *snapshot, struct error *err);

#define LVOL_MAX_DESCENDANTS 1024

/*
 * These change what a thin volume reads in the clusters that are not its own, and so what its
 * descendants read. All of them are paused meanwhile. -EEXIST where it has that parent already.
 */
int lvol_set_parent_wait(struct lvol *volume, struct lvol *parent, struct error *err);
int lvol_set_image_wait(struct lvol *volume, struct bdev *image, struct error *err);

/*
 * The next two unlock the store while they copy, and the volume is busy meanwhile: it may be read,
 * cloned and deleted, but not changed or given a snapshot. After a failure it may be gone.
 */
bool lvol_is_busy(const struct lvol *volume);

/* Makes it thick, with no parent and no image. */
int lvol_inflate_wait(struct lvol *volume, struct job *job, struct error *err);

/* Gives it its parent's parent; or, where it has only an image, its own copy of that. */
int lvol_decouple_wait(struct lvol *volume, struct job *job, struct error *err);

/*
 * Begins a job that frees a volume and its ancestors from their image. The store remembers it, and
 * begins it again whenever it is opened, until it is done or cancelled. It makes no volume busy.
 */
int lvol_start_stream_wait(struct lvol *volume, uint64_t mbytes_per_sec, struct error *err);
uint64_t lvol_stream_job(const struct lvol *volume); /* its id, or 0 */

struct lvol_info {
	uint64_t size;
	bool thin, read_only, is_snapshot;
	const struct lvol *parent;
	const unsigned char *image_uuid; /* NULL without an image */
};

struct lvol_info lvol_info(const struct lvol *volume);

struct lvol_usage {
	uint64_t allocated_clusters; /* in which it has data that its parent has not */
	uint64_t own_clusters;	     /* that deleting it would free */
	uint64_t shared_clusters;
};

/*
 * This and lvol_next_change_wait() walk maps, and let other fibers run meanwhile. They need no
 * lock, and fail (-ENODEV) where a volume goes away.
 */
int lvol_usage_wait(struct lvol *volume, struct lvol_usage *usage);

/* Those whose parent it is, from *cursor on, which starts at 0. */
struct lvol *lvol_next_child(const struct lvol *volume, size_t *cursor);

/*
 * A bit for each of the 64 clusters from 64 * `index` on that is the volume's own: where it differs
 * from its parent, by data or by zeros. All of a thick volume's are.
 */
uint64_t lvol_own_clusters(const struct lvol *volume, uint32_t index);

struct lvol_range {
	uint64_t offset, length;
};

/*
 * Finds the first range, from `offset` on, in which two read-only volumes of one store may differ,
 * within the size of the second. `from` may be NULL, for all zeros. The length is 0 for none.
 */
int lvol_next_change_wait(struct lvol *from, struct lvol *to, uint64_t offset,
			  struct lvol_range *range);
