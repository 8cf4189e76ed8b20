/* What concerns every module: examining new bdevs, saving the configuration, shutting down. */
#include "internal.h"
#include "qos.h"

#include <penstock/rpc.h>

bool bdev_auto_examine = true;

static struct list modules = LIST_INIT(modules);
static json_t *names_to_examine; /* its keys; NULL until there is one */
static unsigned examinations;
static struct condition examination_ended;

void bdev_module_add(struct bdev_module *module)
{
	list_append(&modules, &module->link);
}

static bool was_asked_for(const struct bdev *bdev)
{
	const char *name = bdev->name;

	for (unsigned i = 0; name; name = bdev_alias_at(bdev, i++))
		if (json_object_get(names_to_examine, name))
			return true;
	return false;
}

static void examine_wait(struct bdev *bdev, bool is_new)
{
	struct bdev_module *module;

	examinations++;
	list_for_each(module, &modules, link)
		if (is_new && module->appeared_wait && !bdev->ref.going)
			module->appeared_wait(bdev);
	list_for_each(module, &modules, link)
		if (module->examine_wait && !bdev->ref.going && !bdev->claim &&
		    (bdev_auto_examine || was_asked_for(bdev)))
			module->examine_wait(bdev);
	examinations--;
	condition_broadcast(&examination_ended);
}

void modules_announce_wait(struct bdev *bdev)
{
	examine_wait(bdev, true);
}

int bdev_examine_wait(const char *name, struct error *err)
{
	struct bdev *bdev = bdev_find(name);

	if (bdev_auto_examine)
		return error_set(
			err, -EINVAL,
			"every bdev is examined already; to choose, turn bdev_auto_examine off with bdev_set_options");
	if (!names_to_examine)
		names_to_examine = json_object();
	json_object_set_new(names_to_examine, name, json_true());
	if (bdev) {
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

void bdev_save_config(json_t *calls)
{
	struct bdev_module *module;
	const char *name;
	json_t *unused;

	json_object_foreach(names_to_examine, name, unused)
		rpc_config_add(calls, "bdev_examine", json_pack("{ss}", "name", name));
	list_for_each(module, &modules, link)
		if (module->save_config)
			module->save_config(calls);
	for (const struct bdev *bdev = bdev_next(NULL); bdev; bdev = bdev_next(bdev))
		if (bdev->ops->save_config)
			bdev->ops->save_config(bdev, calls);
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
	while (qos_group_next(NULL))
		qos_group_delete(qos_group_next(NULL));
	json_decref(names_to_examine);
	names_to_examine = NULL;
	stop_end_wait();
}
