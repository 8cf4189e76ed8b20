/* Declarations, and the bdevs that come and go with their bases. */
#include <penstock/bdev_declaration.h>
#include <penstock/log.h>
#include <string.h>

static struct list declarations = LIST_INIT(declarations);

/* The disks. */

static struct declared_bdev *disk_of(struct bdev *bdev)
{
	return container_of(bdev, struct declared_bdev, bdev);
}

void *declared_bdev_create(struct bdev_declaration *declaration, size_t size,
			   const struct bdev_ops *ops)
{
	const struct bdev *base = bdev_of(declaration->base);
	struct declared_bdev *disk = zalloc(size);

	disk->declaration = declaration;
	disk->bdev = (struct bdev){
		.ops = ops,
		.size = base->size,
		.block_size = base->block_size,
		.physical_block_size = base->physical_block_size,
		.unmap_granularity = base->unmap_granularity,
		.native_ops = base->native_ops,
		.native_fua = true,
		.read_only = base->read_only,
		.exclusive = base->exclusive,
		.numa_node = base->numa_node,
	};
	list_append(&declaration->bdevs, &disk->link);
	return disk;
}

int declared_bdev_register_wait(struct declared_bdev *disk, const char *seed, struct error *err)
{
	struct bdev *bdev = &disk->bdev;

	if (uuid_is_null(bdev->uuid))
		uuid_generate_sha1(bdev->uuid, bdev_of(disk->declaration->base)->uuid, seed,
				   strlen(seed));

	int rc = bdev_register_wait(bdev, err);

	if (rc) {
		free(bdev->name);
		declared_bdev_destroy_wait(bdev);
	}
	return rc;
}

struct bdev_desc *declared_bdev_base_at(const struct bdev *bdev, unsigned index)
{
	return index ? NULL : declared_bdev_base(bdev);
}

int declared_bdev_activate_wait(struct bdev *bdev, struct error *err)
{
	struct bdev_declaration *declaration = disk_of(bdev)->declaration;

	mutex_lock_wait(&declaration->activation_lock);

	int rc = bdev_activate_wait(declaration->base, err);

	declaration->active_bdevs += !rc;
	mutex_unlock(&declaration->activation_lock);
	return rc;
}

void declared_bdev_deactivate_wait(struct bdev *bdev)
{
	struct bdev_declaration *declaration = disk_of(bdev)->declaration;

	mutex_lock_wait(&declaration->activation_lock);
	if (!--declaration->active_bdevs)
		bdev_deactivate_wait(declaration->base);
	mutex_unlock(&declaration->activation_lock);
}

bool declared_bdev_cache_id(const struct bdev *bdev, uuid_t id)
{
	return bdev_cache_id(bdev_of(declared_bdev_base(bdev)), id);
}

int declared_bdev_reset_wait(struct bdev *bdev)
{
	return bdev_reset_wait(bdev_of(declared_bdev_base(bdev)));
}

void declared_bdev_destroy_wait(struct bdev *bdev)
{
	struct declared_bdev *disk = disk_of(bdev);

	list_remove(&disk->link);
	condition_broadcast(&disk->declaration->bdev_gone);
	free(disk);
}

/* The declarations. */

void bdev_declaration_lock_wait(struct bdev_declaration *declaration)
{
	ref_lock_wait(&declaration->ref);
}

void bdev_declaration_unlock(struct bdev_declaration *declaration)
{
	if (ref_unlock(&declaration->ref) && declaration->ref.going) {
		free(declaration->base_name);
		declaration->ops->destroy(declaration);
	}
}

static void retire(struct bdev_declaration *declaration)
{
	ref_retire(&declaration->ref);
	list_remove(&declaration->link);
}

static void dismantle_wait(struct bdev_declaration *declaration)
{
	struct declared_bdev *disk;

	if (!declaration->base)
		return;
	if (declaration->ops->dismantling_wait)
		declaration->ops->dismantling_wait(declaration);
	while ((disk = list_first(&declaration->bdevs, struct declared_bdev, link))) {
		if (disk->bdev.ref.going)
			condition_wait(&declaration->bdev_gone, WAIT_FOREVER);
		else
			bdev_unregister_wait(&disk->bdev);
	}
	bdev_close_wait(declaration->base);
	declaration->base = NULL;
}

