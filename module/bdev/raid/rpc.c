/* The methods on arrays. */
#include "raid.h"

#include <penstock/bdev_guard.h>
#include <penstock/bdev_rpc.h>
#include <string.h>

static struct array *get_locked_wait(const char *name, struct error *err)
{
	struct array *array = array_find(name);

	if (array) {
		array_lock_wait(array);
		if (!array->ref.going)
			return array;
		array_unlock(array);
	}
	error_set(err, -ENODEV, "No such device: there is no array named '%s'", name);
	return NULL;
}

/* Creating. */

struct create_args {
	const char *name, *raid_level;
	uint32_t strip_size_kb;
	json_t *base_bdevs, *identity;
	uuid_t uuid;
	bool superblock;
};

static const char *base_name(const struct create_args *args, size_t index)
{
	return json_string_value(json_array_get(args->base_bdevs, index));
}

static int parse_level(const char *name, struct error *err)
{
	static const char *const short_names[RAID_LEVEL_COUNT] = {"0", "1", "concat"};

	for (int level = 0; level < RAID_LEVEL_COUNT; level++)
		if (!strcmp(name, level_names[level]) || !strcmp(name, short_names[level]))
			return level;
	return error_set(err, -EINVAL,
			 "Penstock does not have raid_level %s; choose raid0, raid1 or concat",
			 name);
}

static int check_bases(const struct create_args *args, enum raid_level level, struct error *err)
{
	size_t count = json_array_size(args->base_bdevs);
	size_t least = level == RAID_1 ? 2 : 1, most = level == RAID_1 ? MIRROR_MAX_LEGS : MAX_LEGS;
	bool is_list = json_is_array(args->base_bdevs) && count <= MAX_LEGS;

	for (size_t i = 0; i < count && is_list; i++)
		is_list = base_name(args, i) && *base_name(args, i) &&
			  strlen(base_name(args, i)) < NAME_SIZE;
	if (!is_list)
		return error_set(err, RPC_INVALID_PARAMS,
				 "parameter 'base_bdevs' must be a list of %d names at most",
				 MAX_LEGS);
	if (count < least || count > most)
		return error_set(err, -EINVAL, "%s takes %zu to %zu base bdevs, not %zu",
				 level_names[level], least, most, count);
	for (size_t i = 0; i < count && !args->identity; i++)
		for (size_t j = 0; j < i; j++)
			if (!strcmp(base_name(args, i), base_name(args, j)))
				return error_set(err, -EPERM,
						 "bdev %s is named twice in base_bdevs",
						 base_name(args, i));
	return 0;
}

static int check_args(const struct create_args *args, enum raid_level level, struct error *err)
{
	if (!*args->name || strlen(args->name) >= NAME_SIZE)
		return error_set(err, -EINVAL, "an array's name must have 1 to %d bytes",
				 NAME_SIZE - 1);
	if (level == RAID_1 && args->strip_size_kb)
		return error_set(err, -EINVAL, "raid1 has no strips; leave strip_size_kb out");
	if (level != RAID_1 && !is_power_of_two(args->strip_size_kb))
		return error_set(err, -EINVAL, "%s needs a strip_size_kb that is a power of two",
				 level_names[level]);
	return check_bases(args, level, err);
}

static int check_unique(const struct create_args *args, struct error *err)
{
	char uuid[UUID_STR_LEN];

	uuid_unparse_lower(args->uuid, uuid);
	if (array_find(args->name) || (!args->identity && !bdev_name_is_free(args->name)))
		return error_set(err, -EEXIST, "File exists: the name '%s' already exists",
				 args->name);
	if (!uuid_is_null(args->uuid) && (array_find(uuid) || bdev_find(uuid)))
		return error_set(err, -EEXIST, "File exists: the UUID %s already exists", uuid);
	return 0;
}

/* Claims the bdev where it is there, and otherwise waits for it. */
static int name_leg_wait(struct leg *leg, const char *name, struct error *err)
{
	struct bdev *bdev = bdev_find(name);

	return leg_name(leg, name, NULL, err) ?: bdev ? leg_attach_wait(leg, bdev, err) : 0;
}

