/*
 * A drive's UUIDs. A namespace's is its NGUID, or else its own UUID; but cheap drives repeat those,
 * and even their serial numbers. That shows only when a second such twin comes. Both then get UUIDs
 * from what does tell them apart, so the outcome is the same in either order.
 *
 * Guests may be tied to the first twin already, so it keeps the identity that it had alone. Both
 * save a note of that in `twins`, by namespace, or the second would pass for the first whenever
 * that is missing, or the two change places. A note is an object with:
 *
 *	"owner"		the mark of the twin that has kept its identity
 *	"by_address"	true where marks are addresses, since the serial numbers are the same
 *
 * A note that is just `true` is a second twin's that goes by its address, beside a first that has
 * no note and keeps the identifier as its UUID.
 */
#include "drive.h"

#include <string.h>

static const uint8_t *identifier_of(const struct nvme_namespace *ns)
{
	return uuid_is_null(ns->nguid) ? ns->uuid : ns->nguid;
}

/* What it is called while it has no twin. */
static void plain_uuid(uuid_t uuid, const struct disk *disk)
{
	uuid_copy(uuid, identifier_of(&disk->ns));
	if (uuid_is_null(uuid))
		namespace_derive_uuid(uuid, drive_of(disk)->info, disk->ns.id, "");
}

/* With the serial number, or a twin that replaced the drive would be given its guests. */
static void plain_identity(struct disk *disk, const uuid_t plain)
{
	const char *serial = drive_of(disk)->info->serial;

	uuid_generate_sha1(disk->bdev.identity.uuid, plain, serial, strlen(serial));
}

static const json_t *note_of(const struct disk *disk)
{
	AUTO_FREE char *key = string_printf("%u", disk->ns.id);

	return json_object_get(drive_of(disk)->settings.twins, key);
}

static void set_note(const struct disk *disk, json_t *note)
{
	AUTO_FREE char *key = string_printf("%u", disk->ns.id);

	json_object_set(drive_of(disk)->settings.twins, key, note);
	config_changed(&drive_of(disk)->config);
}

static bool goes_by_address(const json_t *note)
{
	return !json_is_object(note) || json_is_true(json_object_get(note, "by_address"));
}

/* Namespaces of one drive may be twins too. */
static char *mark_of(const struct disk *disk, bool by_address)
{
	const struct nvme_info *info = drive_of(disk)->info;

	return string_printf("%s/%u", by_address ? info->link->address : info->serial, disk->ns.id);
}

static void twin_uuid(uuid_t uuid, const struct disk *disk, const json_t *note)
{
	const struct nvme_info *info = drive_of(disk)->info;

	namespace_derive_uuid(uuid, info, disk->ns.id,
			      goes_by_address(note) ? info->link->address : "twin");
}

static bool is_owner(const struct disk *disk, const json_t *note)
{
	const char *owner = json_string_value(json_object_get(note, "owner"));
	AUTO_FREE char *mark = mark_of(disk, goes_by_address(note));

	return owner && !strcmp(owner, mark);
}

/* Where there are several, one with a note of its own is preferred. */
static struct disk *find_twin(const struct disk *disk, const uuid_t plain)
{
	struct disk *other, *found = NULL;
	const struct drive *drive;
	uuid_t uuid;

	list_for_each(drive, &drives, link) {
		list_for_each(other, &drive->disks, link) {
			if (other == disk || other->bdev.ref.going)
				continue;
			plain_uuid(uuid, other);
			if (!uuid_compare(uuid, plain) && (!found || !note_of(found)))
				found = other;
		}
	}
	return found;
}

static void pair_up(struct disk *disk, struct disk *first)
{
	const json_t *known = note_of(first);
	bool by_address = drive_of(first) != drive_of(disk) &&
			  !strcmp(drive_of(first)->info->serial, drive_of(disk)->info->serial);
	AUTO_FREE char *owner = mark_of(first, by_address);
	json_auto_t *note = known ? json_deep_copy(known)
				  : json_pack("{ss sb}", "owner", owner, "by_address", by_address);
	uuid_t uuid;

	set_note(disk, note);
	if (known)
		return;
	set_note(first, note);
	twin_uuid(uuid, first, note);
	bdev_change_uuid(&first->bdev, uuid);
	log_warning("bdevs %s and %s have the same identifier, so each gets a UUID from its %s",
		    first->bdev.name, disk->bdev.name, by_address ? "address" : "serial number");
}

int disk_choose_uuid(struct disk *disk, struct error *err)
{
	struct bdev *bdev = &disk->bdev;
	uuid_t plain;

	plain_uuid(plain, disk);

	struct disk *twin = find_twin(disk, plain);
	bool is_taken = uuid_names_a_bdev(plain);

	if ((twin || is_taken) && disk->ns.shared)
		return error_set(err, -EEXIST,
				 "namespace %u is attached already through another controller, and "
				 "only NVMe/TCP has multipath",
				 disk->ns.id);
	/* Beside a twin that has a note of `true`, the place of the first is free. */
	if (!note_of(disk) && twin && !json_is_true(note_of(twin)))
		pair_up(disk, twin);
	else if (!note_of(disk) && is_taken)
		set_note(disk, json_true());
	if (!note_of(disk)) {
		uuid_copy(bdev->uuid, plain);
		plain_identity(disk, plain);
		return 0;
	}
	twin_uuid(bdev->uuid, disk, note_of(disk));
	if (uuid_names_a_bdev(bdev->uuid)) { /* a third, with the serial number of one of those */
		set_note(disk, json_true());
		twin_uuid(bdev->uuid, disk, json_true());
	}
	if (is_owner(disk, note_of(disk)))
		plain_identity(disk, plain);
	return 0;
}
