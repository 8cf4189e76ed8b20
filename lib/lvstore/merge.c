/*
 * Merging. A deleted snapshot leaves holes in its clusters, just where its clones have clusters of
 * their own. Without this, a volume that is backed up every night would come to take 64 clusters
 * for one.
 *
 * It goes in slices. Both clusters of each merge are pinned, so that nobody writes either; data is
 * copied into the holes of one, where no map looks; and the slice's records then make it count. The
 * mapper is held to plan and to record, and not in between. Only the volume's writes to clusters
 * that it owned before the pin wait for the copy, since they would otherwise need space.
 */
#include "operations.h"

#include <penstock/copier.h>
#include <string.h>

#define SLICE_BYTES (4 * MiB)
#define SLICE_RECORDS 64
#define SLICE_CLUSTERS 4096 /* looked at, not counting empty leaves */
#define SLICE_LOOKUPS 2048  /* a merge visits every volume, with the mapper held */
#define MAX_MERGES (SLICE_RECORDS + NODE_SLOTS)

struct merge {
	uint32_t cluster, from, to;
	uint64_t granules;
	bool owned;
};

struct slice {
	struct lvol *volume;
	uint32_t clusters[SLICE_RECORDS],
		cluster_count; /* that seemed to have something to merge */
	struct merge merges[MAX_MERGES];
	unsigned merge_count;
	uint32_t cache_losses; /* that the plan knew of */
};

_Static_assert(MAX_MERGES * sizeof(struct merge_record) <=
		       sizeof(((struct meta_block *)0)->records),
	       "a slice is one block");

bool merge_is_fencing(const struct slice *slice, uint32_t cluster)
{
	for (unsigned i = 0; i < slice->merge_count; i++)
		if (slice->merges[i].cluster == cluster && slice->merges[i].owned)
			return true;
	return false;
}

/* Planning. */

struct candidate {
	uint32_t cluster;
	uint64_t used; /* granules, by any volume */
	bool owned;    /* merging such a one with a shared one would make overwrites need space */
};

static bool can_merge(const struct candidate *a, const struct candidate *b)
{
	return a->used && b->used && !(a->used & b->used) && a->owned == b->owned;
}

static bool any_can_merge(const struct candidate *candidates, unsigned count)
{
	for (unsigned i = 0; i < count; i++)
		for (unsigned j = 0; j < i; j++)
			if (can_merge(&candidates[i], &candidates[j]))
				return true;
	return false;
}

static int fullest_first(const void *a, const void *b)
{
	return __builtin_popcountll(((const struct candidate *)b)->used) -
	       __builtin_popcountll(((const struct candidate *)a)->used);
}

/* Returns how many there are, or 0 where no two can be merged. */
static unsigned find_candidates(const struct lvol *volume, uint32_t cluster,
				struct candidate *candidates)
{
	const struct lvstore *store = volume->store;
	struct layout layout;
	unsigned count = 0;

	map_layout(volume, cluster, &layout);
	for (const struct part *part = layout.parts; part < layout.parts + layout.count; part++)
		if (is_cluster(part->source))
			candidates[count++] = (struct candidate){
				part->source, part->granules,
				part->granules & layout.owned &&
					!(volume->state.flags & VOLUME_READ_ONLY)};
	if (!any_can_merge(candidates, count))
		return 0;
	for (size_t i = 0; i < store->volume_count; i++) {
		const struct lvol *other = store->volumes[i];
		bool grew = false;

		if (other->state.family != volume->state.family ||
		    cluster >= other->state.cluster_count)
			continue;
		map_layout(other, cluster, &layout);
		for (unsigned j = 0; j < count; j++) {
			uint64_t used = layout_granules_in(&layout, candidates[j].cluster);

			grew |= (used & ~candidates[j].used) != 0;
			candidates[j].used |= used;
		}
		if (grew && !any_can_merge(candidates, count))
			return 0;
	}
	qsort(candidates, count, sizeof(*candidates), fullest_first);
	return count;
}

