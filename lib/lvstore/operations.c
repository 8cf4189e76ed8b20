/*
 * The operations on volumes. Each comes down to one block of the journal, so that it happens wholly
 * or not at all, and is durable when it returns.
 */
#include "operations.h"

#include <inttypes.h>
#include <penstock/bdev_guard.h>
#include <penstock/bdev_identity.h>
#include <penstock/job.h>
#include <stdio.h>
#include <string.h>

int volume_refuse(const struct lvol *volume, struct error *err, int code, const char *reason)
{
	return error_set(err, code, "volume %s/%s %s", volume->store->super.name,
			 volume->state.name, reason);
}

int store_check_space(const struct lvstore *store, struct cost cost, struct error *err)
{
	if (cost.records <= 0 && cost.promise <= 0)
		return 0;

	int64_t spare =
		space_spare(store, MAX(cost.records, 0), store->promised_count + cost.promise);

	if (spare >= 0)
		return 0;
	return error_set(err, -ENOSPC,
			 "No space left on device: volume store %s lacks %" PRId64
			 " clusters of %u bytes; delete something or grow it",
			 store->super.name, -spare, store->cluster_size);
}

int operation_check_space_wait(struct lvstore *store, struct cost cost, struct error *err)
{
	int rc = store->pending_cluster_count && store_check_space(store, cost, NULL) < 0
			 ? journal_settle_wait(store, err)
			 : 0;

	return rc ?: store_check_space(store, cost, err);
}

int operation_commit_wait(struct lvstore *store, const struct meta_block *records, struct cost cost,
			  struct error *err)
{
	mapper_hold_wait(store);

	int rc = operation_check_space_wait(store, cost, err)
			 ?: journal_commit_wait(store, records, err);

	mapper_release_wait(store);
	return rc;
}

int operation_commit_one_wait(struct lvstore *store, const struct record *record, struct cost cost,
			      struct error *err)
{
	struct meta_block block;

	block_begin(&block);
	block_add(&block, record);
	return store_check_writable(store, err) ?: operation_commit_wait(store, &block, cost, err);
}

static struct cost cost_of_update(const struct lvol *volume, const struct volume_record *state)
{
	uint32_t old_count = volume->state.cluster_count, count = state->cluster_count;
	bool copies_leaf =
		count < old_count && count % NODE_SLOTS &&
		load_once(volume->store->arena->node_refs[volume->root[count / NODE_SLOTS]]) > 1;

	return (struct cost){(int64_t)root_records_for(count) - root_records_for(old_count) +
				     copies_leaf,
			     (int64_t)volume_promise(volume, state) - volume->promised_count};
}

/* The caller has the disk's lock. */
static int update_wait(struct lvol *volume, const struct volume_record *state, struct error *err)
{
	struct group alone = {1, &(struct group_member){.volume = volume}};

	assert(!volume->busy);
	group_pause_wait(&alone);

	int rc = operation_commit_one_wait(volume->store, &state->head,
					   cost_of_update(volume, state), err);

	if (rc == 0)
		disk_switch_image(volume);
	group_resume_wait(&alone);
	return rc;
}

int volume_set_name(const struct lvstore *store, char field[LVSTORE_NAME_SIZE], const char *name,
		    struct error *err)
{
	int rc = store_check_name(name, err);

	if (rc < 0)
		return rc;
	for (size_t i = 0; i < store->volume_count; i++)
		if (strcmp(store->volumes[i]->state.name, name) == 0)
			return error_set(err, -EEXIST,
					 "File exists: there is a volume %s/%s already",
					 store->super.name, name);
	memset(field, 0, LVSTORE_NAME_SIZE);
	snprintf(field, LVSTORE_NAME_SIZE, "%s", name);
	return disk_check_alias(store->super.name, name, err);
}

static int set_size(const struct lvstore *store, struct volume_record *state, uint64_t size,
		    struct error *err)
{
	uint64_t count = div_round_up(size, store->cluster_size);

	if (count > MAX_CLUSTERS)
		return error_set(
			err, -EFBIG, "a volume of store %s can have %" PRIu64 " MiB at most",
			store->super.name, (uint64_t)MAX_CLUSTERS * store->cluster_size / MiB);
	state->cluster_count = count;
	state_set_image(store, state, state->image_uuid, state_image_size(store, state));
	return 0;
}

/* New volumes. */

int store_check_volume_count(const struct lvstore *store, size_t more, struct error *err)
{
	if (store->volume_count + more <= MAX_VOLUMES && store->last_id <= UINT32_MAX - more)
		return 0;
	return error_set(err, -EMLINK, "volume store %s has as many volumes as it can; delete one",
			 store->super.name);
}

