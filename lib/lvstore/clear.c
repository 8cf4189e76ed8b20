/*
 * Making free clusters durably zero, in the background: those that have just come free, and enough
 * others to stay ahead of the first writes. Whatever write to such a cluster the base then loses,
 * it has only zeros to show.
 *
 * An unmap is a hint, so it proves nothing. What counts is write zeroes, or the base's word that
 * there is a hole; and then a flush, with no cache lost in between.
 *
 * Nobody waits for this. A write that finds no zeroed cluster takes another, and pays a flush.
 */
#include "feed.h"
#include "mapper.h"

#include <penstock/env.h>

/* A round costs a flush, so it takes much; but it leaves the rest once its time is up. */
#define ROUND_RUNS 256
#define ROUND_CLUSTERS 65536
#define ROUND_US 100000
#define RUN_BYTES (256 * MiB)
#define LEASED_WRITE_BYTES (1 * MiB)

/* The stock of zeroed clusters. It grows for as long as it is found in holes, which are free. */
#define MIN_STOCK_BYTES (64 * MiB)
#define MAX_STOCK_CLUSTERS 16384
#define STOCK_GROWTH 16

/* Zeroing that nobody asked for leaves a slow base to the guests four fifths of the time. */
#define SLOW_ROUND_US 50000
#define REST_PER_WORK 4
#define MAX_REST_US 2000000

struct round {
	struct lvstore *store;
	bool freed; /* the clusters held data, so the store's clear method applies */
	uint32_t data_end;
	unsigned run_count, done_count;
	struct run {
		uint32_t first, count;
		bool zeroed;
	} runs[ROUND_RUNS];
	bool wrote, failed;
	uint64_t work_us;
};

static uint32_t clusters_in(const struct lvstore *store, uint64_t bytes)
{
	return div_round_up(bytes, store->cluster_size);
}

static uint32_t stock_wanted(const struct lvstore *store)
{
	return MAX(store->stock_wanted, clusters_in(store, MIN_STOCK_BYTES));
}

/* Half of what writes could take, since they cannot take a cluster that is being cleared. */
static uint32_t most_at_once(const struct lvstore *store)
{
	return (MAX(space_spare(store, 0, 0), 0) + 1) / 2;
}

static bool is_dirty(const struct arena *arena, uint32_t cluster)
{
	return !bit_is_set(arena->clusters_taken, cluster) &&
	       !bit_is_set(arena->clusters_zeroed, cluster);
}

/* The first free cluster that is not known to be zero, or one that is not below `end`. */
static uint32_t find_dirty(const struct arena *arena, uint32_t from, uint32_t end)
{
	for (; from < end; from = (from | 63) + 1) {
		uint64_t known =
			arena->clusters_taken[from / 64] | arena->clusters_zeroed[from / 64];

		if (~known >> from % 64)
			return from + lowest_bit(~known >> from % 64);
	}
	return end;
}

/* Until a repair, the superblock on the base may name a checkpoint in clusters that look free. */
static bool stock_is_low(struct lvstore *store)
{
	uint32_t end = space_data_end(store);

	if (store->zeroed_count > stock_wanted(store) / 2 || store_needs_repair(store) ||
	    store->closing)
		return false;
	store->lowest_dirty_cluster = find_dirty(store->arena, store->lowest_dirty_cluster, end);
	return store->lowest_dirty_cluster < end;
}

/* A cache that is lost while the store opens may have had the record that freed a cluster. */
bool clear_is_wanted(struct lvstore *store)
{
	bool is_asked_for = store->to_clear_count && store->super.clear != LVSTORE_CLEAR_NONE;
	bool rests = list_is_linked(&store->mapper->clearing_rest.link);

	return !load_once(store->read_only) && !store_has_new_losses(store) &&
	       !store->journal_is_lost &&
	       (is_asked_for || (!rests && (store->to_clear_count || stock_is_low(store)))) &&
	       most_at_once(store);
}

static bool is_for(const struct round *round, uint32_t cluster)
{
	const struct arena *arena = round->store->arena;

	return round->freed ? bit_is_set(arena->clusters_to_clear, cluster)
			    : cluster < round->data_end && is_dirty(arena, cluster);
}

static void choose_runs(void *arg)
{
	struct round *round = arg;
	struct lvstore *store = round->store;
	struct arena *arena = store->arena;

	if (!clear_is_wanted(store))
		return;
	round->freed = store->to_clear_count;
	round->data_end = space_data_end(store);

	uint32_t cluster = store->lowest_dirty_cluster;
	uint32_t wanted = round->freed ? MIN(store->to_clear_count, ROUND_CLUSTERS)
				       : stock_wanted(store) - store->zeroed_count;

	wanted = MIN(wanted, most_at_once(store));
	while (store->clearing_count < wanted && round->run_count < ROUND_RUNS) {
		cluster = round->freed ? bit_find(arena->clusters_to_clear, cluster, true)
				       : find_dirty(arena, cluster, round->data_end);
		if (!is_for(round, cluster))
			break;

		struct run *run = &round->runs[round->run_count++];

		run->first = cluster;
		do {
			bit_set(arena->clusters_clearing, cluster++);
			store->clearing_count++;
		} while (store->clearing_count < wanted && cluster != round->data_end &&
			 cluster - run->first < clusters_in(store, RUN_BYTES) &&
			 is_for(round, cluster));
		run->count = cluster - run->first;
	}
}

