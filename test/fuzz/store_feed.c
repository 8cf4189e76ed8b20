/* The feed by which a successor follows a volume store. Whatever it takes, its accounts hold. */
#include "lib/lvstore/feed.h"
#include "support/fuzz.h"

#define CLUSTERS 130 /* of the store and of each volume: three groups, and three leaves */
#define MAX_ENTRIES 64

static struct lvstore *new_follower_wait(void)
{
	struct lvstore *store = store_new_wait();
	struct error err;

	store->super = (struct superblock){
		.block_size = 512, .cluster_size = 16 * KiB, .cluster_count = CLUSTERS};
	store->read_only = true;
	FUZZ_CHECK(!store_prepare(store, &err));
	mapper_hold_wait(store);
	for (uint32_t id = 1; id <= 2; id++) {
		struct volume_record volume = {.head = {.type = RECORD_VOLUME, .id = id},
					       .flags = id == 1 ? VOLUME_THIN : 0,
					       .cluster_count = CLUSTERS,
					       .uuid = {id},
					       .name = {'a' + id}};

		FUZZ_CHECK(!record_apply(store, &volume.head));
	}
	return store;
}

/* Mostly near what exists. */
static uint32_t choose(struct fuzz_input *input, uint32_t usual_end)
{
	return fuzz_below(input, 32) ? fuzz_below(input, usual_end) : fuzz_number(input, 4);
}

static struct feed_entry make_entry(struct fuzz_input *input)
{
	struct feed_entry entry = {.type = choose(input, FEED_CHECKPOINT + 1)};
	bool names_cluster = entry.type == FEED_PENDING || entry.type == FEED_CHECKPOINT;

	entry.id = choose(input, names_cluster ? CLUSTERS + 8 : 4);
	if (entry.type == FEED_SPACE) {
		entry.space.to_clear = fuzz_number(input, 8);
		entry.space.zeroed = fuzz_number(input, 8);
		entry.space.clean = fuzz_number(input, 8);
		entry.space.unsettled = fuzz_number(input, 8);
	} else {
		entry.map.cluster = choose(input, CLUSTERS + 2);
		entry.map.source = choose(input, CLUSTERS + 8);
		entry.map.granules = fuzz_number(input, fuzz_below(input, 8) ? 4 : 8);
	}
	return entry;
}

static void check_accounts(const struct lvstore *store)
{
	const struct arena *arena = store->arena;
	uint32_t free_count = 0, to_clear_count = 0, zeroed_count = 0;

	for (uint32_t cluster = FIRST_CLUSTER; cluster_exists(store, cluster); cluster++) {
		bool is_free = !arena->cluster_refs[cluster];

		FUZZ_CHECK(is_free != bit_is_set(arena->clusters_taken, cluster));
		free_count += is_free;
		to_clear_count += is_free && bit_is_set(arena->clusters_to_clear, cluster);
		zeroed_count += is_free && bit_is_set(arena->clusters_zeroed, cluster);
	}
	FUZZ_CHECK(free_count == store->free_count && to_clear_count == store->to_clear_count &&
		   zeroed_count == store->zeroed_count);
}

void fuzz_one_wait(struct fuzz_input *input)
{
	struct lvstore *store = new_follower_wait();

	store->checkpoint_clusters = zalloc(MAX_ENTRIES * sizeof(uint32_t));
	for (unsigned i = 0; i < MAX_ENTRIES && input->size; i++) {
		struct feed_entry entry = make_entry(input);
		struct error err = {0};

		if (follow_news(store, &(struct feed_news){.entries = &entry, .count = 1}, &err))
			FUZZ_CHECK(*err.message);
	}
	check_accounts(store);
	mapper_release(store);
	store_dismantle_wait(store);
	lvstore_unlock(store);
}
