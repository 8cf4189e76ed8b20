/*
 * The predecessor's end of the feed. The writer appends entries, and never waits for the reader.
 *
 * What is known of clusters' contents changes far more often than it is read. So the writer only
 * marks their groups, and each read has the marked ones described as they then are.
 */
#include "feed.h"
#include "mapper.h"

#define MAX_ENTRIES (1U << 24)
#define GROUP_COUNT (MAX_CLUSTERS / 64 + 1)

/* Of one read. The groups keep the mapper's reactor for about 0.2 ms. */
#define READ_BLOCKS 256
#define READ_ENTRIES 16384
#define READ_GROUPS 1024

/* One lazy mapping. */
struct feed {
	struct lvstore *store;

	/* The writer's. */
	struct picture *picture; /* NULL once it has been left */
	size_t written;
	bool has_overflowed;
	uint32_t groups_surveyed; /* every group is described once, marked or not */
	uint32_t marked_count;
	uint32_t marked[GROUP_COUNT];
	uint64_t is_marked[GROUP_COUNT / 64 + 1];

	/* The reader's. */
	size_t read, discarded;
	const struct record *left_over; /* of the picture; it did not fit the last block */
	struct meta_block blocks[READ_BLOCKS];

	struct feed_entry entries[MAX_ENTRIES];
};

/* The writer's side. */

void feed_append(struct feed *feed, const struct feed_entry *entry)
{
	if (feed->written == MAX_ENTRIES)
		feed->has_overflowed = true;
	else
		feed->entries[feed->written++] = *entry;
}

void feed_mark(struct feed *feed, uint32_t cluster)
{
	if (bit_is_set(feed->is_marked, cluster / 64))
		return;
	bit_set(feed->is_marked, cluster / 64);
	feed->marked[feed->marked_count++] = cluster / 64;
}

static struct feed_entry describe_group(const struct lvstore *store, uint32_t group)
{
	const struct arena *arena = store->arena;
	struct feed_space space = {.to_clear = arena->clusters_to_clear[group],
				   .zeroed = arena->clusters_zeroed[group]};

	for (uint64_t left = arena->clusters_taken[group]; left; left &= left - 1) {
		uint32_t round = arena->soiled_in_round[group * 64 + lowest_bit(left)];

		if (round == NEVER_SOILED)
			space.clean |= left & -left;
		else if (round > store->settled_round)
			space.unsettled |= left & -left;
	}
	return (struct feed_entry){FEED_SPACE, group, .space = space};
}

/* Returns whether any are left. A successor begins with all zeros. */
static bool describe_groups(struct feed *feed, uint32_t most)
{
	const struct lvstore *store = feed->store;
	uint32_t end = div_round_up(FIRST_CLUSTER + store->super.cluster_count, 64);

	for (; most && feed->groups_surveyed < end; most--) {
		struct feed_entry entry = describe_group(store, feed->groups_surveyed++);

		if (entry.space.to_clear | entry.space.zeroed | entry.space.clean |
		    entry.space.unsettled)
			feed_add(store, entry);
	}
	for (; most && feed->marked_count; most--) {
		uint32_t group = feed->marked[--feed->marked_count];

		bit_clear(feed->is_marked, group);
		feed_add(store, describe_group(store, group));
	}
	return feed->groups_surveyed < end || feed->marked_count;
}

/* A volume whose records a load has left uncommitted has nothing to undo. */
static void begin(void *arg)
{
	struct feed *feed = arg;
	struct lvstore *store = feed->store;
	const struct arena *arena = store->arena;

	if (!picture_take(feed->picture))
		return;
	store->feed = feed;
	for (uint32_t i = 0; i < store->pending_count; i++)
		if (is_cluster(arena->pending[i]))
			feed_add(store, (struct feed_entry){.type = FEED_PENDING,
							    .id = arena->pending[i]});
	for (uint32_t i = 0; i < store->undo_count; i++)
		feed_add(store, feed_entry_for_undo(&arena->undo[i]));
	for (size_t i = 0; i < store->volume_count; i++)
		if (store->volumes[i]->commit_needed > store->commit_count)
			feed_add(store,
				 feed_entry_for_undo(&(struct undo){.volume = store->volumes[i]}));
}

static void end(void *arg)
{
	struct feed *feed = arg;

	if (feed->picture)
		picture_leave(feed->picture);
	feed->store->feed = NULL;
}

