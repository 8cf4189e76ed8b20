/*
 * Images on network file systems, which may be mounted after the daemon has started. Until then the
 * mount point is a local folder, and a file that has strayed into it is not the guest's disk. So
 * the state file notes which images were on the network, and those are tried until they are again.
 */
#include "file.h"

#include <libgen.h>
#include <linux/magic.h>
#include <penstock/rpc.h>
#include <string.h>
#include <sys/statfs.h>

#define NOTE "on_network"

static bool is_network(const struct statfs *system)
{
	static const uint32_t kinds[] = {NFS_SUPER_MAGIC, CIFS_SUPER_MAGIC, SMB2_SUPER_MAGIC,
					 CEPH_SUPER_MAGIC, FUSE_SUPER_MAGIC};

	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
		if ((uint32_t)system->f_type == kinds[i])
			return true;
	return false;
}

bool image_is_on_network(const struct image *image)
{
	struct statfs system;

	return fstatfs(image->fd, &system) == 0 && is_network(&system);
}

int file_check_mounted(const char *path, struct error *err)
{
	AUTO_FREE char *copy = path_absolute(path);
	struct statfs system;
	bool exists = true;

	for (char *place = copy; statfs(place, &system) < 0; place = dirname(place)) {
		if (errno != ENOENT || !strcmp(place, "/"))
			return error_set(err, -errno, "cannot reach %s: %m", path);
		exists = false;
	}
	if (!is_network(&system))
		return error_set(err, -ENOTCONN,
				 "%s was on a network file system, which is not mounted; if the "
				 "file has moved for good, create its bdev again",
				 path);
	/* One that appears later may be a copy that is only half made. */
	if (!exists)
		return error_set(err, RPC_PEER_LACKS_IT, "%s has gone from its network file system",
				 path);
	return 0;
}

void file_note_network(const struct file_disk *disk, json_t *params)
{
	if (disk->is_on_network)
		json_object_set_new(params, CONFIG_IDENTITY, json_pack("{sb}", NOTE, true));
}

bool file_was_on_network(const json_t *identity)
{
	return json_is_true(json_object_get(identity, NOTE));
}
