/*
 * A seeded simulation of the volume store under power cuts, kills and a failing disk.
 * The store, its data path and
 * the bdev layer are the real ones. The device is simulated, and one thread plays both the control
 * thread and the only reactor, so that a seed always gives the same run.
 */
#pragma once

#include "test/tools/simdisk/simdisk.h"

#include <penstock/lvstore.h>

/* image.c */

#define IMAGE_COUNT 2
#define FIRST_GUEST_WRITE_NUMBER (1 + IMAGE_COUNT)

void images_create_wait(void);
void images_destroy_wait(void);
struct bdev *image_at(unsigned image);
uint64_t image_stamp(unsigned image, uint64_t sector);

/* guest.c: volumes, and the requests on them. */

#define SIM_VOLUMES 6
#define VOLUME_CLUSTERS 66 /* two leaves */
#define USED_CLUSTERS 4	   /* the first, and the last three */
#define MAX_CLUSTER_SECTORS 128
#define MAX_SECTORS (USED_CLUSTERS * MAX_CLUSTER_SECTORS)

enum existence { ABSENT, UNCERTAIN, PRESENT };

struct volume {
	enum existence existence;
	char name[16];
	bool read_only;
	bool is_streamed;	/* so it has a job, or no image */
	struct bdev_desc *desc; /* requests go only to one that is open */
	bool closing;
	unsigned in_flight;
	struct volume *snapshot;   /* that is being taken of it */
	const struct volume *fate; /* while it is uncertain: one that exists if it does, or NULL */
	struct sector sectors[MAX_SECTORS];
};

extern struct volume volumes[SIM_VOLUMES];
extern unsigned cluster_sectors;

static inline unsigned used_sectors(void)
{
	return USED_CLUSTERS * cluster_sectors;
}

/* Of a sector in the model. */
static inline uint64_t sector_number(unsigned index)
{
	return index < cluster_sectors
		       ? index
		       : index + (VOLUME_CLUSTERS - USED_CLUSTERS) * cluster_sectors;
}

struct lvol *volume_find(const struct volume *volume);
void volume_open_wait(struct volume *volume);
void volume_close_wait(struct volume *volume);
void volume_verify_wait(struct volume *volume);
void guests_start(const struct lvstore *store);
void guests_lose_cache(void);
void guests_stop_wait(void);
void guests_end_doubt(void); /* once the store has been closed */
void guests_pass_time_wait(unsigned rounds);

/* space.c */
void space_choose(void); /* whether writes wait, with no request under way */
void space_submit(const struct volume *volume, struct bdev_io *io);
bool space_is_awaited(const struct bdev_io *io, int status);
void space_review(const struct volume *volume, bool drains);

/* admin.c */

extern struct error admin_error;

bool admin_succeeded_wait(int rc);
void admin_act_wait(struct lvstore *store);
void admin_restore_size_wait(struct volume *volume);

/* graft.c */

/* Without a parent, it takes an image. */
void graft_try_wait(struct volume *volume, const struct volume *parent);
void graft_learn_outcome(void); /* after a recovery */

/* take_over.c: returns the store that goes on, which is locked as the first was. */
struct lvstore *take_over_try_wait(struct lvstore *old);

struct tally {
	uint64_t power_cuts, kills, in_recovery, after_kill;
	uint64_t requests, full, space_waits, operations, revivals, groups_cut;
	uint64_t grafts, grafts_cut, streams_resumed, streams_done;
	uint64_t take_overs, failed_take_overs, taken_uncommitted, taken_pending, taken_failed;
};

extern struct tally tally;
