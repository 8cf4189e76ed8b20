/*
 * New parents. The model works out what the volume and its descendants may hold afterwards. After a
 * crash, the volume's parent says whether all of them hold that, or all what they held before.
 */
#include "sim.h"

#include <string.h>

static struct {
	struct volume *top; /* NULL unless the outcome is still to be looked at */
	const struct volume *parent;
	const struct bdev *image;
	bool changes[SIM_VOLUMES];
	struct sector after[SIM_VOLUMES][MAX_SECTORS];
} graft;

static struct volume *parent_of(const struct volume *volume)
{
	const struct lvol *parent = lvol_info(volume_find(volume)).parent;

	for (struct volume *other = volumes; parent && other < volumes + SIM_VOLUMES; other++)
		if (other->existence && volume_find(other) == parent)
			return other;
	return NULL;
}

static void close_family_wait(struct volume *volume)
{
	graft.changes[volume - volumes] = true;
	volume_close_wait(volume);
	for (struct volume *child = volumes; child < volumes + SIM_VOLUMES; child++)
		if (child->existence && parent_of(child) == volume)
			close_family_wait(child);
}

static bool may_be_alike(const struct sector *one, const struct sector *other)
{
	for (unsigned i = 0; i < one->count; i++)
		if (model_ever_held(other, one->values[i].stamp))
			return true;
	return false;
}

static bool may_read_image(const struct sector *sector)
{
	for (unsigned i = 0; i < sector->count; i++)
		if (sector->values[i].stamp < stamp_of(FIRST_GUEST_WRITE_NUMBER, 0))
			return true;
	return false;
}

static bool any_streams(void)
{
	for (const struct volume *volume = volumes; volume < volumes + SIM_VOLUMES; volume++)
		if (volume->existence && lvol_stream_job(volume_find(volume)))
			return true;
	return false;
}

/* The store says which clusters are its own, and the model which of them must be. */
static void foresee(const struct volume *volume, const struct sector *above)
{
	const struct lvol *lvol = volume_find(volume);
	const struct volume *old_parent = parent_of(volume);
	struct sector *after = graft.after[volume - volumes];
	bool has_image = lvol_info(lvol).image_uuid, is_filling = has_image && any_streams();

	for (unsigned i = 0; i < used_sectors(); i++) {
		const struct sector *before = &volume->sectors[i];
		unsigned cluster = sector_number(i) / cluster_sectors;
		bool own = lvol_own_clusters(lvol, cluster / 64) & BIT(cluster % 64);

		if (!own && (old_parent ? !may_be_alike(before, &old_parent->sectors[i])
					: !may_read_image(before)))
			FAIL("cluster %u of %s is not counted as its own", cluster, volume->name);
		after[i].count = 0;
		if (own || is_filling)
			after[i] = *before;
		if (!own || (has_image && may_read_image(before)))
			model_add_all(&after[i], &above[i]);
	}
	for (const struct volume *child = volumes; child < volumes + SIM_VOLUMES; child++)
		if (child->existence && parent_of(child) == volume)
			foresee(child, after);
}

void graft_learn_outcome(void)
{
	if (!graft.top)
		return;

	struct lvol_info info = lvol_info(volume_find(graft.top));
	bool happened = graft.parent
				? info.parent == volume_find(graft.parent)
				: !info.parent && info.image_uuid &&
					  uuid_compare(info.image_uuid, graft.image->uuid) == 0;

	for (unsigned i = 0; i < SIM_VOLUMES && happened; i++) {
		if (!graft.changes[i])
			continue;
		memcpy(volumes[i].sectors, graft.after[i], used_sectors() * sizeof(struct sector));
		volumes[i].is_streamed = false;
	}
	tally.grafts += happened;
	graft.top = NULL;
}

static void try_wait(struct volume *volume, const struct volume *parent, unsigned image)
{
	static struct sector image_sectors[MAX_SECTORS];
	struct lvol *lvol = volume_find(volume);

	for (unsigned i = 0; !parent && i < used_sectors(); i++)
		model_set(&image_sectors[i], image_stamp(image, sector_number(i)));
	foresee(volume, parent ? parent->sectors : image_sectors);

	int rc = parent ? lvol_set_parent_wait(lvol, volume_find(parent), &admin_error)
			: lvol_set_image_wait(lvol, image_at(image), &admin_error);

	if (rc == -EEXIST || rc == -ELOOP)
		return;
	graft.top = volume;
	graft.parent = parent;
	graft.image = image_at(image);
	admin_succeeded_wait(rc);
	tally.grafts_cut += device_crashed() != CRASH_NONE;
	if (!device_crashed())
		graft_learn_outcome();
}

void graft_try_wait(struct volume *volume, const struct volume *parent)
{
	for (const struct volume *any = volumes; any < volumes + SIM_VOLUMES; any++)
		if (any->existence && !any->desc)
			return;
	if (volume == parent || !lvol_info(volume_find(volume)).thin)
		return;
	memset(graft.changes, 0, sizeof(graft.changes));
	close_family_wait(volume);
	if (admin_succeeded_wait(
		    lvstore_settle_wait(lvol_store(volume_find(volume)), &admin_error)))
		try_wait(volume, parent, random_below(IMAGE_COUNT));
	for (unsigned i = 0; i < SIM_VOLUMES; i++)
		if (graft.changes[i])
			volume_open_wait(&volumes[i]);
}
