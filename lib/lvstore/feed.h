/*
 * The feed, by which a successor follows a store that its predecessor goes on changing.
 *
 * It begins with a picture, in the records of a checkpoint. Then come entries for all that has
 * happened since, in order. The store is locked meanwhile, so only requests and chores change it.
 * Nothing is read from the base, which may lag behind the maps or have failed.
 *
 * The entries name no node, so the successor may build its maps as it likes. They are a released
 * format, as all is that passes in a take-over.
 */
#pragma once

#include "internal.h"

enum feed_type {
	FEED_MAP = 1,	 /* some granules of the volume `id` get a new source */
	FEED_UNDO,	 /* what they had before a record that is not yet committed */
	FEED_COMMIT,	 /* every record so far is */
	FEED_UNDONE,	 /* those that were not have been taken back, by entries before this one */
	FEED_PENDING,	 /* a reference to the cluster `id` is being given up, and still counts */
	FEED_RELEASE,	 /* the oldest `id` of those no longer count */
	FEED_SPACE,	 /* what the 64 clusters from 64 * `id` on hold */
	FEED_CHECKPOINT, /* the cluster `id` is the next of the checkpoint; only at the end */
};

struct feed_entry {
	uint32_t type, id;
	union {
		struct feed_space {
			uint64_t to_clear, zeroed; /* free clusters */
			uint64_t clean, unsettled; /* holes that are zero; that may be in use */
		} space;
		struct feed_map {
			uint32_t cluster, source;
			uint64_t granules;
		} map;
	};
};

_Static_assert(sizeof(struct feed_entry) == 40, "it passes between releases");

struct feed_news {
	const struct feed_entry *entries; /* good until the feed is next read */
	size_t count;
	bool has_more;
};

/* feed.c: in the predecessor. The writer calls these as it changes the store. */

void feed_append(struct feed *feed, const struct feed_entry *entry);
void feed_mark(struct feed *feed, uint32_t cluster);

static ALWAYS_INLINE void feed_add(const struct lvstore *store, struct feed_entry entry)
{
	if (unlikely(store->feed))
		feed_append(store->feed, &entry);
}

/* What is known of the cluster's contents is changing. */
static inline void feed_note_space(const struct lvstore *store, uint32_t cluster)
{
	if (unlikely(store->feed))
		feed_mark(store->feed, cluster);
}

static inline struct feed_entry feed_entry_for_undo(const struct undo *undo)
{
	return (struct feed_entry){FEED_UNDO, undo->volume->state.head.id,
				   .map = {undo->cluster, undo->source, undo->granules}};
}

/*
 * For one fiber at a time, with the store locked from the first call until the stop. They fail
 * with -ETIMEDOUT where the writer is busy for so long, and with -ENOBUFS where the successor has
 * fallen too far behind.
 */
int feed_start_wait(struct lvstore *store, uint64_t timeout_us);
void feed_stop_wait(struct lvstore *store); /* if it has started */

/* Returns how many blocks there are, and 0 after the last. They are good until the next read. */
size_t feed_read_picture_wait(struct lvstore *store, const struct meta_block **blocks);
int feed_read_wait(struct lvstore *store, uint64_t timeout_us, struct feed_news *news);

/* With the mapper held and no chore under way: the last entries, and the rest of the state. */
int feed_finish(struct lvstore *store, struct feed_news *news, json_t *state);

/* follow.c: in the successor, which holds the mapper. */

extern const struct take_over_field store_fields[];

int follow_news(struct lvstore *store, const struct feed_news *news, struct error *err);

/* `news` and `state` are from feed_finish(), and `super` is the predecessor's at that time. */
int follow_finish(struct lvstore *store, const struct superblock *super,
		  const struct feed_news *news, const json_t *state, struct error *err);