static int declare_wait(struct array *array, const struct create_args *args, struct error *err)
{
	int rc = 0;

	array->strip_kib = args->strip_size_kb;
	array->has_superblock = args->superblock;
	array->is_new = true;
	uuid_copy(array->uuid, args->uuid);
	if (!array->has_superblock && uuid_is_null(array->uuid))
		uuid_generate_random(array->uuid);
	if (args->identity)
		rc = array_restore(array, args->base_bdevs, args->identity, err);
	for_each_slot(leg, array)
		if (!rc && !args->identity && !names_no_leg(base_name(args, slot_of(leg))))
			rc = name_leg_wait(leg, base_name(args, slot_of(leg)), err);
	for_each_slot(leg, array)
		if (!rc && leg->desc && array->has_superblock && array->is_new)
			rc = bdev_guard_overwrite_wait(leg->desc, BDEV_ANY_DATA, err);
	if (rc)
		return rc;
	config_add(&array->config, &array_kind, array->name);
	for_each_slot(leg, array) {
		struct bdev *bdev =
			args->identity && leg->waiter.name ? bdev_waiter_find(&leg->waiter) : NULL;

		if (bdev && !leg->desc)
			leg_offer_wait(leg, bdev);
	}

	bool is_fresh = array->is_new && !args->identity;

	rc = array_try_start_wait(array);
	return rc && rc != -ENODEV && is_fresh ? error_set(err, rc, "array %s cannot start: %s",
							   array->name, array->obstacle)
					       : 0;
}

/* A script that made an array with superblocks meets it again at its next run. */
static bool is_as_found(const struct array *array, const struct create_args *args,
			enum raid_level level)
{
	if (!array->was_found || !args->superblock || array->level != level ||
	    array->leg_count != json_array_size(args->base_bdevs) ||
	    array->strip_kib != args->strip_size_kb ||
	    (!uuid_is_null(args->uuid) && uuid_compare(args->uuid, array->uuid)))
		return false;
	for_each_slot(leg, array)
		if (leg->desc && bdev_of(leg->desc) != bdev_find(base_name(args, slot_of(leg))))
			return false;
	return true;
}

static int adopt_wait(const struct create_args *args, enum raid_level level, struct error *err)
{
	struct array *array = get_locked_wait(args->name, err);

	if (!array)
		return -ENODEV;

	int rc = is_as_found(array, args, level) ? 0 : check_unique(args, err);

	for_each_slot(leg, array) {
		const char *name = base_name(args, slot_of(leg));

		if (rc || leg->waiter.name || names_no_leg(name))
			continue;
		leg_name(leg, name, NULL, NULL);
		if (bdev_find(name) &&
		    !(array->bdev && bdev_stands_on(bdev_find(name), array->bdev)))
			leg_offer_wait(leg, bdev_find(name));
	}
	array->was_found &= rc != 0;
	array_unlock(array);
	return rc;
}

static int create_wait(const void *data, json_t **result, struct error *err)
{
	const struct create_args *args = data;
	const struct array *found = array_find(args->name);
	int level = parse_level(args->raid_level, err);
	int rc = level < 0 ? level : check_args(args, level, err);

	(void)result;
	if (!rc && found && is_as_found(found, args, level))
		return adopt_wait(args, level, err);
	if (rc || (rc = check_unique(args, err)))
		return rc;

	struct array *array =
		array_create_wait(args->name, level, json_array_size(args->base_bdevs));

	if ((rc = declare_wait(array, args, err)))
		array_delete_wait(array);
	else if (level == RAID_1 && !args->identity)
		raid1_linger_wait(array);
	array_unlock(array);
	return rc;
}

RPC_METHOD(bdev_raid_create, create_wait, struct create_args,
	   RPC_RUNTIME | RPC_GUARDED |
		   RPC_MAKES(array_kind, "name", .disk_param = "base_bdevs", .for_guest = true),
	   "Declares an array of bdevs. Its own bdev appears once they are there.",
	   RPC_REQUIRED(name, "The array, and its bdev"),
	   RPC_REQUIRED(raid_level, "raid5f is refused",
			RPC_CHOICES("raid0", "0", "raid1", "1", "concat", "raid5f", "5f")),
	   RPC_REQUIRED(base_bdevs, "The names of its legs, in order"),
	   RPC_OPTIONAL(strip_size_kb, "In KiB, for raid0 and concat: a power of two"),
	   RPC_OPTIONAL(uuid, "Random by default"),
	   RPC_OPTIONAL(superblock, "Describe the array in the first MiB of each leg"),
	   RPC_SAVED(identity, "Says which disks are meant, and which of them are in sync"));

