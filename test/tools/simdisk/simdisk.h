/*
 * What the seeded simulations share: disks that lose writes as real ones may, and a model of what a
 * guest may then read. One thread plays both the control thread and the only reactor, so that a
 * seed always gives the same run. A simulation links `$(call objects,test/tools/simdisk)`.
 */
#pragma once

#include "support/test.h"

#include <penstock/bdev_module.h>

#define SECTOR_SIZE 512
#define POISON UINT64_C(0xdeadbeefdeadbeef)

/* A sector holds one 64-bit stamp over and over: zero, poison, or a write's number and the
 * sector's. */
static inline uint64_t stamp_of(uint64_t write_number, uint64_t sector)
{
	return write_number << 24 | sector;
}

void sector_fill(void *sector, uint64_t stamp);

/* device.c: disks with volatile caches, full of poison, that complete requests in any order. */

struct device_options {
	const char *name; /* a literal */
	uint64_t size;
	bool vouches;	    /* for its cache */
	bool unmap_poisons; /* otherwise an unmap does nothing */
	bool has_write_zeroes;
	bool tells_holes; /* takes each sector of zeros for one */
	bool native_fua;
	void (*cache_lost)(struct bdev *bdev); /* may be NULL; for a loss that is trouble */
};

struct bdev *device_create_wait(const struct device_options *options);
void device_destroy_wait(struct bdev *bdev);

/* It comes back with its data, its cache and its UUID, at the same address. */
void device_unplug_wait(struct bdev *bdev);
void device_plug_wait(struct bdev *bdev);

/* What a read would give. Both are the test's to fill at the start. */
char *device_view(const struct bdev *bdev);
char *device_medium(const struct bdev *bdev); /* what is sure to outlast a power cut */

/*
 * Trouble, once in so many steps or never (0): a cache that is lost, with a word or with a failed
 * flush; a write that fails; a while with no space.
 */
void device_trouble(struct bdev *bdev, unsigned one_in);
void device_fail(struct bdev *bdev, unsigned ops); /* BIT(op) for those that end in -EIO */
void device_stall(struct bdev *bdev, bool stalls); /* it ends no request, until a crash */

extern struct device_tally {
	uint64_t lost_caches, failed_flushes, failed_writes, full_bases;
} device_tally;

/* The rest is for all the devices at once. */

enum crash { CRASH_NONE, CRASH_KILL, CRASH_POWER_CUT };

/* Crashes after so many more steps of writes and flushes; then every request fails until a revival.
 */
void device_arm(enum crash crash, unsigned steps);
void device_crash(enum crash crash);
enum crash device_crashed(void);
void device_revive(void);

bool device_had_trouble(void); /* since the last device_trouble() */
void device_hurry(bool hurry); /* complete requests at once */

/* model.c: what each sector of a disk may hold. Times come from model_tick(). */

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

/* loop.c: the main() of a simulation that takes a seed and a count, which `run_wait` points to. */
int simulation_main(int argc, char **argv, const char *usage, int (*run_wait)(void *count));
