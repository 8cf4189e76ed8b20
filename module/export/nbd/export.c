/* What an export is, whether a socket offers it or the kernel has it. */
#include "nbd.h"

#include <string.h>

static struct condition export_gone;

const char *nbd_export_state(const struct queue_group *group)
{
	const struct bdev_export *disk = container_of(group, struct nbd_export, group)->disk;

	return disk && disk->desc ? "serving" : "disk_missing";
}

void nbd_export_init_wait(struct nbd_export *export, const char *name, struct list *list,
			  const struct take_over_ops *take_over)
{
	export->name = string_copy(name);
	export->label = string_printf("nbd:%s", name);
	queue_group_init(&export->group, export->label, NULL, NULL);
	export->group.config = &export->config;
	export->group.state = nbd_export_state;
	list_init(&export->connections);
	list_append(list, &export->link);
	take_over_add(&export->part, take_over, name);
	ref_lock_wait(&export->ref);
}

int nbd_export_open_wait(struct nbd_export *export, struct bdev_export_options options,
			 struct error *err)
{
	AUTO_FREE char *user = string_printf("NBD export %s", export->name);

	options.owner = &export->ref;
	options.user = user;
	options.config = &export->config;
	return bdev_export_open_wait(&options, &export->disk, err);
}

/* A client has been promised one disk, so it does not wait for the next. */
void *nbd_export_unplug_wait(struct bdev_export *disk)
{
	nbd_connections_stop_wait(nbd_export_of(disk));
	return NULL;
}

/* The protocol cannot tell a client. The next connection sees the new size. */
void nbd_export_resized_wait(struct bdev_export *disk)
{
	(void)disk;
}

void nbd_export_destroy_wait(struct nbd_export *export)
{
	config_remove(&export->config);
	take_over_remove(&export->part);
	ref_lock_wait(&export->ref);

	struct bdev_export *disk = export->disk;

	export->disk = NULL;
	if (disk)
		bdev_export_close_and_unlock_wait(disk);
	else
		ref_unlock(&export->ref);
	ref_drain_wait(&export->ref);
	list_remove(&export->link);
	queue_group_destroy(&export->group);
	free(export->changed_since);
	free(export->label);
	free(export->name);
	condition_broadcast(&export_gone);
}

struct nbd_export *nbd_export_find(const struct list *list, const char *name)
{
	struct nbd_export *export;

	list_for_each(export, list, link)
		if (!export->ref.going && !strcmp(export->name, name))
			return export;
	return NULL;
}

void nbd_exports_shutdown_wait(struct list *list, void (*destroy_wait)(void *export))
{
	struct crew crew = {0};

	for (struct list *node = list->next; node != list; node = node->next) {
		struct nbd_export *export = container_of(node, struct nbd_export, link);

		if (ref_retire(&export->ref)) {
			crew_add_wait(&crew, destroy_wait, export);
			node = list;
		}
	}
	crew_finish_wait(&crew);
	while (!list_is_empty(list))
		condition_wait(&export_gone, WAIT_FOREVER);
}