/* Deleting. */

struct delete_args {
	const char *name;
	bool clear_sb;
};

static int clear_superblocks_wait(struct array *array, struct error *err)
{
	int rc = 0;

	for_each_slot(leg, array) {
		struct error failure;

		if (!leg->desc || (leg_read_superblock_wait(leg, &failure) != -EIO && !leg->super))
			continue;
		if (bdev_activate_wait(leg->desc, &failure) || superblock_erase_wait(leg->desc))
			rc = error_set(
				err, -EIO,
				"array %s is deleted, but bdev %s may still have its superblock",
				array->name, leg->waiter.name);
	}
	return rc;
}

static int delete_wait(const void *data, json_t **result, struct error *err)
{
	const struct delete_args *args = data;
	struct array *array = get_locked_wait(args->name, err);
	int rc = 0;

	(void)result;
	if (!array)
		return -ENODEV;
	if (array->bdev && bdev_guard_removal(array->bdev, err)) {
		array_unlock(array);
		return -EACCES;
	}
	array_stop_wait(array);
	if (args->clear_sb && array->has_superblock)
		rc = clear_superblocks_wait(array, err);
	array_delete_wait(array);
	bdev_settings_forget(array->name, 0);
	array_unlock(array);
	return rc;
}

RPC_METHOD(bdev_raid_delete, delete_wait, struct delete_args,
	   RPC_RUNTIME | RPC_GUARDED | RPC_DELETES(array_kind, "name"),
	   "Deletes an array. The data stays on its legs.", RPC_REQUIRED(name, "The array"),
	   RPC_OPTIONAL(clear_sb, "Erase the superblocks of the legs that are there"));

/* Legs. */

static bool is_sole_source(const struct leg *leg)
{
	const struct array *array = leg->array;

	return array->level == RAID_1 &&
	       (array_sources(array) ?: array->in_sync) == BIT(slot_of(leg));
}

static int remove_wait(struct leg *leg, struct error *err)
{
	struct array *array = leg->array;
	int rc = 0;

	if (array->level != RAID_1 && array->bdev && bdev_guard_removal(array->bdev, err))
		return -EACCES;
	if (array->level != RAID_1)
		array_stop_wait(array);
	else if (array->bdev)
		rc = raid1_leave_wait(leg, true, err);
	else if (is_sole_source(leg))
		rc = error_set(
			err, -EBUSY,
			"bdev %s is the only leg of array %s that is in sync; to give its data up, call bdev_raid_trust_base_bdev for another",
			leg->waiter.name, array->name);
	if (!rc)
		leg_empty_wait(leg);
	return rc;
}

/* The slot that the bdev's superblock names, if that is the array's. */
static struct leg *slot_by_superblock_wait(struct array *array, struct bdev *bdev)
{
	AUTO_FREE struct superblock *super = zalloc_aligned(sizeof(*super));

	if (!array->has_superblock || superblock_probe_wait(bdev, super, NULL) ||
	    uuid_compare(super->uuid, array->uuid) || super->slot >= array->leg_count)
		return NULL;
	return &array->legs[super->slot];
}

static bool is_spare(const struct leg *leg)
{
	if (leg->desc)
		return leg->failure && leg->array->bdev;
	return leg->array->bdev || !is_sole_source(leg) || leg->array->has_superblock;
}

/* An empty slot is taken before that of a leg that is missing or has failed. */
static struct leg *choose_slot_wait(struct array *array, struct bdev *bdev)
{
	struct leg *best = slot_by_superblock_wait(array, bdev);

	for_each_slot(leg, array)
		if (leg->desc ? bdev_of(leg->desc) == bdev
			      : leg->waiter.name && !best && !strcmp(leg->waiter.name, bdev->name))
			return leg;
	if (best && is_spare(best))
		return best;
	for_each_slot(leg, array)
		if (!leg->waiter.name)
			return leg;
	for_each_slot(leg, array)
		if (array->bdev && is_spare(leg))
			return leg;
	return NULL;
}