/* Adds one cluster's merges to the slice, and returns how many bytes they move. */
static uint64_t plan_cluster(struct slice *slice, uint32_t cluster)
{
	struct candidate candidates[NODE_SLOTS];
	unsigned count = find_candidates(slice->volume, cluster, candidates);
	uint64_t granule_count = 0;

	for (struct candidate *from = candidates; from < candidates + count; from++) {
		for (struct candidate *to = candidates; to < from; to++) {
			if (!can_merge(from, to))
				continue;
			slice->merges[slice->merge_count++] = (struct merge){
				cluster, from->cluster, to->cluster, from->used, from->owned};
			granule_count += __builtin_popcountll(from->used);
			to->used |= from->used;
			from->used = 0;
		}
	}
	return granule_count << slice->volume->store->granule_shift;
}

static uint32_t pass_empty_leaves_wait(const struct lvol *volume, uint32_t cluster)
{
	while (cluster < volume->state.cluster_count &&
	       load_once(volume->root[cluster / NODE_SLOTS]) == LEAF_EMPTY) {
		cluster = (cluster | (NODE_SLOTS - 1)) + 1;
		if (cluster % (SLICE_CLUSTERS * NODE_SLOTS) == 0)
			fiber_share_wait();
	}
	return MIN(cluster, volume->state.cluster_count);
}

static bool is_full(const struct slice *slice, uint64_t bytes)
{
	return slice->merge_count >= SLICE_RECORDS || bytes >= SLICE_BYTES ||
	       slice->merge_count * slice->volume->store->volume_count >= SLICE_LOOKUPS;
}

/* Reads the maps as a reactor does, so what it finds is a hint. Returns where it stopped. */
static uint32_t search_wait(struct slice *slice, uint32_t cluster)
{
	const struct lvol *volume = slice->volume;
	uint64_t bytes = 0;

	slice->cluster_count = slice->merge_count = 0;
	for (unsigned steps = 0; steps < SLICE_CLUSTERS && !is_full(slice, bytes); steps++) {
		cluster = pass_empty_leaves_wait(volume, cluster);
		if (cluster == volume->state.cluster_count)
			break;

		struct place place = place_of(volume->store->arena, volume, cluster);
		uint64_t more = is_table(place.entry) ? plan_cluster(slice, cluster) : 0;

		if (more)
			slice->clusters[slice->cluster_count++] = cluster;
		bytes += more;
		cluster++;
		fiber_share_wait();
	}
	return cluster;
}

/* With the mapper held. */
static void plan_and_pin(struct slice *slice)
{
	struct lvstore *store = slice->volume->store;

	slice->merge_count = 0;
	for (unsigned i = 0; i < slice->cluster_count && slice->merge_count < SLICE_RECORDS; i++)
		plan_cluster(slice, slice->clusters[i]);
	for (unsigned i = 0; i < slice->merge_count; i++) {
		map_pin(store, slice->merges[i].from);
		map_pin(store, slice->merges[i].to);
	}
	slice->volume->merging = slice;
	slice->cache_losses = store->losses_absorbed;
}

static void unpin(struct slice *slice)
{
	for (unsigned i = 0; i < slice->merge_count; i++) {
		map_unpin(slice->volume->store, slice->merges[i].from);
		map_unpin(slice->volume->store, slice->merges[i].to);
	}
	slice->volume->merging = NULL;
}

/* Moving. */

/* A lost cache may have had the copy, and takes back changes that made the holes. */
static int check_plan(const struct slice *slice, struct error *err)
{
	const struct lvstore *store = slice->volume->store;

	return store_cache_losses(store) == slice->cache_losses ? 0 : store_report_loss(store, err);
}

static uint64_t bytes_to_move(const struct slice *slice)
{
	uint64_t granule_count = 0;

	for (unsigned i = 0; i < slice->merge_count; i++)
		granule_count += __builtin_popcountll(slice->merges[i].granules);
	return granule_count << slice->volume->store->granule_shift;
}

static int copy_granules_wait(struct copier *copier, const struct lvstore *store,
			      const struct merge *merge)
{
	int rc = 0;

	for (uint64_t left = merge->granules, run; left && rc == 0; left &= ~run) {
		uint64_t at = (uint64_t)lowest_bit(left) << store->granule_shift;

		run = lowest_run(left);
		rc = copier_copy_wait(copier, cluster_offset(store, merge->from) + at,
				      cluster_offset(store, merge->to) + at,
				      (uint64_t)__builtin_popcountll(run) << store->granule_shift);
	}
	return rc;
}

