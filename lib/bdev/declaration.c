/* Declarations, and the bdevs that come and go with their bases. */
#include "internal.h"

#include <penstock/bdev_declaration.h>
#include <penstock/bdev_guard.h>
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
	struct bdev_shape shape = bdev_shape(base);
	struct declared_bdev *disk = zalloc(size);

	disk->declaration = declaration;
	disk->bdev = (struct bdev){
		.ops = ops,
		.size = shape.size,
		.block_size = shape.block_size,
		.physical_block_size = shape.physical_block_size,
		.unmap_granularity = shape.unmap_granularity,
		.native_ops = (base->native_ops & ~BIT(BDEV_UNMAP)) | shape.unmaps << BDEV_UNMAP,
		.native_fua = true,
		.read_only = shape.read_only,
		.exclusive = base->exclusive,
		.is_unchosen = base->is_unchosen,
		.numa_node = base->numa_node,
		.retention = base->retention,
	};
	list_append(&declaration->bdevs, &disk->link);
	return disk;
}

static void derive(uuid_t id, const uuid_t of_base, const char *seed)
{
	if (!uuid_is_null(of_base))
		uuid_generate_sha1(id, of_base, seed, strlen(seed));
}

int declared_bdev_register_wait(struct declared_bdev *disk, const char *seed, struct error *err)
{
	struct bdev_ancestor base = bdev_ancestor(bdev_of(disk->declaration->base));
	struct bdev *bdev = &disk->bdev;

	if (uuid_is_null(bdev->uuid))
		derive(bdev->uuid, base.uuid, seed);
	derive(bdev->identity.uuid, base.identity.uuid, seed);
	derive(bdev->identity.origin, base.identity.origin, seed);
	derive(bdev->secret, bdev_of(disk->declaration->base)->secret, seed);

	int rc = config_pending(&bdev_kind, bdev->name)
			 ? error_set(err, -EEXIST, "File exists: '%s' names a bdev that is missing",
				     bdev->name)
			 : bdev_register_wait(bdev, err);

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
		free(declaration->given_name);
		bdev_waiter_destroy(&declaration->waiter);
		declaration->ops->destroy(declaration);
	}
}

