/* A disk's settings, through its absences, until the operator deletes it. */
#include "settings.h"

#include "internal.h"

#include <penstock/bdev_rpc.h>
#include <penstock/log.h>
#include <string.h>

static struct list missing = LIST_INIT(missing);

static struct settings_values values_of(const struct bdev_settings *settings)
{
	const struct bdev *bdev = settings->bdev;

	if (!bdev)
		return settings->kept;
	return (struct settings_values){
		.limits = qos_limits_of(bdev),
		.group = qos_group_of(bdev),
		.histogram =
			bdev->histogram ? bdev->histogram->options : (struct histogram_options){0},
	};
}

json_t *settings_params(const struct bdev_settings *settings, json_t *values)
{
	json_t *params = json_pack("{ss}", "name", settings->waiter.name);

	json_object_update_new(params, values);
	json_object_set_new(params, CONFIG_IDENTITY, bdev_waiter_json(&settings->waiter));
	return params;
}

static void save(const struct config_object *object, json_t *calls)
{
	const struct bdev_settings *settings = container_of(object, struct bdev_settings, config);
	AUTO_FREE char *why = settings->bdev ? NULL : bdev_waiter_explain(&settings->waiter);
	struct settings_values values = values_of(settings);
	json_t *params;

	if ((params = qos_saved_params(&values)))
		config_waiting_call(calls, "bdev_set_qos_limit", settings_params(settings, params),
				    why);
	if ((params = histogram_saved_params(&values.histogram)))
		config_waiting_call(calls, "bdev_enable_histogram",
				    settings_params(settings, params), why);
	if (settings->skip == SKIP_WRITTEN)
		config_state_call(calls, "bdev_skip_examine",
				  settings_params(settings, json_object()));
	if (settings->skip == SKIP_COPY)
		(why ? config_state_call
		     : config_call)(calls, "bdev_skip_examine",
				    settings_params(settings, json_pack("{sb}", "is_copy", true)));
}

const struct config_kind settings_kind = {.name = "bdev's settings",
					  .subsystem = "bdev",
					  .stage = CONFIG_SETTINGS,
					  .save = save,
					  .hands_over = true};

static void drop(struct bdev_settings *settings)
{
	if (settings->bdev)
		settings->bdev->settings = NULL;
	config_remove(&settings->config);
	config_remove(&settings->shape_config);
	free((char *)settings->ancestor.name);
	bdev_waiter_destroy(&settings->waiter);
	list_remove(&settings->missing_link);
	free(settings);
}

static bool has_shape(const struct bdev_settings *settings)
{
	return settings->shape.block_size || settings->ancestor.name;
}

static void save_again(struct bdev_settings *settings)
{
	if (!has_shape(settings))
		config_remove(&settings->shape_config);
	else if (!settings->shape_config.entry)
		config_add(&settings->shape_config, &shape_kind, NULL);
	config_changed(&settings->shape_config);
	config_changed(&settings->config);
}

static void note_change(struct bdev_settings *settings)
{
	static const struct qos_limits no_limits;
	struct settings_values values = values_of(settings);

	if (!memcmp(&values.limits, &no_limits, sizeof(no_limits)) && !values.group &&
	    !values.histogram.ops && !settings->skip && !has_shape(settings))
		drop(settings);
	else
		save_again(settings);
}

static void attach(struct bdev_settings *settings, struct bdev *bdev)
{
	if (bdev->settings) {
		settings->skip = MAX(settings->skip, bdev->settings->skip);
		if (!has_shape(settings)) {
			settings->shape = bdev->settings->shape;
			settings->ancestor = bdev->settings->ancestor;
			bdev->settings->ancestor.name = NULL;
		}
		drop(bdev->settings);
	}
	bdev->settings = settings;
	settings->bdev = bdev;
	list_remove(&settings->missing_link);
	bdev_waiter_served(&settings->waiter, bdev);
}

/* Several may wait for one disk, by name and by identity, so each adds to what the disk has. */
static void take_wait(struct bdev_waiter *waiter, struct bdev *bdev)
{
	struct bdev_settings *settings = container_of(waiter, struct bdev_settings, waiter);
	struct settings_values values = settings->kept;
	struct error err;

	attach(settings, bdev);
	save_again(settings);
	/* It is too late for one that somebody is using as it is. */
	if (!bdev->channels)
		bdev->kept_shape = settings->shape;
	if (!qos_is_set(bdev))
		qos_set_wait(bdev, &values.limits, values.group);
	if (values.histogram.ops && !bdev->histogram &&
	    histogram_set_wait(bdev, &values.histogram, &err))
		log_error("%s", err.message);
}

static struct bdev_settings *create(const struct bdev_waiter *disk)
{
	struct bdev_settings *settings = zalloc(sizeof(*settings));

	settings->waiter = *disk;
	settings->waiter.rank = BDEV_RANK_SETTINGS;
	settings->waiter.take_wait = take_wait;
	config_add(&settings->config, &settings_kind, NULL);
	return settings;
}

static void await_disk(struct bdev_settings *settings)
{
	list_append(&missing, &settings->missing_link);
	bdev_waiter_start(&settings->waiter);
	save_again(settings);
}