/*
 * The holes must be holes after a power cut too, and no request may still be using them, or writing
 * what is to be copied. The flush spares the commit, for which first writes wait, most of its time.
 */
static int copy_slice_wait(const struct slice *slice, struct error *err)
{
	struct lvstore *store = slice->volume->store;
	struct copier_options options = {.from = store->base, .to = store->base};
	struct copier *copier = NULL;
	int rc = lvstore_settle_wait(store, err) ?: check_plan(slice, err) ?: copier_open(&options, &copier, err);

	if (rc < 0)
		return rc;
	store_drain_wait(store);
	for (unsigned i = 0; i < slice->merge_count && rc == 0; i++)
		rc = copy_granules_wait(copier, store, &slice->merges[i]);
	return copier_close_wait(copier, err) ?: store_flush_wait(store, err);
}

static int record_wait(const struct slice *slice, struct error *err)
{
	struct meta_block block;

	block_begin(&block);
	for (const struct merge *merge = slice->merges; merge < slice->merges + slice->merge_count;
	     merge++)
		block_add(&block, &(struct merge_record){.head.type = RECORD_MERGE,
							 .cluster = merge->cluster,
							 .from = merge->from,
							 .to = merge->to}
					   .head);
	return journal_commit_wait(slice->volume->store, &block, err);
}

static int merge_slice_wait(struct slice *slice, struct error *err)
{
	struct lvstore *store = slice->volume->store;

	mapper_hold_wait(store);
	plan_and_pin(slice);
	mapper_release_wait(store);

	int rc = slice->merge_count ? copy_slice_wait(slice, err) : 0;

	mapper_hold_wait(store);
	if (rc == 0 && slice->merge_count)
		rc = check_plan(slice, err) ?: record_wait(slice, err);
	unpin(slice);
	mapper_release_wait(store);
	return rc;
}

/* The jobs, one for each volume in turn. */

struct merger {
	struct lvstore *store; /* held */
	struct job *job;
	const uint32_t *ids; /* of the job's volume, and of those that follow */
	size_t count;
	uint32_t cluster; /* that the job has come to */
	uuid_t deleted;	  /* the snapshot */
	struct list link;
};

static struct list mergers = LIST_INIT(mergers);
static struct condition merger_ended;

/* NULL once it has gone. */
static struct lvol *current_volume(const struct merger *merger)
{
	return merger->store->ref.going ? NULL : volume_by_id(merger->store, merger->ids[0]);
}

static bool is_at_end(const struct merger *merger)
{
	const struct lvol *volume = current_volume(merger);

	return !volume || merger->cluster >= volume->state.cluster_count;
}

/* Its rate applies between slices, where it also rests for a take-over. */
static int pace_unlocked_wait(struct merger *merger, uint64_t bytes, struct error *err)
{
	lvstore_unlock(merger->store);

	int rc = job_pace_wait(merger->job, bytes, err);

	ref_lock_wait(&merger->store->ref);
	return rc;
}

static int run_job_wait(struct merger *merger, struct error *err)
{
	int rc = 0;

	while (rc == 0 && !is_at_end(merger)) {
		struct slice slice = {.volume = current_volume(merger)};
		uint32_t end = search_wait(&slice, merger->cluster);

		if (slice.cluster_count && (rc = merge_slice_wait(&slice, err)) < 0)
			break;
		job_advance(merger->job, (uint64_t)(end - merger->cluster)
						 << merger->store->cluster_shift);
		merger->cluster = end;
		if (!is_at_end(merger))
			rc = pace_unlocked_wait(merger, bytes_to_move(&slice), err);
	}
	return job_end(merger->job, rc, err);
}