static void retire(struct bdev_declaration *declaration)
{
	ref_retire(&declaration->ref);
	list_remove(&declaration->link);
	config_remove(&declaration->config);
	bdev_waiter_stop(&declaration->waiter);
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

static bool is_built(const struct bdev_declaration *declaration)
{
	return declaration->base &&
	       !(declaration->ops->keeps_base && list_is_empty(&declaration->bdevs));
}

static void follow_base(struct bdev_declaration *declaration)
{
	bdev_waiter_tie(&declaration->waiter, bdev_of(declaration->base));
	config_changed(&declaration->config);
}

/* Only the declaration's own fiber removes its bdevs, but for a stop. */
static void follow_read_only_wait(struct bdev_declaration *declaration)
{
	struct declared_bdev *disk;

	list_for_each(disk, &declaration->bdevs, link) {
		if (bdev_is_stopping())
			return;
		bdev_hold(&disk->bdev);
		bdev_set_read_only_wait(&disk->bdev,
					bdev_shape(bdev_of(declaration->base)).read_only);
		bdev_release(&disk->bdev);
	}
}

/* Of several that wait for one base, the one declared first gets it, as it would at a start. */
static void wait_in_turn(struct bdev_declaration *declaration)
{
	bdev_waiter_start(&declaration->waiter);
	for (struct bdev_declaration *later = declaration;
	     (later = bdev_declaration_next(NULL, later));) {
		if (bdev_waiter_is_waiting(&later->waiter) &&
		    !strcmp(later->waiter.name, declaration->waiter.name))
			bdev_waiter_requeue(&later->waiter);
	}
}

static void base_event_wait(struct bdev_desc *desc, enum bdev_event event, void *arg)
{
	struct bdev_declaration *declaration = arg;

	bdev_declaration_lock_wait(declaration);
	if (declaration->base != desc || event == BDEV_EVENT_REPLACE) {
		/* It has let go meanwhile, or has followed already. */
	} else if (event == BDEV_EVENT_REMOVE) {
		wait_in_turn(declaration);
		dismantle_wait(declaration);
	} else if (event == BDEV_EVENT_READ_ONLY) {
		follow_read_only_wait(declaration);
	} else if (declaration->ops->base_resized_wait) {
		declaration->ops->base_resized_wait(declaration);
	}
	bdev_declaration_unlock(declaration);
}

static void base_replaced(struct bdev_desc *desc, void *declaration)
{
	(void)desc;
	follow_base(declaration);
}

static void base_lost_cache(struct bdev_desc *desc, void *arg)
{
	struct bdev_declaration *declaration = arg;
	struct declared_bdev *disk;

	(void)desc;
	list_for_each(disk, &declaration->bdevs, link)
		bdev_pass_cache_loss(&disk->bdev);
}

/* Makes all of the bdevs or none. */
static int build_wait(struct bdev_declaration *declaration, struct bdev *base, struct error *err)
{
	struct bdev_open_options options = {
		.access = bdev_shape(base).read_only ? BDEV_ACCESS_CLAIM_READ : BDEV_ACCESS_CLAIM,
		.user = declaration->ops->user,
		.is_declaration = true,
		.needs_contents = declaration->ops->needs_contents,
		.event_wait = base_event_wait,
		.replaced = base_replaced,
		.cache_lost = base_lost_cache,
		.arg = declaration,
	};
	int rc = declaration->base ? 0 : bdev_open_wait(base, &options, &declaration->base, err);

	if (!rc)
		rc = declaration->ops->build_wait(declaration, err);
	if (!rc) {
		bdev_skip_examine(bdev_of(declaration->base), false);
		bdev_waiter_stop(&declaration->waiter);
		follow_base(declaration);
		return 0;
	}
	if (!declaration->ops->keeps_base)
		dismantle_wait(declaration);
	return error_prefix(err, "bdev %s cannot have %s", declaration->waiter.name,
			    declaration->ops->user);
}

/* A guest that is to have the base comes first, in whatever order the two are restored. */
static void take_wait(struct bdev_waiter *waiter, struct bdev *base)
{
	struct bdev_declaration *declaration =
		container_of(waiter, struct bdev_declaration, waiter);
	struct error err;

	bdev_declaration_lock_wait(declaration);
	if (!is_built(declaration) && !declaration->ref.going &&
	    (!declaration->base && bdev_is_reserved(base)
		     ? error_set(&err, -EPERM, "bdev %s cannot have %s: it is a controller's disk",
				 base->name, declaration->ops->user)
		     : build_wait(declaration, base, &err)))
		bdev_waiter_blocked(waiter, &err);
	/* One that it keeps may have come by an alias, which can change. */
	if (declaration->base && strcmp(waiter->name, bdev_of(declaration->base)->name) != 0)
		follow_base(declaration);
	bdev_declaration_unlock(declaration);
}

static bool makes_name(const struct bdev_declaration *declaration, const char *name)
{
	return declaration->ops->only_name ? !strcmp(declaration->ops->only_name(declaration), name)
					   : declaration->ops->makes_name(declaration, name);
}

/* Of two that want one name, a restart might let the other have it. */
static int check_names(const struct bdev_declaration *declaration, struct error *err)
{
	const struct bdev_declaration *other;

	list_for_each(other, &declarations, link)
		if (other != declaration && other->ops->only_name &&
		    makes_name(declaration, other->ops->only_name(other)))
			return error_set(err, -EEXIST, "File exists: '%s' names %s",
					 other->ops->only_name(other), other->ops->user);
	return 0;
}

int bdev_declare_wait(struct bdev_declaration *declaration, const struct bdev_declaration_ops *ops,
		      const char *base_name, struct error *err)
{
	struct bdev *base = bdev_find(base_name);

	*declaration = (struct bdev_declaration){
		.ops = ops,
		.given_name = string_copy(base_name),
		.waiter = {.rank = BDEV_RANK_STACK, .take_wait = take_wait, .by_name = true},
	};
	bdev_waiter_init(&declaration->waiter, base_name, NULL, NULL);
	list_init(&declaration->bdevs);
	list_append(&declarations, &declaration->link);
	bdev_declaration_lock_wait(declaration);

	/* A split's names can have changed since, with the base that a move had given it. */
	int rc = config_is_loading() ? 0 : check_names(declaration, err);

	if (!rc && base)
		rc = build_wait(declaration, base, err);
	else if (!rc)
		bdev_waiter_start(&declaration->waiter);
	if (rc) {
		dismantle_wait(declaration);
		retire(declaration);
	} else {
		config_add(&declaration->config, ops->kind, NULL);
	}
	bdev_declaration_unlock(declaration);
	return rc;
}

static bool is_base_of_any(const char *name)
{
	const struct bdev_declaration *declaration;

	list_for_each(declaration, &declarations, link)
		if (!strcmp(declaration->waiter.name, name))
			return true;
	return false;
}

static void withdraw_wait(struct bdev_declaration *declaration)
{
	bdev_declaration_lock_wait(declaration);
	/* What guests wrote through its bdevs stays on the base. */
	if (declaration->base && !bdev_of(declaration->base)->read_only)
		bdev_skip_examine(bdev_of(declaration->base), true);
	dismantle_wait(declaration);
	retire(declaration);
	if (!is_base_of_any(declaration->waiter.name))
		shape_forget_ancestor(declaration->waiter.name);
	bdev_declaration_unlock(declaration);
}

int bdev_withdraw_wait(struct bdev_declaration *declaration, struct error *err)
{
	const struct declared_bdev *disk;

	list_for_each(disk, &declaration->bdevs, link)
		if (bdev_guard_removal(&disk->bdev, err))
			return -EACCES;
	withdraw_wait(declaration);
	return 0;
}

/* With no `ops`, of any kind. */
struct bdev_declaration *bdev_declaration_next(const struct bdev_declaration_ops *ops,
					       const struct bdev_declaration *previous)
{
	ASSERT_CONTROL_THREAD();
	for (struct list *node = previous ? previous->link.next : declarations.next;
	     node != &declarations; node = node->next) {
		struct bdev_declaration *declaration =
			container_of(node, struct bdev_declaration, link);

		if (!ops || declaration->ops == ops)
			return declaration;
	}
	return NULL;
}

struct bdev_declaration *bdev_declaration_get(const struct bdev_declaration_ops *ops,
					      const char *name, struct error *err)
{
	const struct bdev *bdev = bdev_find(name);
	struct bdev_declaration *declaration = NULL;

	while ((declaration = bdev_declaration_next(ops, declaration)))
		if (makes_name(declaration, bdev ? bdev->name : name))
			return declaration;
	error_set(err, -ENODEV, "No such device: '%s' is not %s", name, ops->user);
	return NULL;
}

int bdev_declaration_delete_wait(const struct bdev_declaration_ops *ops, const char *name,
				 struct error *err)
{
	struct bdev_declaration *declaration = bdev_declaration_get(ops, name, err);

	if (!declaration)
		return -ENODEV;

	AUTO_FREE char *own_name = string_copy(ops->only_name(declaration));

	if (bdev_withdraw_wait(declaration, err))
		return err->code;
	bdev_settings_forget(own_name, 0);
	return 0;
}

void bdev_declaration_follow_size_wait(struct bdev_declaration *declaration)
{
	struct declared_bdev *disk = list_first(&declaration->bdevs, struct declared_bdev, link);
	struct error err;

	if (disk &&
	    bdev_resize_wait(&disk->bdev, bdev_shape(bdev_of(declaration->base)).size, &err))
		log_error("%s", err.message);
}

const char *bdev_declaration_stem(const struct bdev_declaration *declaration)
{
	return declaration->base ? bdev_ancestor(bdev_of(declaration->base)).name
				 : shape_ancestor_name(declaration->waiter.name);
}

bool bdev_declaration_is_on(const struct bdev_declaration *declaration, const char *name)
{
	const struct bdev *base = bdev_find(name);

	if (base)
		return bdev_find(declaration->waiter.name) == base;
	return !strcmp(declaration->waiter.name, name) ||
	       (!declaration->base && !strcmp(declaration->given_name, name));
}

static const char *awaited_base(const char *name)
{
	const struct bdev_declaration *declaration;

	list_for_each(declaration, &declarations, link)
		if (!is_built(declaration) && makes_name(declaration, name))
			return declaration->waiter.name;
	return NULL;
}

static void shutdown_wait(void)
{
	while (!list_is_empty(&declarations))
		withdraw_wait(bdev_declaration_next(NULL, NULL));
}

static struct bdev_module module = {.awaited_base = awaited_base, .shutdown_wait = shutdown_wait};

static CONSTRUCTOR void add_module(void)
{
	bdev_module_add(&module);
}