static int add_wait(struct lvstore *store, struct volume_record *state, const char *name,
		    struct lvol **created, struct error *err)
{
	struct cost cost = {1 + root_records_for(state->cluster_count),
			    volume_promise(NULL, state)};
	int rc = volume_set_name(store, state->name, name, err)
			 ?: store_check_volume_count(store, 1, err);

	if (rc < 0)
		return rc;
	state->head = (struct record){.type = RECORD_VOLUME, .id = store->last_id + 1};
	state->family = state->family ?: state->head.id;
	uuid_generate_random(state->uuid);
	if ((rc = operation_commit_one_wait(store, &state->head, cost, err)) < 0)
		return rc;
	*created = volume_by_id(store, state->head.id);
	disk_offer_wait(*created);
	return 0;
}

int lvol_create_wait(struct lvstore *store, const char *name, uint64_t size, bool thin,
		     struct lvol **created, struct error *err)
{
	struct volume_record state = {.flags = thin ? VOLUME_THIN : 0};

	return set_size(store, &state, size, err) ?: add_wait(store, &state, name, created, err);
}

int lvol_clone_wait(struct lvol *snapshot, const char *name, struct lvol **created,
		    struct error *err)
{
	struct volume_record state = snapshot->state;

	if (!(state.flags & VOLUME_READ_ONLY))
		return volume_refuse(snapshot, err, -EINVAL,
				     "can be written; take a snapshot and clone that");
	state.flags = VOLUME_THIN;
	state.stream_rate = 0;
	state.parent = state.map_from = snapshot->state.head.id;
	return add_wait(snapshot->store, &state, name, created, err);
}

int lvol_clone_image_wait(struct lvstore *store, struct bdev *image, const char *name,
			  struct lvol **created, struct error *err)
{
	struct bdev_open_options options = {.access = BDEV_ACCESS_CLAIM_READ,
					    .user = "a new clone"};
	struct volume_record state = {.flags = VOLUME_THIN};
	uint64_t size = bdev_shape(image).size;
	struct bdev_desc *desc;
	int rc;

	if ((rc = set_size(store, &state, size, err)) < 0 ||
	    (rc = disk_check_image(store, image, size, err)) < 0 ||
	    (rc = bdev_open_wait(image, &options, &desc, err)) < 0)
		return rc;
	state_set_image(store, &state, image->uuid, size);
	rc = add_wait(store, &state, name, created, err);
	bdev_close_wait(desc);
	return rc;
}

/* Deleting. */

int lvol_delete_wait(struct lvol *volume, struct error *err)
{
	struct lvstore *store = volume->store;
	struct record record = {.type = RECORD_DELETE, .id = volume->state.head.id};
	struct meta_block block;
	size_t cursor = 0, child_count = 0;
	int rc = store_check_writable(store, err) ?: disk_check_not_image(volume, err);

	if (rc == 0 && lvol_bdev(volume))
		rc = bdev_guard_users(lvol_bdev(volume), "lose that disk and its data", err);
	if (rc < 0)
		return rc;

	AUTO_FREE uint32_t *children = zalloc(store->volume_count * sizeof(uint32_t));
	char name[UUID_STR_LEN];
	uuid_t uuid;

	uuid_copy(uuid, volume->state.uuid);
	uuid_unparse_lower(uuid, name);
	for (struct lvol *child; (child = lvol_next_child(volume, &cursor));)
		children[child_count++] = child->state.head.id;
	block_begin(&block);
	block_add(&block, &record);
	disk_withdraw_wait(volume);
	streams_keep_copy_wait(volume);
	mapper_hold_wait(store);
	rc = journal_commit_wait(store, &block, err);
	mapper_release_wait(store);
	if (rc < 0) {
		volume->ref.going = false;
		disk_offer_wait(volume);
		stream_resume(volume);
		return rc;
	}
	bdev_settings_forget(name, 0);
	streams_wake();
	map_reap_wait(store);
	merge_wait(store, uuid, children, child_count);
	return 0;
}

/* Changing. Each of these runs with the disk's lock. */

typedef int change_fn(struct lvol *volume, struct volume_record *state, struct error *err);

static int change_wait(struct lvol *volume, change_fn *run_wait, struct volume_record *state,
		       struct error *err)
{
	stream_give_way_wait(volume);
	disk_lock_wait(volume);

	int rc = store_check_writable(volume->store, err) ?: run_wait(volume, state, err);

