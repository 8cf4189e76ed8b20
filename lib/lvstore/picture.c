/*
 * A picture of the volumes and their maps at one moment, which a fiber reads while they go on
 * changing. Taking it copies only the volumes' attributes. The writer then keeps a copy of each
 * node, and of each 64 slots of a root, just before it first changes them.
 *
 * The reader looks for that copy after it has read the original. So if it has seen any part of a
 * change, it finds the copy too.
 */
#include "internal.h"

#include <string.h>

struct kept {
	struct node node;
	enum node_kind kind;
};

struct pictured_volume {
	struct volume_record state;
	uint32_t first_item;
};

/* One lazy mapping. The items are the nodes, by their numbers, and then the roots' records. */
struct picture {
	struct lvstore *store;
	size_t mapped_size, item_room;
	uint32_t node_end, item_count;
	size_t volume_count;
	struct kept **kept; /* by item */
	struct kept *unused;
	struct pictured_volume volumes[];
};

struct picture *picture_new(struct lvstore *store, size_t item_room)
{
	size_t volume_room = MIN(item_room, MAX_VOLUMES);
	size_t size =
		round_up(sizeof(struct picture) + volume_room * sizeof(struct pictured_volume) +
				 item_room * (sizeof(struct kept *) + sizeof(struct kept)),
			 CACHE_LINE);
	struct picture *picture = lazy_map(size);

	if (!picture)
		return NULL;
	/* Spares the reactor that takes the picture the page faults. */
	memset(picture->volumes, 0, store->volume_count * sizeof(struct pictured_volume));
	picture->store = store;
	picture->mapped_size = size;
	picture->item_room = item_room;
	picture->kept = (struct kept **)((char *)picture + size) - item_room;
	picture->unused = (struct kept *)picture->kept - item_room;
	return picture;
}

void picture_free(struct picture *picture)
{
	lazy_unmap(picture, picture->mapped_size);
}

/* The writer's side. */

bool picture_take(struct picture *picture)
{
	const struct lvstore *store = picture->store;

	if (store->node_end + store->volume_records > picture->item_room)
		return false;
	picture->item_count = picture->node_end = store->node_end;
	picture->volume_count = store->volume_count;
	for (size_t i = 0; i < store->volume_count; i++) {
		struct lvol *volume = store->volumes[i];

		picture->volumes[i] = (struct pictured_volume){volume->state, picture->item_count};
		volume->pictured_first = picture->item_count;
		picture->item_count += root_records_for(volume->state.cluster_count);
		volume->pictured_end = picture->item_count;
	}
	return true;
}

static void keep(struct picture *picture, uint32_t item, const struct node *node,
		 enum node_kind kind)
{
	if (picture->kept[item])
		return;
	*picture->unused = (struct kept){*node, kind};
	store_release(picture->kept[item], picture->unused++);
}

void picture_keep_node(const struct lvstore *store, uint32_t id)
{
	if (store->picture && id < store->picture->node_end)
		keep(store->picture, id, &store->arena->nodes[id], store->arena->node_kinds[id]);
}

static const struct node *root_record_of(const struct lvol *volume, uint32_t record)
{
	return (const struct node *)volume->root + record;
}

void picture_keep_root(const struct lvol *volume, uint32_t leaf_index)
{
	uint32_t record = leaf_index / NODE_SLOTS, item = volume->pictured_first + record;

	if (volume->store->picture && item < volume->pictured_end)
		keep(volume->store->picture, item, root_record_of(volume, record), NODE_UNUSED);
}

/* The reader's side. */

static void read_slots(const struct node *from, struct node *to)
{
	for (unsigned i = 0; i < NODE_SLOTS; i++)
		to->slots[i] = load_acquire(from->slots[i]);
}

uint32_t picture_item_count(const struct picture *picture)
{
	return picture->item_count;
}

uint32_t picture_node_end(const struct picture *picture)
{
	return picture->node_end;
}

enum node_kind picture_node(const struct picture *picture, uint32_t id, struct node *node)
{
	const struct arena *arena = picture->store->arena;
	enum node_kind kind = load_acquire(arena->node_kinds[id]);

	/* A number that has been given out again may be in the middle of being filled. */
	if (kind != NODE_UNUSED && !load_acquire(picture->kept[id]))
		read_slots(&arena->nodes[id], node);

	const struct kept *kept = load_acquire(picture->kept[id]);

	if (!kept)
		return kind;
	*node = kept->node;
	return kept->kind;
}

const struct volume_record *picture_volume(const struct picture *picture, size_t index)
{
	return index < picture->volume_count ? &picture->volumes[index].state : NULL;
}

/* What a volume has lost by shrinking or by its deletion has been kept, unless it was empty. */
bool picture_root(const struct picture *picture, size_t index, uint32_t record, struct node *leaves)
{
	const struct pictured_volume *pictured = &picture->volumes[index];
	const struct lvol *volume = volume_by_id(picture->store, pictured->state.head.id);

	if (volume && record < root_records_for(volume->state.cluster_count))
		read_slots(root_record_of(volume, record), leaves);
	else
		*leaves = (struct node){0};

	const struct kept *kept = load_acquire(picture->kept[pictured->first_item + record]);

	if (kept)
		*leaves = kept->node;
	return node_slots_with(leaves, LEAF_EMPTY) != UINT64_MAX;
}