struct bdev_settings *settings_of(struct bdev *bdev)
{
	if (bdev->settings)
		bdev_waiter_served(&bdev->settings->waiter, bdev);
	else
		attach(create(&(struct bdev_waiter){0}), bdev);
	return bdev->settings;
}

void settings_changed(struct bdev *bdev)
{
	if (!bdev->ref.going)
		note_change(settings_of(bdev));
}

void settings_kept_changed(struct bdev_settings *settings)
{
	note_change(settings);
}

static struct bdev_settings *find_missing(const struct bdev_waiter *disk, bool by_name)
{
	struct bdev_settings *settings;

	list_for_each(settings, &missing, missing_link)
		if (!strcmp(settings->waiter.name, disk->name) &&
		    (by_name ? !settings->waiter.gone
			     : !uuid_compare(settings->waiter.identity.uuid, disk->identity.uuid)))
			return settings;
	return NULL;
}

struct bdev_settings *settings_by_name(const char *name)
{
	const struct bdev *bdev = bdev_find(name);
	struct bdev_settings *settings;

	if (bdev)
		return bdev->settings;
	list_for_each(settings, &missing, missing_link)
		if (has_shape(settings) && !strcmp(settings->waiter.name, name))
			return settings;
	return NULL;
}

int settings_find(const char *name, json_t *identity, struct bdev **bdev,
		  struct bdev_settings **settings, struct error *err)
{
	struct bdev_waiter disk = {0};
	int rc = bdev_waiter_init(&disk, name, identity, err);

	if (rc)
		return rc;
	*bdev = bdev_waiter_find(&disk);
	*settings = *bdev ? NULL : find_missing(&disk, !identity);
	if (!*bdev && !*settings && identity) {
		await_disk(*settings = create(&disk));
		return 0;
	}
	bdev_waiter_destroy(&disk);
	return *settings || *bdev || bdev_get(name, err) ? 0 : -ENODEV;
}

void settings_keep(struct bdev *bdev)
{
	struct bdev_settings *settings = bdev->settings;

	if (!settings)
		return;
	settings->kept = values_of(settings);
	settings->bdev = NULL;
	bdev->settings = NULL;
	await_disk(settings);
}

void bdev_settings_forget(const char *name, char letter)
{
	struct bdev_settings *settings;
	unsigned long number;

	list_for_each_safe(settings, &missing, missing_link) {
		if (letter ? !bdev_name_is_part(settings->waiter.name, name, letter, &number)
			   : strcmp(settings->waiter.name, name))
			continue;
		settings->waiter.gone = true;
		save_again(settings);
		if (!waiters_have_export_for(&settings->waiter))
			drop(settings);
	}
}

void settings_export_closed(const struct bdev_identity *disk)
{
	struct bdev_settings *settings;

	list_for_each_safe(settings, &missing, missing_link)
		if (settings->waiter.gone &&
		    !uuid_compare(settings->waiter.identity.uuid, disk->uuid) &&
		    !waiters_have_export_for(&settings->waiter))
			drop(settings);
}

void settings_leave_group(const struct qos_group *group)
{
	struct bdev_settings *settings;

	list_for_each_safe(settings, &missing, missing_link) {
		if (settings->kept.group == group) {
			settings->kept.group = NULL;
			note_change(settings);
		}
	}
}

void settings_drop_all(void)
{
	struct bdev_settings *settings;

	list_for_each_safe(settings, &missing, missing_link)
		drop(settings);
}

void settings_set_skip(struct bdev *bdev, enum settings_skip skip)
{
	if (bdev->ref.going || (!skip && !bdev->settings))
		return;
	settings_of(bdev)->skip = skip;
	note_change(bdev->settings);
}

void bdev_skip_examine(struct bdev *bdev, bool skips)
{
	if (!skips || !bdev->settings || !bdev->settings->skip)
		settings_set_skip(bdev, skips ? SKIP_WRITTEN : SKIP_NONE);
}

void bdev_mark_as_copy(struct bdev *bdev)
{
	settings_set_skip(bdev, SKIP_COPY);
}

struct skip_args {
	const char *name;
	json_t *identity;
	bool is_copy;
};

static int skip_examine(const void *data, json_t **result, struct error *err)
{
	const struct skip_args *args = data;
	json_auto_t *any = json_object();
	struct bdev_settings *settings;
	struct bdev *bdev;

	(void)result;
	if (settings_find(args->name, args->identity ?: any, &bdev, &settings, err))
		return err->code;
	if (bdev && args->is_copy) {
		bdev_mark_as_copy(bdev);
	} else if (bdev) {
		bdev_skip_examine(bdev, true);
	} else {
		settings->skip = MAX(settings->skip, args->is_copy ? SKIP_COPY : SKIP_WRITTEN);
		note_change(settings);
	}
	return 0;
}

RPC_METHOD(
	bdev_skip_examine, skip_examine, struct skip_args,
	RPC_RUNTIME | RPC_SETS(settings_kind, "name", .disk_param = "name", .for_guest = true),
	"Keeps a guest's disk from being searched for a volume store, also when it appears later.",
	RPC_REQUIRED(name, "The bdev, which need not exist yet"),
	RPC_SAVED(is_copy, "A move has left a copy of another disk on it"), BDEV_IDENTITY_PARAM);