/* There is no job where one search shows that there is nothing to do. */
static void begin_job_wait(struct merger *merger)
{
	struct slice slice = {.volume = current_volume(merger)};
	const struct lvol *volume = slice.volume;

	if (!volume ||
	    (search_wait(&slice, 0) == volume->state.cluster_count && !slice.cluster_count))
		return;

	AUTO_FREE char *name =
		string_printf("%s/%s", volume->store->super.name, volume->state.name);

	merger->cluster = 0;
	merger->job =
		job_begin(&(struct job_options){.kind = "merge", .dst_name = name, .arg = merger});
	job_set_total(merger->job, volume_size(volume));
	rpc_call_passes_as("bdev_lvol_wait_for_deletion",
			   json_pack("{so}", "uuid", rpc_json_uuid(merger->deleted)));
}

static void merge_all_wait(struct merger *merger)
{
	struct lvstore *store = merger->store;
	struct error err;

	for (; merger->count; merger->ids++, merger->count--, merger->job = NULL) {
		if (!merger->job)
			begin_job_wait(merger);
		if (merger->job && run_job_wait(merger, &err) < 0) {
			log_warning("volume store %s could not free all of a snapshot's space: %s",
				    store->super.name, err.message);
			break;
		}
	}
	if (!store->ref.going)
		store_release_pending_wait(store);
	ref_release(&store->ref);
	list_remove(&merger->link);
	condition_broadcast(&merger_ended);
}

static void enlist(struct merger *merger)
{
	ref_hold(&merger->store->ref);
	list_append(&mergers, &merger->link);
}

void merge_wait(struct lvstore *store, const uuid_t deleted, const uint32_t *ids, size_t count)
{
	struct merger merger = {store, .ids = ids, .count = count};

	uuid_copy(merger.deleted, deleted);
	enlist(&merger);
	merge_all_wait(&merger);
}

/* A take-over. The snapshot is gone whatever becomes of the jobs, so its call cannot fail. */

struct deletion_args {
	uuid_t uuid;
};

static bool is_being_merged(const uuid_t deleted)
{
	const struct merger *merger;

	list_for_each(merger, &mergers, link)
		if (uuid_compare(merger->deleted, deleted) == 0)
			return true;
	return false;
}

static int await_deletion_wait(const void *data, json_t **result, struct error *err)
{
	const struct deletion_args *args = data;

	(void)result, (void)err;
	while (is_being_merged(args->uuid) &&
	       rpc_query_wait(&merger_ended, WAIT_FOREVER) != -ECANCELED)
		continue;
	return 0;
}

RPC_METHOD(bdev_lvol_wait_for_deletion, await_deletion_wait, struct deletion_args, RPC_RUNTIME,
	   "Answers when no merge is left of those that follow a snapshot's deletion.",
	   RPC_REQUIRED(uuid, "The UUID that the snapshot had"));

static const struct take_over_field fields[] = {
	TAKE_OVER_FIELD("cluster", struct merger, cluster),
	TAKE_OVER_FIELD("deleted", struct merger, deleted),
	{0},
};

static void save(void *arg, json_t *state)
{
	const struct merger *merger = arg;

	store_save_name(merger->store, state);
	take_over_save_fields(fields, merger, state);
	json_object_set_new(state, "volumes",
			    take_over_give_bytes(merger->ids, merger->count * sizeof(uint32_t)));
}

static int adopt(struct job *job, json_t *state, struct error *err)
{
	struct lvstore *store = store_named_in(state, err);
	size_t size;
	const uint32_t *ids = take_over_bytes(json_object_get(state, "volumes"), &size);

	if (!store)
		return err->code;
	if (size < sizeof(*ids))
		return error_set(err, -EPROTO, "it has no volume");

	struct merger *merger = zalloc(sizeof(*merger) + size);

	*merger = (struct merger){store, job, .ids = memcpy(merger + 1, ids, size),
				  .count = size / sizeof(*ids)};
	take_over_adopt_fields(fields, merger, state);
	enlist(merger);
	job_attach(job, &(struct job_options){.arg = merger});
	return 0;
}

static void go_on_wait(void *arg)
{
	struct merger *merger = arg;

	ref_lock_wait(&merger->store->ref);
	merge_all_wait(merger);
	lvstore_unlock(merger->store);
	free(merger);
}

JOB_KIND(merge, .save = save, .adopt_wait = adopt, .go_on_wait = go_on_wait)