/* Whatever can be told without a slot, so that a bad choice costs no leg its place. */
static int check_addition(const struct leg *leg, const struct bdev *bdev, struct error *err)
{
	const struct array *array = leg->array;
	bool is_there = leg->desc && bdev_of(leg->desc) == bdev;

	if (is_there && !is_spare(leg))
		return error_set(err, -EPERM, "bdev %s is a leg of array %s already", bdev->name,
				 array->name);
	if (array->bdev && raid1_check_may_join(array, err))
		return -EBUSY;
	if (!leg->desc && !is_spare(leg))
		return error_set(
			err, -EBUSY,
			"array %s waits for the only leg that is in sync, and this is another disk; to give its data up, call bdev_raid_trust_base_bdev for another leg",
			array->name);
	if (!is_there && bdev->claim)
		return error_set(err, -EPERM, "bdev %s is claimed by %s", bdev->name,
				 bdev->claim->options.user);
	return is_there ? 0 : leg_check_fit(leg, bdev, err);
}

/* A disk that has the array's superblock holds nothing else. */
static int guard_addition_wait(struct array *array, struct bdev *bdev, struct error *err)
{
	struct bdev_desc *desc;

	if (array->level != RAID_1 || !guard_is_watching() || slot_by_superblock_wait(array, bdev))
		return 0;

	int rc = bdev_open_wait(bdev, &(struct bdev_open_options){.user = "an array"}, &desc, err);

	if (rc)
		return rc;
	rc = bdev_guard_overwrite_wait(desc, BDEV_ANY_DATA, err);
	bdev_close_wait(desc);
	return rc;
}

/* Puts a bdev in the slot, in place of whatever is there. */
static int fill_slot_wait(struct leg *leg, struct bdev *bdev, struct error *err)
{
	int rc = guard_addition_wait(leg->array, bdev, err);

	if (!rc && leg->array->bdev)
		rc = leg->waiter.name ? raid1_leave_wait(leg, true, err) : 0;
	if (rc)
		return rc;
	leg_empty_wait(leg);
	leg_name(leg, bdev->name, NULL, NULL);
	leg->is_chosen = true;
	if ((rc = leg_attach_wait(leg, bdev, err)))
		leg_empty_wait(leg);
	return rc;
}

static int add_wait(struct array *array, struct bdev *bdev, struct error *err)
{
	struct leg *leg = choose_slot_wait(array, bdev);

	if (!leg || (array->bdev && array->level != RAID_1))
		return error_set(
			err, -EINVAL,
			"array %s has no slot for another leg; free one with bdev_raid_remove_base_bdev",
			array->name);

	int rc = check_addition(leg, bdev, err);

	if (!rc && !(leg->desc && bdev_of(leg->desc) == bdev))
		rc = fill_slot_wait(leg, bdev, err);
	if (rc)
		return rc;
	leg->is_chosen = true;
	if (array->bdev)
		return raid1_join_wait(leg, err);
	array_try_start_wait(array);
	return 0;
}

struct add_args {
	const char *raid_bdev, *base_bdev;
};

static int add_base_wait(const void *data, json_t **result, struct error *err)
{
	const struct add_args *args = data;
	struct array *array = get_locked_wait(args->raid_bdev, err);
	struct bdev *bdev = array ? bdev_get(args->base_bdev, err) : NULL;
	int rc = -ENODEV;

	(void)result;
	if (bdev) {
		bdev_hold(bdev);
		rc = add_wait(array, bdev, err);
		bdev_release(bdev);
	}
	if (array)
		array_unlock(array);
	return rc;
}

RPC_METHOD(
	bdev_raid_add_base_bdev, add_base_wait, struct add_args,
	RPC_RUNTIME | RPC_GUARDED | RPC_CHANGES,
	"Gives an array a leg, for a slot that is empty or whose leg is missing or has failed. A mirror overwrites it, in a job.",
	RPC_REQUIRED(raid_bdev, "The array"),
	RPC_REQUIRED(base_bdev, "A new leg, or a failed one that is to be tried again"));

