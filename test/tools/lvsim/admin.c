/*
 * The operator: one operation at a time, while the guests go on. One that a crash interrupts may
 * have happened or not; one that has returned is durable.
 */
#include "sim.h"

#include <penstock/job.h>
#include <stdio.h>

struct error admin_error;
static struct lvstore *the_store;

static uint64_t bytes_of(unsigned clusters)
{
	return (uint64_t)clusters * cluster_sectors * SECTOR_SIZE;
}

/* An operation that has failed may still be on the disk, until the store has been repaired. */
static void revive_wait(void)
{
	tally.revivals += lvstore_info(the_store).read_only && !device_crashed();
	while (!device_crashed() && lvstore_revive_wait(the_store, NULL) < 0)
		continue;
}

/* Only a lack of space, a crash or a disk in trouble is an excuse. */
bool admin_succeeded_wait(int rc)
{
	if (rc < 0 && rc != -ENOSPC && !device_crashed() && !device_had_trouble())
		FAIL("%s", admin_error.message);
	if (rc < 0 && device_had_trouble())
		revive_wait();
	tally.operations++;
	return rc == 0 && !device_crashed();
}

static void begin_volume(struct volume *volume, const struct volume *like)
{
	static unsigned serial;

	snprintf(volume->name, sizeof(volume->name), "v%u", serial++);
	volume->existence = UNCERTAIN;
	volume->read_only = volume->is_streamed = false;
	for (unsigned i = 0; i < used_sectors(); i++) {
		volume->sectors[i].count = 0;
		if (like)
			model_add_all(&volume->sectors[i], &like->sectors[i]);
	}
}

static void end_volume_wait(struct volume *volume, int rc)
{
	if (admin_succeeded_wait(rc)) {
		volume->existence = PRESENT;
		volume_open_wait(volume);
	} else if (!device_crashed()) {
		volume->existence = ABSENT;
	}
}

static void create_wait(struct lvstore *store, struct volume *volume, bool is_clone)
{
	unsigned image = random_below(IMAGE_COUNT);
	struct lvol *created;

	begin_volume(volume, NULL);
	for (unsigned i = 0; i < used_sectors(); i++)
		model_set(&volume->sectors[i], is_clone ? image_stamp(image, sector_number(i)) : 0);
	end_volume_wait(volume,
			is_clone ? lvol_clone_image_wait(store, image_at(image), volume->name,
							 &created, &admin_error)
				 : lvol_create_wait(store, volume->name, bytes_of(VOLUME_CLUSTERS),
						    !random_one_in(4), &created, &admin_error));
}

static void derive_wait(struct volume *volume, struct volume *from)
{
	struct lvol *created;
	int rc;

	begin_volume(volume, from);
	if (from->read_only) {
		rc = lvol_clone_wait(volume_find(from), volume->name, &created, &admin_error);
	} else {
		volume->read_only = true;
		from->snapshot = volume;
		rc = lvol_snapshot_wait(volume_find(from), volume->name, &created, &admin_error);
		from->snapshot = NULL;
	}
	end_volume_wait(volume, rc);
}

/* Of as many writable volumes as there are places for. */
static void snapshot_group_wait(void)
{
	struct lvol_snapshot orders[SIM_VOLUMES];
	struct volume *sources[SIM_VOLUMES], *place = volumes, *end = volumes + SIM_VOLUMES;
	size_t count = 0;

	for (struct volume *from = volumes; from < end; from++) {
		while (place < end && place->existence)
			place++;
		if (place == end || !from->desc || from->read_only)
			continue;
		begin_volume(place, from);
		place->read_only = true;
		from->snapshot = place;
		sources[count] = from;
		orders[count++] = (struct lvol_snapshot){volume_find(from), place->name, NULL};
	}

	int rc = count ? lvol_snapshots_wait(orders, count, &admin_error) : 0;
	struct volume *snapshots[SIM_VOLUMES];

	for (size_t i = 0; i < count; i++) {
		snapshots[i] = sources[i]->snapshot;
		sources[i]->snapshot = NULL;
	}

	bool happened = admin_succeeded_wait(rc), is_uncertain = !happened && device_crashed();

	for (size_t i = 0; i < count; i++) {
		snapshots[i]->existence = happened ? PRESENT : is_uncertain ? UNCERTAIN : ABSENT;
		snapshots[i]->fate = is_uncertain ? snapshots[0] : NULL;
		if (happened)
			volume_open_wait(snapshots[i]);
	}
	tally.groups_cut += is_uncertain && count > 1;
}

static void delete_wait(struct volume *volume)
{
	volume_close_wait(volume);
	volume->existence = UNCERTAIN;

	int rc = lvol_delete_wait(volume_find(volume), &admin_error);

	CHECK(rc != -ENOSPC || device_had_trouble());
	if (admin_succeeded_wait(rc))
		volume->existence = ABSENT;
	else if (!device_crashed())
		volume->existence = PRESENT;
}