	disk_end_change_wait(volume);
	disk_unlock(volume);
	streams_wake();
	map_reap_wait(volume->store);
	store_release_pending_wait(volume->store);
	return rc;
}

static int plain_wait(struct lvol *volume, struct volume_record *state, struct error *err)
{
	return update_wait(volume, state, err);
}

int lvol_rename_wait(struct lvol *volume, const char *name, struct error *err)
{
	struct volume_record state = volume->state;

	if (strcmp(name, state.name) == 0)
		return 0;

	int rc = volume_set_name(volume->store, state.name, name, err)
			 ?: change_wait(volume, plain_wait, &state, err);

	if (rc == 0)
		disk_update_alias(volume);
	return rc;
}

/* The bdev is never larger than the volume. */
static int resize_wait(struct lvol *volume, struct volume_record *state, struct error *err)
{
	uint64_t size = (uint64_t)state->cluster_count << volume->store->cluster_shift;
	struct bdev *bdev = lvol_bdev(volume);
	int rc = bdev && size < bdev->size ? bdev_resize_wait(bdev, size, err) : 0;

	if (rc == 0)
		rc = update_wait(volume, state, err);
	if ((bdev = lvol_bdev(volume)))
		bdev_resize_wait(bdev, volume_size(volume), NULL);
	return rc;
}

/* One that is open cannot shrink in any case. */
static int guard_size(const struct lvol *volume, uint32_t cluster_count, struct error *err)
{
	const struct lvstore *store = volume->store;
	const struct bdev *bdev = lvol_bdev(volume);

	if (cluster_count >= volume->state.cluster_count || (bdev && !list_is_empty(&bdev->descs)))
		return 0;
	return guard_check(err,
			   "volume %s/%s would shrink from %" PRIu64 " MiB to %" PRIu64
			   " MiB, and lose all that lies beyond",
			   store->super.name, volume->state.name, volume_size(volume) / MiB,
			   ((uint64_t)cluster_count << store->cluster_shift) / MiB);
}

int lvol_resize_wait(struct lvol *volume, uint64_t size, struct error *err)
{
	struct volume_record state = volume->state;

	if (state.flags & VOLUME_READ_ONLY)
		return volume_refuse(volume, err, -EPERM, "is read-only; resize a clone of it");
	return set_size(volume->store, &state, size, err)
		       ?: guard_size(volume, state.cluster_count, err) ?: change_wait(volume, resize_wait, &state, err);
}

/* The bdev comes first, so that no write follows the record. */
static int freeze_wait(struct lvol *volume, struct volume_record *state, struct error *err)
{
	bool was_writable = lvol_bdev(volume) && !lvol_bdev(volume)->read_only;

	if (was_writable)
		bdev_set_read_only_wait(lvol_bdev(volume), true);

	int rc = update_wait(volume, state, err);

	if (rc < 0 && was_writable && lvol_bdev(volume))
		bdev_set_read_only_wait(lvol_bdev(volume), false);
	return rc;
}

int lvol_set_read_only_wait(struct lvol *volume, struct error *err)
{
	struct volume_record state = volume->state;

	if (disk_check_holds_no_store(volume, err) < 0)
		return -EBUSY;
	if (lvol_bdev(volume) && !lvol_bdev(volume)->read_only &&
	    bdev_guard_users(lvol_bdev(volume), "never be able to write to it again", err))
		return -EACCES;
	state.flags |= VOLUME_READ_ONLY;
	return change_wait(volume, freeze_wait, &state, err);
}

static int revert_wait(struct lvol *volume, struct volume_record *state, struct error *err)
{
	if (volume->disk && volume->disk->active)
		return volume_refuse(volume, err, -EBUSY,
				     "is in use; stop its guest, or whatever else writes it");

	struct bdev *bdev = lvol_bdev(volume);
	int rc = disk_check_not_image(volume, err);

	if (rc == 0 && bdev)
		rc = bdev_check_may_change(bdev, err)
			     ?: bdev_guard_users(bdev, "lose what was written since the snapshot",
						 err);
	if (rc == 0)
		rc = disk_open_spare_image_wait(volume, state, err);
	if (rc < 0 && err)
		error_prefix(err, "cannot revert volume %s/%s", volume->store->super.name,
			     volume->state.name);
	return rc ?: resize_wait(volume, state, err);
}