/*
 * The lease is looked at once for each request. So where there is one, a request must be short
 * enough to go out at once: a daemon that was frozen would send the rest to another's store.
 */
static uint64_t longest_zeroing(const struct bdev *base)
{
	uint64_t longest = bdev_supports(base, BDEV_WRITE_ZEROES) ? RUN_BYTES : LEASED_WRITE_BYTES;

	if (base->exclusive)
		return UINT64_MAX;
	for (const struct bdev *bdev = base; bdev;) {
		const struct bdev_desc *lower = bdev_base(bdev, 0);

		longest = MIN(longest, bdev->limits.max_write_zeroes ?: longest);
		bdev = lower ? bdev_of(lower) : NULL;
	}
	return round_down(MAX(longest, META_BLOCK_SIZE), META_BLOCK_SIZE);
}

/* Leaves holes alone, so that a sparse file does not grow. */
static int zero_wait(struct round *round, unsigned flags, uint64_t offset, uint64_t end)
{
	struct bdev_desc *base = round->store->base;

	for (uint64_t length; offset < end; offset += length) {
		length = end - offset;
		if (bdev_extent_wait(base, offset, &length) == 0)
			continue;
		round->wrote = true;
		length = MIN(length, longest_zeroing(bdev_of(base)));

		int rc = bdev_io_wait(base, BDEV_WRITE_ZEROES, flags | BDEV_IO_BACKGROUND, NULL,
				      offset, length);

		if (rc < 0)
			return rc;
	}
	return 0;
}

/*
 * The clusters for checkpoints keep their space on the base. Where zeros must be written out, they
 * are written only as they are needed, unless the store's clear method asks for more.
 */
static void clear_run_wait(struct round *round, struct run *run)
{
	struct lvstore *store = round->store;
	uint64_t offset = cluster_offset(store, run->first);
	uint64_t length = (uint64_t)run->count << store->cluster_shift;
	bool is_for_data = run->first < round->data_end;
	bool unmaps = store->super.clear == LVSTORE_CLEAR_UNMAP && is_for_data;
	bool must_zero = round->freed && store->super.clear == LVSTORE_CLEAR_WRITE_ZEROES;

	if (round->freed && unmaps)
		bdev_io_wait(store->base, BDEV_UNMAP, BDEV_IO_BACKGROUND, NULL, offset, length);
	if (round->freed && !must_zero && !bdev_supports(bdev_of(store->base), BDEV_WRITE_ZEROES))
		return;
	if (zero_wait(round, unmaps ? BDEV_IO_MAY_UNMAP : 0, offset, offset + length) == 0) {
		run->zeroed = is_for_data;
		return;
	}
	round->failed = true;
	if (must_zero)
		log_warning("volume store %s: cannot write zeros over freed space",
			    store->super.name);
}

static void rest_after(const struct round *round)
{
	uint64_t us =
		round->failed ? MAX_REST_US : MIN(round->work_us * REST_PER_WORK, MAX_REST_US);

	if (round->failed || (round->wrote && round->work_us >= SLOW_ROUND_US))
		timer_start(&round->store->mapper->clearing_rest,
			    reactor_now() + env_ticks_from_us(us));
}

static void end_round(void *arg)
{
	const struct round *round = arg;
	struct lvstore *store = round->store;
	struct arena *arena = store->arena;

	for (const struct run *run = round->runs; run < round->runs + round->run_count; run++) {
		bool is_cleared = round->freed && run < round->runs + round->done_count;

		if (is_cleared)
			store_once(store->to_clear_count, store->to_clear_count - run->count);
		for (uint32_t cluster = run->first; cluster < run->first + run->count; cluster++) {
			feed_note_space(store, cluster);
			bit_clear(arena->clusters_clearing, cluster);
			if (is_cleared)
				bit_clear(arena->clusters_to_clear, cluster);
			if (run->zeroed)
				bit_set(arena->clusters_zeroed, cluster);
		}
		if (run->zeroed) {
			store->zeroed_count += run->count;
			store->lowest_zeroed_cluster =
				MIN(store->lowest_zeroed_cluster, run->first);
		}
	}
	if (!round->freed)
		store->stock_wanted =
			round->wrote ? 0
				     : MIN(stock_wanted(store) * STOCK_GROWTH, MAX_STOCK_CLUSTERS);
	store->clearing_count = 0;
	rest_after(round);
}

void clear_round_wait(struct lvstore *store)
{
	struct round round = {.store = store};
	uint32_t losses = store_cache_losses(store);
	bool any_zeroed = false;

	mapper_call_wait(store, choose_runs, &round);
	if (!round.run_count)
		return;

	uint64_t start_ticks = env_ticks();

	while (round.done_count < round.run_count && round.work_us < ROUND_US) {
		struct run *run = &round.runs[round.done_count++];

		clear_run_wait(&round, run);
		any_zeroed |= run->zeroed;
		round.work_us = env_ticks_to_ns(env_ticks() - start_ticks) / 1000;
	}
	if (any_zeroed &&
	    (store_flush_wait(store, NULL) < 0 || store_cache_losses(store) != losses))
		for (unsigned i = 0; i < round.run_count; i++)
			round.runs[i].zeroed = false;
	mapper_call_wait(store, end_round, &round);
}
