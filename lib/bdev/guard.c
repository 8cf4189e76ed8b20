/* Who would lose a disk, and who would share one. */
#include "internal.h"

#include <penstock/bdev_guard.h>
#include <string.h>

/* A volume is named by its UUID, but the operator knows its alias. */
const char *guard_name_of(const struct bdev *bdev)
{
	return bdev_alias(bdev) ?: bdev->name;
}

/* Users. */

struct users {
	const struct bdev_desc *named; /* one whose guest is running, if there is one */
	unsigned count;
};

/* Returns whether it has other users too, as a base has. */
static bool count_exports(const struct bdev *bdev, struct users *users)
{
	const struct bdev_desc *desc;
	bool has_others = false;

	list_for_each(desc, &bdev->descs, link) {
		has_others |= !desc->options.is_export;
		if (!desc->options.is_export || desc->closing)
			continue;
		if (!users->count++ || (desc->active && !users->named->active))
			users->named = desc;
	}
	return has_others;
}

int bdev_guard_users(const struct bdev *bdev, const char *loss, struct error *err)
{
	struct users users = {0};

	if (!list_is_linked(&bdev->link)) /* a module's disk that is not a bdev yet, or any more */
		return 0;
	if (count_exports(bdev, &users))
		for (const struct bdev *top = NULL; (top = bdev_next(top));)
			if (top != bdev && bdev_stands_on(top, bdev))
				count_exports(top, &users);
	if (!users.count)
		return 0;

	const struct bdev *served = users.named->bdev;
	AUTO_FREE char *base = string_printf(" from %s", guard_name_of(bdev));
	AUTO_FREE char *others = string_printf(", and so would %u more", users.count - 1);

	return guard_check(err, "%s, which serves %s%s%s, would %s%s", users.named->options.user,
			   guard_name_of(served), served == bdev ? "" : base,
			   users.named->active ? " to a running guest" : "", loss,
			   users.count > 1 ? others : "");
}

/* Two ways to the same data. Above one bdev, claims leave no more than one way to each block. */

static bool overlap(const struct bdev *one, const struct bdev *other)
{
	return !uuid_compare(one->place.medium, other->place.medium) &&
	       one->place.offset < other->place.offset + other->size &&
	       other->place.offset < one->place.offset + one->size;
}

bool bdev_stands_on_twins(const struct bdev *one, const struct bdev *other)
{
	for_each_base(base, one)
		if (bdev_stands_on_twins(other, base->bdev))
			return true;
	for_each_base(base, other)
		if (!one->height && bdev_stands_on_twins(one, base->bdev))
			return true;
	return one != other && !uuid_is_null(one->place.medium) && overlap(one, other);
}

int guard_new_bdev(struct bdev *bdev, struct error *err)
{
	if (bdev->height)
		return 0;
	if (uuid_is_null(bdev->place.medium))
		uuid_copy(bdev->place.medium, bdev->identity.origin);
	if (uuid_is_null(bdev->place.medium))
		return 0;
	for (struct bdev *other = NULL; (other = bdev_next(other));) {
		if (!overlap(bdev, other) || (bdev->read_only && other->read_only))
			continue;
		if (!bdev->has_twin &&
		    guard_check(
			    err,
			    "bdev %s would share its data with bdev %s, so each would change under the other's users",
			    bdev->name, other->name))
			return -EACCES;
		bdev->has_twin = other->has_twin = true;
	}
	return 0;
}

static const struct bdev_desc *find_writer(const struct bdev *bdev, const struct bdev_desc *but)
{
	const struct bdev_desc *desc;

	list_for_each(desc, &bdev->descs, link)
		if (desc != but && desc->options.is_export && !desc->closing &&
		    access_writes(desc->options.access))
			return desc;
	return NULL;
}

static const struct bdev_desc *find_writer_above(const struct bdev *bdev,
						 const struct bdev_desc *but)
{
	const struct bdev_desc *found = NULL;

	for (const struct bdev *top = NULL; !found && (top = bdev_next(top));)
		if (bdev_stands_on(top, bdev))
			found = find_writer(top, but);
	return found;
}

/* One that writes by way of a twin of `bdev`, or of what that stands on. */
static const struct bdev_desc *find_writer_beside(const struct bdev *bdev,
						  const struct bdev_desc *but)
{
	const struct bdev_desc *found = NULL;

	for_each_base(base, bdev)
		if (!found && access_writes(base->options.access))
			found = find_writer_beside(base->bdev, but);
	for (const struct bdev *twin = NULL; bdev->has_twin && !found && (twin = bdev_next(twin));)
		if (twin != bdev && overlap(bdev, twin))
			found = find_writer_above(twin, but);
	return found;
}

int guard_new_writer(const struct bdev_desc *desc, struct error *err)
{
	const struct bdev_desc *other =
		find_writer(desc->bdev, desc) ?: find_writer_beside(desc->bdev, desc);

	if (!other)
		return 0;
	return guard_check(
		err,
		"%s would write to %s while %s writes to %s, and two guests on one disk destroy its file system",
		desc->options.user, guard_name_of(desc->bdev), other->options.user,
		other->bdev == desc->bdev ? "it too" : guard_name_of(other->bdev));
}