/* How far the feed had come at one moment. */
struct cut {
	struct feed *feed;
	uint32_t most_groups;
	size_t end;
	bool has_more, has_overflowed;
};

static void make_cut(void *arg)
{
	struct cut *cut = arg;
	struct feed *feed = cut->feed;

	if (feed->picture)
		picture_leave(feed->picture);
	cut->has_more = describe_groups(feed, cut->most_groups);
	cut->end = feed->written;
	cut->has_overflowed = feed->has_overflowed;
}

/* The reader's side. */

/* A picture may have gigabytes, which take a while to give back. */
static int free_picture(void *picture)
{
	picture_free(picture);
	return 0;
}

static void drop_picture_wait(struct feed *feed)
{
	struct picture *picture = feed->picture;

	feed->picture = NULL;
	if (picture)
		blocking_call_wait(free_picture, picture);
}

int feed_start_wait(struct lvstore *store, uint64_t timeout_us)
{
	struct feed *feed = lazy_map(sizeof(*feed));
	int rc = feed ? 0 : -ENOMEM;

	assert(!store->feed && !store->dropped_leaf_count);
	while (rc == 0 && !store->feed) { /* until the maps have not outgrown the picture */
		feed->store = store;
		feed->picture =
			picture_new(store, PICTURE_FOR_SUCCESSOR, picture_items_expected(store));
		rc = feed->picture ? mapper_call_within_wait(store, begin, feed, timeout_us)
				   : -ENOMEM;
		if (!store->feed)
			drop_picture_wait(feed);
	}
	if (rc < 0)
		lazy_unmap(feed, sizeof(*feed));
	return rc;
}

void feed_stop_wait(struct lvstore *store)
{
	struct feed *feed = store->feed;

	if (!feed)
		return;
	mapper_call_wait(store, end, feed);
	drop_picture_wait(feed);
	lazy_unmap(feed, sizeof(*feed));
}

size_t feed_read_picture_wait(struct lvstore *store, const struct meta_block **blocks)
{
	struct feed *feed = store->feed;
	size_t count = 0;

	*blocks = feed->blocks;
	while (feed->picture &&
	       (feed->left_over || (feed->left_over = picture_next_wait(feed->picture)))) {
		if (count && block_add(&feed->blocks[count - 1], feed->left_over))
			feed->left_over = NULL;
		else if (count < READ_BLOCKS)
			block_begin(&feed->blocks[count++]);
		else
			break;
	}
	return count;
}

static int read_up_to(const struct cut *cut, size_t most, struct feed_news *news)
{
	struct feed *feed = cut->feed;
	size_t count = MIN(cut->end - feed->read, most);

	*news = (struct feed_news){feed->entries + feed->read, count,
				   cut->has_more || feed->read + count < cut->end};
	feed->read += count;
	return cut->has_overflowed ? -ENOBUFS : 0;
}

int feed_read_wait(struct lvstore *store, uint64_t timeout_us, struct feed_news *news)
{
	struct feed *feed = store->feed;
	struct cut cut = {feed, .most_groups = READ_GROUPS};
	int rc = mapper_call_within_wait(store, make_cut, &cut, timeout_us);

	if (rc < 0)
		return rc;
	drop_picture_wait(feed);
	if (feed->read - feed->discarded >= READ_ENTRIES) {
		lazy_discard(feed->entries + feed->discarded,
			     (feed->read - feed->discarded) * sizeof(*feed->entries));
		feed->discarded = feed->read;
	}
	return read_up_to(&cut, READ_ENTRIES, news);
}

int feed_finish(struct lvstore *store, struct feed_news *news, json_t *state)
{
	struct cut cut = {store->feed, .most_groups = UINT32_MAX};

	assert(!store->checkpoint && !store->clearing_count);
	for (uint32_t i = 0; i < store->checkpoint_cluster_count; i++)
		feed_add(store, (struct feed_entry){.type = FEED_CHECKPOINT,
						    .id = store->checkpoint_clusters[i]});
	make_cut(&cut);
	take_over_save_fields(store_fields, store, state);
	fullness_save(store, state);
	json_object_set_new(state, "free_count", json_integer(store->free_count));
	json_object_set_new(state, "has_new_losses", json_boolean(store_has_new_losses(store)));
	json_object_set_new(state, "reserve_is_short",
			    json_boolean(store->mapper->reserve_is_short));
	return read_up_to(&cut, SIZE_MAX, news);
}
