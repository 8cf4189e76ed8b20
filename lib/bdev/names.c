/* The one name space of bdevs' names, aliases and UUIDs, as a search tree. */
#include "internal.h"

#include <penstock/env.h>
#include <penstock/rpc.h>
#include <search.h>
#include <string.h>

#define LONGEST_NAME 255

struct bdev_name {
	char *text;
	struct bdev *bdev;
	struct bdev_name *next; /* of the same bdev; its own name comes first */
};

static void *tree;
static struct condition name_added;

static int compare(const void *a, const void *b)
{
	return strcmp(((const struct bdev_name *)a)->text, ((const struct bdev_name *)b)->text);
}

static struct bdev *look_up(const char *text)
{
	struct bdev_name **found = tfind(&(struct bdev_name){.text = (char *)text}, &tree, compare);

	return found ? (*found)->bdev : NULL;
}

struct bdev *bdev_find(const char *name)
{
	ASSERT_CONTROL_THREAD();

	struct bdev *bdev = look_up(name);

	return bdev && !bdev->ref.going ? bdev : NULL;
}

bool bdev_name_is_free(const char *name)
{
	return !look_up(name) && !config_pending(&bdev_kind, name) && !modules_awaited_base(name);
}

int bdev_check_name_is_free(const char *name, struct error *err)
{
	if (bdev_name_is_free(name))
		return 0;
	return error_set(err, -EEXIST, "File exists: the name '%s' is taken", name);
}

struct bdev *bdev_get(const char *name, struct error *err)
{
	struct bdev *bdev = bdev_find(name);

	if (!bdev)
		error_set(err, -ENODEV, "No such device: there is no bdev named '%s'", name);
	return bdev;
}

struct bdev *bdev_get_wait(const char *name, uint64_t timeout_us, struct error *err)
{
	uint64_t start_ticks = env_ticks(), waited_us = 0;

	while (!bdev_find(name) && waited_us < timeout_us) {
		if (rpc_query_wait(&name_added, timeout_us - waited_us) == -ECANCELED)
			break;
		waited_us = env_ticks_to_ns(env_ticks() - start_ticks) / 1000;
	}
	return bdev_get(name, err);
}

const char *bdev_alias_at(const struct bdev *bdev, unsigned index)
{
	const struct bdev_name *name = bdev->names->next;

	while (name && index--)
		name = name->next;
	return name ? name->text : NULL;
}

const char *bdev_alias(const struct bdev *bdev)
{
	char uuid[UUID_STR_LEN];

	uuid_unparse_lower(bdev->uuid, uuid);
	for (const struct bdev_name *name = bdev->names; name; name = name->next)
		if (name != bdev->names && strcmp(name->text, uuid) != 0)
			return name->text;
	return NULL;
}

int bdev_add_alias(struct bdev *bdev, const char *alias, struct error *err)
{
	ASSERT_CONTROL_THREAD();

	const struct bdev *other = look_up(alias);

	if (!*alias || strlen(alias) > LONGEST_NAME)
		return error_set(err, -EINVAL, "a bdev's name must have 1 to %d bytes",
				 LONGEST_NAME);
	if (other)
		return error_set(err, -EEXIST, "File exists: '%s' already names bdev %s%s", alias,
				 other->name, other->ref.going ? ", which is being removed" : "");

	struct bdev_name *name = zalloc(sizeof(*name)), **end = &bdev->names;

	*name = (struct bdev_name){.text = string_copy(alias), .bdev = bdev};
	if (!tsearch(name, &tree, compare))
		abort(); /* as zalloc() does */
	while (*end)
		end = &(*end)->next;
	*end = name;
	condition_broadcast(&name_added);
	if (list_is_linked(&bdev->link))
		waiters_name_added(alias);
	return 0;
}

static void remove_name(struct bdev_name **place)
{
	struct bdev_name *name = *place;

	*place = name->next;
	tdelete(name, &tree, compare);
	free(name->text);
	free(name);
	bdev_waiters_wake();
}

void bdev_remove_alias(struct bdev *bdev, const char *alias)
{
	ASSERT_CONTROL_THREAD();
	for (struct bdev_name **place = &bdev->names->next; *place; place = &(*place)->next) {
		if (!strcmp((*place)->text, alias)) {
			remove_name(place);
			return;
		}
	}
}

void bdev_change_uuid(struct bdev *bdev, const uuid_t uuid)
{
	char text[UUID_STR_LEN];

	uuid_unparse_lower(bdev->uuid, text);
	bdev_remove_alias(bdev, text);
	uuid_copy(bdev->uuid, uuid);
	uuid_unparse_lower(uuid, text);
	bdev_add_alias(bdev, text, NULL);
}

int names_add_all(struct bdev *bdev, struct error *err)
{
	char uuid[UUID_STR_LEN];
	const char *base = modules_awaited_base(bdev->name);

	if (base && !config_pending(&bdev_kind, bdev->name))
		return error_set(
			err, -EEXIST,
			"File exists: '%s' names a bdev that waits for its base, %s; delete that first",
			bdev->name, base);

	int rc = bdev_add_alias(bdev, bdev->name, err);

	uuid_unparse_lower(bdev->uuid, uuid);
	if (!rc && strcmp(uuid, bdev->name) != 0)
		rc = bdev_add_alias(bdev, uuid, err);
	if (rc)
		names_remove_all(bdev);
	return rc;
}

void names_remove_all(struct bdev *bdev)
{
	while (bdev->names)
		remove_name(&bdev->names);
}