/* From that sector on, the volume takes the contents of `from` if the operation has happened. */
static void replace_sectors_wait(struct volume *volume, unsigned first, const struct volume *from,
				 int rc)
{
	bool happened = admin_succeeded_wait(rc);
	struct sector zeros;

	model_set(&zeros, 0);
	for (unsigned i = first; i < used_sectors() && (happened || device_crashed()); i++) {
		if (happened)
			volume->sectors[i].count = 0;
		model_add_all(&volume->sectors[i], from ? &from->sectors[i] : &zeros);
	}
}

static void revert_wait(struct volume *volume, const struct volume *snapshot)
{
	volume_close_wait(volume);

	int rc = lvol_revert_wait(volume_find(volume), volume_find(snapshot), &admin_error);

	volume->is_streamed = false; /* it may have an image again */
	if (rc != -EINVAL)	     /* they are strangers */
		replace_sectors_wait(volume, 0, snapshot, rc);
	volume_open_wait(volume);
}

/* A thick volume may find that its space has gone to others meanwhile. */
void admin_restore_size_wait(struct volume *volume)
{
	struct lvol *lvol = volume_find(volume);

	if (lvol_info(lvol).size < bytes_of(VOLUME_CLUSTERS) &&
	    !admin_succeeded_wait(
		    lvol_resize_wait(lvol, bytes_of(VOLUME_CLUSTERS), &admin_error)) &&
	    !device_crashed())
		delete_wait(volume);
	if (volume->existence == PRESENT &&
	    (device_crashed() || lvol_info(lvol).size == bytes_of(VOLUME_CLUSTERS)))
		volume_open_wait(volume);
}

static void shrink_and_grow_wait(struct volume *volume)
{
	unsigned cut = random_between(1, USED_CLUSTERS - 1);

	volume_close_wait(volume);
	replace_sectors_wait(volume, used_sectors() - cut * cluster_sectors, NULL,
			     lvol_resize_wait(volume_find(volume), bytes_of(VOLUME_CLUSTERS - cut),
					      &admin_error));
	admin_restore_size_wait(volume);
}

static void run_job_wait(int (*run_wait)(struct lvol *volume, struct job *job, struct error *err),
			 struct lvol *lvol)
{
	struct job *job = job_begin(&(struct job_options){.kind = "simulation"});

	admin_succeeded_wait(job_end(job, run_wait(lvol, job, &admin_error), &admin_error));
}

static void start_stream_wait(struct volume *volume)
{
	if (admin_succeeded_wait(lvol_start_stream_wait(volume_find(volume), 0, &admin_error)))
		volume->is_streamed = true;
}

static void change_wait(struct volume *volume, const struct volume *other)
{
	struct lvol *lvol = volume_find(volume);
	struct lvol_info info = lvol_info(lvol);

	if (!volume->desc) /* a deletion has failed */
		delete_wait(volume);
	else if (random_one_in(3) && info.image_uuid && !lvol_stream_job(lvol))
		start_stream_wait(volume);
	else if (other->existence && other->read_only && random_one_in(3))
		graft_try_wait(volume, other);
	else if (random_one_in(12))
		graft_try_wait(volume, NULL);
	else if (random_one_in(8))
		run_job_wait(lvol_inflate_wait, lvol);
	else if (random_one_in(6) && (info.parent || info.image_uuid))
		run_job_wait(lvol_decouple_wait, lvol);
	else if (random_one_in(5) && !volume->read_only)
		shrink_and_grow_wait(volume);
	else if (random_one_in(2) && !volume->read_only && other->existence && other->read_only)
		revert_wait(volume, other);
	else if (volume->read_only || random_one_in(3))
		delete_wait(volume);
}

/* What makes clusters merge while they are being written. */
static void back_up_wait(struct volume *volume, struct volume *snapshot)
{
	derive_wait(snapshot, volume);
	guests_pass_time_wait(random_below(200));
	if (snapshot->existence == PRESENT && !device_crashed())
		delete_wait(snapshot);
}

void admin_act_wait(struct lvstore *store)
{
	struct volume *volume = &volumes[random_below(SIM_VOLUMES)];
	struct volume *other = &volumes[random_below(SIM_VOLUMES)];

	the_store = store;
	if (random_one_in(12))
		admin_succeeded_wait(lvstore_settle_wait(store, &admin_error));
	else if (random_one_in(24))
		admin_succeeded_wait(lvstore_audit_wait(store, &admin_error));
	else if (volume->existence)
		change_wait(volume, other);
	else if (other->existence && !other->desc)
		delete_wait(other);
	else if (random_one_in(6))
		snapshot_group_wait();
	else if (other->existence && !other->read_only && random_one_in(2))
		back_up_wait(other, volume);
	else if (other->existence)
		derive_wait(volume, other);
	else if (random_one_in(2))
		create_wait(store, volume, random_one_in(2));
}