static int with_leg_wait(const char *name, int (*run_wait)(struct leg *leg, struct error *err),
			 struct error *err)
{
	for (struct leg *leg; (leg = leg_find(name));) {
		struct array *array = leg->array;

		array_lock_wait(array);

		bool is_still = leg_find(name) == leg;
		int rc = is_still ? run_wait(leg, err) : 0;

		array_unlock(array);
		if (is_still)
			return rc;
	}
	return error_set(err, -ENODEV, "No such device: no array has a leg named '%s'", name);
}

static int remove_and_start_wait(struct leg *leg, struct error *err)
{
	int rc = remove_wait(leg, err);

	array_try_start_wait(leg->array);
	return rc;
}

static int remove_base_wait(const void *data, json_t **result, struct error *err)
{
	const struct bdev_name_args *args = data;

	(void)result;
	return with_leg_wait(args->name, remove_and_start_wait, err);
}

RPC_METHOD(bdev_raid_remove_base_bdev, remove_base_wait, struct bdev_name_args,
	   RPC_RUNTIME | RPC_GUARDED | RPC_CHANGES,
	   "Empties a leg's slot. A mirror goes on without it, and any other array goes offline.",
	   RPC_REQUIRED(name, "The leg's bdev, which may be missing"));

static int trust_wait(struct leg *leg, struct error *err)
{
	if (leg->array->level != RAID_1)
		return error_set(err, -EINVAL, "array %s is no mirror", leg->array->name);
	if (!leg->desc)
		return error_set(err, -ENODEV, "No such device: bdev %s is missing",
				 leg->waiter.name);
	return raid1_trust_wait(leg, err);
}

static int trust_base_wait(const void *data, json_t **result, struct error *err)
{
	const struct bdev_name_args *args = data;

	(void)result;
	return with_leg_wait(args->name, trust_wait, err);
}

RPC_METHOD(
	bdev_raid_trust_base_bdev, trust_base_wait, struct bdev_name_args,
	RPC_RUNTIME | RPC_CHANGES,
	"Tells a mirror that cannot know which leg has its data. The other legs are overwritten, and what only they had is lost.",
	RPC_REQUIRED(name, "That leg's bdev"));

/* Listing. */

struct list_args {
	const char *category;
};

static int list(const void *data, json_t **result, struct error *err)
{
	const struct list_args *args = data;

	(void)err;
	*result = json_array();
	for (const struct array *array = NULL; (array = array_next(array));)
		if (!strcmp(args->category, "all") || !strcmp(args->category, array_state(array)))
			json_array_append_new(*result, array_describe(array));
	return 0;
}

RPC_METHOD(bdev_raid_get_bdevs, list, struct list_args, RPC_RUNTIME, "Describes arrays.",
	   RPC_REQUIRED(category, "Which of them",
			RPC_CHOICES("all", "online", "configuring", "offline")));

/* Options. */

static void save_options(const struct config_object *object, json_t *calls)
{
	(void)object;
	if (raid_mbytes_per_sec)
		config_call(calls, "bdev_raid_set_options",
			    json_pack("{so}", "process_max_bandwidth_mb_sec",
				      rpc_json_u64(raid_mbytes_per_sec)));
}

static const struct config_kind options_kind = {
	.name = "RAID options",
	.subsystem = "bdev",
	.stage = CONFIG_OPTIONS,
	.save = save_options,
	.hands_over = true,
};

struct options_args {
	uint32_t process_max_bandwidth_mb_sec;
	bool is_given;
};

static int set_options(const void *data, json_t **result, struct error *err)
{
	static struct config_object options;
	const struct options_args *args = data;

	(void)result;
	(void)err;
	if (args->is_given)
		raid_mbytes_per_sec = args->process_max_bandwidth_mb_sec;
	if (!options.entry)
		config_add(&options, &options_kind, "");
	config_changed(&options);
	return 0;
}

RPC_METHOD(bdev_raid_set_options, set_options, struct options_args,
	   RPC_ANYTIME | RPC_SETS(options_kind, NULL),
	   "Sets the rate with which mirrors' later jobs begin.",
	   RPC_OPTIONAL(process_max_bandwidth_mb_sec, JOB_RATE_HELP, RPC_GIVEN(is_given)),
	   RPC_IGNORED(process_window_size_kb));
