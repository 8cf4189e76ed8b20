/* What concerns every module: announcing and examining new bdevs, and shutting down. */
#include "internal.h"
#include "settings.h"

#include <penstock/rpc.h>

bool bdev_auto_examine = true;

static struct list modules = LIST_INIT(modules);
static json_t *names_to_examine; /* its keys; NULL until there is one */
static struct config_object names_config;
static unsigned examinations;
static struct condition examination_ended;

void bdev_module_add(struct bdev_module *module)
{
	list_append(&modules, &module->link);
}

const char *modules_awaited_base(const char *name)
{
	const struct bdev_module *module;
	const char *base = NULL;

	list_for_each(module, &modules, link)
		if (!base && module->awaited_base)
			base = module->awaited_base(name);
	return base;
}

void modules_settle_wait(void)
{
	const struct bdev_module *module;

	list_for_each(module, &modules, link)
		if (module->settle_wait)
			module->settle_wait();
	waiters_settle_wait();
}

void modules_retry_wait(void)
{
	const struct bdev_module *module;

	waiters_retry_wait();
	list_for_each(module, &modules, link)
		if (module->retry_wait)
			module->retry_wait();
}

static bool was_asked_for(const struct bdev *bdev)
{
	const char *name = bdev->name;

	for (unsigned i = 0; name; name = bdev_alias_at(bdev, i++))
		if (json_object_get(names_to_examine, name))
			return true;
	return false;
}

bool bdev_has_guests_data(const struct bdev *bdev)
{
	return bdev->came_for_guest || (bdev->settings && bdev->settings->skip);
}

/* A guest can write anything on its disk, such as a volume store with the name of a real one. */
static bool may_examine(const struct bdev *bdev)
{
	const struct bdev_desc *desc;

	list_for_each(desc, &bdev->descs, link)
		if (desc->options.is_export && access_writes(desc->options.access))
			return false;
	return !bdev->ref.going && !bdev->claim && !bdev_is_for_guest(bdev) &&
	       !(bdev->settings && bdev->settings->skip) &&
	       (bdev_auto_examine || was_asked_for(bdev));
}

static void examine_wait(struct bdev *bdev, bool is_new)
{
	struct bdev_module *module;

	examinations++;
	list_for_each(module, &modules, link)
		if (is_new && module->appeared_wait && !bdev->ref.going)
			module->appeared_wait(bdev);
	if (is_new)
		waiters_offer_wait(bdev);
	list_for_each(module, &modules, link)
		if (module->examine_wait && may_examine(bdev))
			module->examine_wait(bdev);
	examinations--;
	condition_broadcast(&examination_ended);
}

void modules_announce_wait(struct bdev *bdev)
{
	bdev->came_for_guest = bdev_is_for_guest(bdev);
	examine_wait(bdev, true);
}

void modules_note(const struct bdev *bdev, enum bdev_news news)
{
	const struct bdev_module *module;

	list_for_each(module, &modules, link)
		if (module->note)
			module->note(bdev, news);
}

static void save_names(const struct config_object *object, json_t *calls)
{
	const char *name;
	json_t *unused;

	(void)object;
	json_object_foreach(names_to_examine, name, unused)
		config_call(calls, "bdev_examine", json_pack("{ss}", "name", name));
}

const struct config_kind examined_names_kind = {
	.name = "names to examine",
	.subsystem = "bdev",
	.stage = CONFIG_OPTIONS,
	.save = save_names,
	.hands_over = true,
};

static void ask_for(const char *name)
{
	if (!names_to_examine) {
		names_to_examine = json_object();
		config_add(&names_config, &examined_names_kind, NULL);
	}
	json_object_set_new(names_to_examine, name, json_true());
	config_changed(&names_config);
}

void modules_hand_over(struct bdev *old, struct bdev *new)
{
	if (was_asked_for(old))
		ask_for(new->name);
	settings_set_skip(new, old->settings ? old->settings->skip : SKIP_NONE);
	bdev_mark_as_copy(old);
}

int bdev_examine_wait(const char *name, struct error *err)
{
	struct bdev *bdev = bdev_find(name);

	if (!bdev_auto_examine)
		ask_for(bdev ? bdev->name : name);
	else if (!bdev || !bdev->settings || !bdev->settings->skip)
		return error_set(
			err, -EINVAL,
			"every bdev is examined already; to choose, turn bdev_auto_examine off with bdev_set_options");
	if (bdev) {
		bdev_skip_examine(bdev, false);
		bdev_hold(bdev);
		examine_wait(bdev, false);
		bdev_release(bdev);
	}
	return 0;
}

void bdev_examinations_wait(void)
{
	while (examinations)
		condition_wait(&examination_ended, WAIT_FOREVER);
}

void bdev_shutdown_wait(void)
{
	struct bdev_module *module;

	stop_begin();
	bdev_examinations_wait();
	registry_empty_wait();
	list_for_each(module, &modules, link)
		if (module->shutdown_wait)
			module->shutdown_wait();
	settings_drop_all();
	config_remove(&names_config);
	while (qos_group_next(NULL))
		qos_group_delete(qos_group_next(NULL));
	json_decref(names_to_examine);
	names_to_examine = NULL;
	stop_end_wait();
}