int lvol_revert_wait(struct lvol *volume, struct lvol *snapshot, struct error *err)
{
	struct volume_record state = volume->state;

	if (state.flags & VOLUME_READ_ONLY)
		return volume_refuse(volume, err, -EPERM, "is read-only");
	if (!(snapshot->state.flags & VOLUME_READ_ONLY))
		return volume_refuse(snapshot, err, -EINVAL, "is not a snapshot");
	if (snapshot->store != volume->store || snapshot->state.family != state.family)
		return volume_refuse(
			snapshot, err, -EINVAL,
			"is no snapshot of that volume or of a relative; clone it instead");
	state.flags |= VOLUME_THIN;
	state.parent = state.map_from = snapshot->state.head.id;
	state.cluster_count = MAX(state.cluster_count, snapshot->state.cluster_count);
	state_set_image(volume->store, &state, snapshot->state.image_uuid,
			state_image_size(volume->store, &snapshot->state));
	return change_wait(volume, revert_wait, &state, err);
}

int volume_drop_image_wait(struct lvol *volume, struct error *err)
{
	struct volume_record state = volume->state;

	state_set_image(volume->store, &state, NULL, 0);
	return change_wait(volume, plain_wait, &state, err);
}

/* Jobs. */

void store_save_name(const struct lvstore *store, json_t *state)
{
	json_object_set_new(state, "store", rpc_json_uuid(store->super.uuid));
}

struct lvstore *store_named_in(const json_t *state, struct error *err)
{
	const char *name = json_string_value(json_object_get(state, "store")) ?: "";
	uuid_t uuid;

	for (struct lvstore *store = NULL; (store = lvstore_next(store));)
		if (uuid_parse(name, uuid) == 0 && uuid_compare(uuid, store->super.uuid) == 0)
			return store;
	error_set(err, -ENODEV, "there is no volume store '%s'", name);
	return NULL;
}

bool lvol_is_busy(const struct lvol *volume)
{
	return volume->busy;
}

/*
 * The store is unlocked meanwhile. The open bdev keeps the volume, its image and its store, and the
 * end of any of them fails the job; so afterwards the volume may be gone.
 */
static int copy_in_unlocked_wait(struct lvol *volume, bool shared_too, struct job *job,
				 struct error *err)
{
	struct lvstore *store = volume->store;
	uint32_t id = volume->state.head.id;
	struct bdev_desc *desc = NULL;
	int rc = job_keep_wait(job, lvol_bdev(volume), &desc, err);

	if (rc < 0)
		return rc;
	volume->busy = true;
	ref_hold(&store->ref);
	lvstore_unlock(store);
	rc = copy_in_wait(volume, shared_too, job, NULL, err);
	bdev_close_wait(desc);
	ref_lock_wait(&store->ref);
	ref_release(&store->ref);
	streams_wake();
	volume = store->ref.going ? NULL : volume_by_id(store, id);
	if (volume)
		volume->busy = false;
	else
		job_abort(job, -ENODEV, "No such device: the volume has gone");
	return rc ?: job_check(job, err);
}

/* A snapshot is left to share with its clones: only a writer gains by a copy of its own. */
static int make_independent_wait(struct lvol *volume, uint32_t flags, struct job *job,
				 struct error *err)
{
	bool shared_too = is_promised_space(&(struct volume_record){.flags = flags}) &&
			  !is_promised_space(&volume->state);

	stream_give_way_wait(volume);

	int rc = job_check(job, err) ?: lvstore_settle_wait(volume->store, err);

	if (rc == 0 && (shared_too || volume->state.image_clusters)) {
		if (!lvol_bdev(volume))
			return volume_refuse(
				volume, err, -ENODEV,
				volume->state.image_clusters
					? "lacks its external snapshot; create that bdev first"
					: "has no bdev; the log says why");
		rc = copy_in_unlocked_wait(volume, shared_too, job, err);
	}
	if (rc < 0)
		return rc;

	struct volume_record state = volume->state;

	state.flags = flags;
	state.parent = 0;
	state_set_image(volume->store, &state, NULL, 0);
	return change_wait(volume, plain_wait, &state, err);
}

int lvol_inflate_wait(struct lvol *volume, struct job *job, struct error *err)
{
	return make_independent_wait(volume, volume->state.flags & ~VOLUME_THIN, job, err);
}

int lvol_decouple_wait(struct lvol *volume, struct job *job, struct error *err)
{
	const struct lvol *parent = volume_parent(volume);
	struct volume_record state = volume->state;

	if (!parent && !state.image_clusters)
		return volume_refuse(volume, err, -EINVAL, "has no parent");
	if (!parent)
		return make_independent_wait(volume, state.flags, job, err);
	state.parent = parent->state.parent;
	return job_check(job, err) ?: change_wait(volume, plain_wait, &state, err);
}