static void base_event_wait(struct bdev_desc *desc, enum bdev_event event, void *arg)
{
	struct bdev_declaration *declaration = arg;

	bdev_declaration_lock_wait(declaration);
	if (declaration->base == desc && event == BDEV_EVENT_REMOVE)
		dismantle_wait(declaration);
	else if (declaration->base == desc && event == BDEV_EVENT_RESIZE &&
		 declaration->ops->base_resized_wait)
		declaration->ops->base_resized_wait(declaration);
	bdev_declaration_unlock(declaration);
}

static void base_lost_cache(struct bdev_desc *desc, void *arg)
{
	struct bdev_declaration *declaration = arg;
	struct declared_bdev *disk;

	(void)desc;
	list_for_each(disk, &declaration->bdevs, link)
		bdev_pass_cache_loss(&disk->bdev);
}

/* Makes all of the bdevs or none. Does nothing without a base. */
static int build_wait(struct bdev_declaration *declaration, struct error *err)
{
	struct bdev *base = bdev_find(declaration->base_name);

	if (!base || declaration->base || declaration->ref.going)
		return 0;

	struct bdev_open_options options = {
		.access = base->read_only ? BDEV_ACCESS_CLAIM_READ : BDEV_ACCESS_CLAIM,
		.user = declaration->ops->user,
		.event_wait = base_event_wait,
		.cache_lost = base_lost_cache,
		.arg = declaration,
	};
	int rc = bdev_open_wait(base, &options, &declaration->base, err);

	if (!rc)
		rc = declaration->ops->build_wait(declaration, err);
	if (!rc)
		return 0;
	dismantle_wait(declaration);
	return error_prefix(err, "bdev %s cannot have %s", declaration->base_name,
			    declaration->ops->user);
}

int bdev_declare_wait(struct bdev_declaration *declaration, const struct bdev_declaration_ops *ops,
		      const char *base_name, struct error *err)
{
	*declaration = (struct bdev_declaration){.ops = ops, .base_name = string_copy(base_name)};
	list_init(&declaration->bdevs);
	list_append(&declarations, &declaration->link);
	bdev_declaration_lock_wait(declaration);

	int rc = build_wait(declaration, err);

	if (rc)
		retire(declaration);
	bdev_declaration_unlock(declaration);
	return rc;
}

void bdev_withdraw_wait(struct bdev_declaration *declaration)
{
	bdev_declaration_lock_wait(declaration);
	dismantle_wait(declaration);
	retire(declaration);
	bdev_declaration_unlock(declaration);
}

/* With no `ops`, of any kind. */
struct bdev_declaration *bdev_declaration_next(const struct bdev_declaration_ops *ops,
					       const struct bdev_declaration *previous)
{
	for (struct list *node = previous ? previous->link.next : declarations.next;
	     node != &declarations; node = node->next) {
		struct bdev_declaration *declaration =
			container_of(node, struct bdev_declaration, link);

		if (!ops || declaration->ops == ops)
			return declaration;
	}
	return NULL;
}

bool bdev_declaration_is_on(const struct bdev_declaration *declaration, const char *name)
{
	const struct bdev *base = bdev_find(name);

	return !strcmp(declaration->base_name, name) ||
	       (base && bdev_find(declaration->base_name) == base);
}

/* Only one can claim the base, so the oldest has it. */
static void appeared_wait(struct bdev *bdev)
{
	struct bdev_declaration *declaration = bdev_declaration_next(NULL, NULL);
	struct error err;

	while (declaration && bdev_find(declaration->base_name) != bdev)
		declaration = bdev_declaration_next(NULL, declaration);
	if (!declaration)
		return;
	bdev_declaration_lock_wait(declaration);
	if (build_wait(declaration, &err))
		log_error("%s", err.message);
	bdev_declaration_unlock(declaration);
}

static void save_config(json_t *calls)
{
	const struct bdev_declaration *declaration;

	list_for_each(declaration, &declarations, link)
		declaration->ops->save_config(declaration, calls);
}

static void shutdown_wait(void)
{
	while (!list_is_empty(&declarations))
		bdev_withdraw_wait(bdev_declaration_next(NULL, NULL));
}

static struct bdev_module module = {
	.appeared_wait = appeared_wait,
	.save_config = save_config,
	.shutdown_wait = shutdown_wait,
};

static CONSTRUCTOR void add_module(void)
{
	bdev_module_add(&module);
}
