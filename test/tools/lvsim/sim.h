/*
 * A seeded simulation of the volume store under power cuts, kills and a failing disk.
 * The store, its data path and
 * the bdev layer are the real ones. The device is simulated, and one thread plays both the control
 * thread and the only reactor, so that a seed always gives the same run.
 */
#pragma once

#include "support/test.h"

#include <penstock/bdev_module.h>
#include <penstock/lvstore.h>

#define SECTOR_SIZE 512
#define POISON UINT64_C(0xdeadbeefdeadbeef)

/* A sector holds one 64-bit stamp over and over: zero, poison, or a write's number and the
 * sector's. */
static inline uint64_t stamp_of(uint64_t write_number, uint64_t sector)
{
	return write_number << 24 | sector;
}

#define IMAGE_WRITE_NUMBER 1

void sector_fill(void *sector, uint64_t stamp);

/* device.c: a disk with a volatile cache, full of poison, that completes requests in any order. */

struct device_options {
	uint64_t size;
	bool vouches;	    /* for its cache */
	bool unmap_poisons; /* otherwise an unmap does nothing */
	bool has_write_zeroes;
	bool tells_holes; /* takes each sector of zeros for one */
	bool native_fua;
};

struct bdev *device_create_wait(const struct device_options *options);
void device_destroy_wait(void);
struct bdev *image_create_wait(uint64_t size);

enum crash { CRASH_NONE, CRASH_KILL, CRASH_POWER_CUT };

/* Crashes after so many more steps of writes and flushes; then every request fails until a revival.
 */
void device_arm(enum crash crash, unsigned steps);
void device_crash(enum crash crash);
enum crash device_crashed(void);
void device_revive(void);

/*
 * Trouble that the store outlives, once in so many steps or never (0): a cache that is lost, with a
 * word or with a failed flush; a write that fails; a while with no space.
 */
void device_trouble(unsigned one_in);
bool device_had_trouble(void); /* since then */
void device_hurry(bool hurry); /* complete requests at once */

/* model.c: what each sector of a volume may hold. Times come from model_tick(). */

#define MODEL_VALUES 32
#define NEVER UINT64_MAX

struct sector {
	unsigned count;
	struct value {
		uint64_t stamp;
		uint64_t begun, ended; /* the request that brought it */
		uint64_t replaced;     /* from then on, only a power cut can bring it back */
		bool failed; /* so a crash may bring it to light, whatever reads have seen */
	} values[MODEL_VALUES];
};

uint64_t model_tick(void);
void model_set(struct sector *sector, uint64_t stamp);
void model_begin_write(struct sector *sector, uint64_t stamp, uint64_t begun);
void model_end_write(struct sector *sector, uint64_t begun, uint64_t now, bool surely_written);
void model_fail_write(struct sector *sector, uint64_t begun);
void model_add_all(struct sector *sector, const struct sector *from);

/* False where the sector cannot have held that during the read. Otherwise it is taken into account.
 */
bool model_saw(struct sector *sector, uint64_t stamp, uint64_t begun, uint64_t now);
void model_forget_replaced(struct sector *sector, uint64_t from, uint64_t before);
bool model_ever_held(const struct sector *sector, uint64_t stamp);
void model_lose_cache(struct sector *sector); /* while requests are under way */
void model_crash(struct sector *sector, enum crash crash);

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

/* admin.c */
void admin_act_wait(struct lvstore *store, struct bdev *image);
void admin_restore_size_wait(struct volume *volume);

struct tally {
	uint64_t power_cuts, kills, in_recovery, after_kill;
	uint64_t lost_caches, failed_flushes, failed_writes, full_bases, revivals;
	uint64_t requests, full, operations, groups_cut;
};

extern struct tally tally;
