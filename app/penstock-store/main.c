/* penstock-store: looks at a volume store in a file or on a device, with no daemon. It never
 * writes. */
#include <fcntl.h>
#include <inttypes.h>
#include <penstock/app.h>
#include <penstock/image_lock.h>
#include <penstock/log.h>
#include <penstock/lvstore.h>
#include <penstock/rpc_runtime.h>
#include <stdio.h>
#include <string.h>

enum { EXIT_DAMAGED = 1, EXIT_UNREAD = 2 };

static const char help[] =
	"Usage: penstock-store check|info PATH\n"
	"\n"
	"  check  Verify the metadata of the volume store in that file or on that device.\n"
	"  info   Describe the store and its volumes, as JSON.\n"
	"\n"
	"The status is 0 for a sound store, 1 for a damaged one, and 2 where none could be read.\n";

struct job {
	const char *path;
	bool only_check;
	int status;
};

/* Keeps a daemon from changing the store under us. Returns the descriptor that has the lock. */
static int lock_out_writers(const char *path, struct error *err)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);

	if (fd < 0)
		return error_set(err, -errno, "cannot open %s: %m", path);
	if (image_lock_to_read(fd) == -EAGAIN) {
		close_fd(&fd);
		return error_set(
			err, -EBUSY,
			"%s is in use; stop the daemon, or ask it with bdev_lvol_get_lvols", path);
	}
	return fd;
}

static json_t *describe_volume_wait(struct lvol *volume)
{
	struct lvol_info info = lvol_info(volume);
	struct lvol_usage usage;

	lvol_usage_wait(volume, &usage);
	return json_pack("{s:s, s:o, s:o, s:b, s:b, s:b, s:s*, s:o*, s:o, s:o}", "name",
			 lvol_name(volume), "uuid", rpc_json_uuid(lvol_uuid(volume)), "size",
			 rpc_json_u64(info.size), "thin", info.thin, "read_only", info.read_only,
			 "snapshot", info.is_snapshot, "parent",
			 info.parent ? lvol_name(info.parent) : NULL, "image_uuid",
			 info.image_uuid ? rpc_json_uuid(info.image_uuid) : NULL,
			 "num_own_clusters", rpc_json_u64(usage.own_clusters),
			 "num_shared_clusters", rpc_json_u64(usage.shared_clusters));
}

static void print_info_wait(const struct lvstore *store, bool damaged)
{
	struct lvstore_info info = lvstore_info(store);
	json_t *volumes = json_array();
	struct lvol *volume;

	for (size_t i = 0; (volume = lvstore_volume_at(store, i)); i++)
		json_array_append_new(volumes, describe_volume_wait(volume));

	json_auto_t *all = json_pack(
		"{s:s, s:o, s:i, s:b, s:i, s:i, s:i, s:o, s:o, s:i, s:i, s:o}", "name",
		lvstore_name(store), "uuid", rpc_json_uuid(lvstore_uuid(store)), "format_version",
		info.version, "damaged", damaged, "block_size", info.block_size, "cluster_size",
		info.cluster_size, "granule_size", info.granule_size, "total_data_clusters",
		rpc_json_u64(info.total_clusters), "free_clusters",
		rpc_json_u64(info.free_clusters), "journal_blocks_to_replay", info.replayed_blocks,
		"journal_blocks_to_drop", info.dropped_blocks, "volumes", volumes);

	json_dumpf(all, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII);
	putchar('\n');
}

static int look_wait(void *arg, struct error *err)
{
	struct job *job = arg;
	json_auto_t *params = json_pack("{s:s, s:o, s:b}", "name", "image", "filename",
					rpc_json_text(job->path), "readonly", true);
	json_auto_t *name = NULL;
	struct lvstore *store;
	int rc;

	bdev_auto_examine = false;
	if ((rc = rpc_call_wait("bdev_aio_create", params, &name, err)) < 0)
		return rc;
	if ((rc = lvstore_open_wait(bdev_find("image"), LVSTORE_INSPECT, &store, err)) < 0) {
		job->status = rc == -EUCLEAN || rc == -ERANGE ? EXIT_DAMAGED : EXIT_UNREAD;
		return error_prefix(err, "%s", job->path);
	}

	bool damaged = lvstore_info(store).damage_count;

	if (!damaged && (rc = lvstore_audit_wait(store, err)) == -EUCLEAN) {
		log_error("volume store %s is damaged: %s", lvstore_name(store), err->message);
		damaged = true;
		rc = 0;
	}

	char shown[LVSTORE_NAME_SIZE * TEXT_ESCAPE_GROWTH];

	text_escape(shown, sizeof(shown), lvstore_name(store));
	if (rc == 0 && job->only_check)
		printf("volume store %s is %s\n", shown, damaged ? "damaged" : "sound");
	else if (rc == 0)
		print_info_wait(store, damaged);
	lvstore_unlock(store);
	if (rc == 0 && fflush(stdout) != 0)
		rc = error_set(err, -EIO, "cannot print: %m");
	if (rc == 0)
		job->status = damaged ? EXIT_DAMAGED : EXIT_SUCCESS;
	return rc;
}

int main(int argc, char **argv)
{
	if (argc == 2 && (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0))
		return fputs(help, stdout) < 0;
	if (argc != 3 || (strcmp(argv[1], "check") != 0 && strcmp(argv[1], "info") != 0)) {
		fputs(help, stderr);
		return EXIT_UNREAD;
	}

	struct job job = {argv[2], strcmp(argv[1], "check") == 0, EXIT_UNREAD};
	struct app_options options = {
		.name = "penstock-store", .no_huge = true, .main_wait = look_wait, .arg = &job};
	struct error err;
	int lock_fd = lock_out_writers(job.path, &err);

	log_set_level(LOG_LEVEL_WARNING);
	if (lock_fd < 0 || app_run(&options, &err) < 0)
		log_error("%s", err.message);
	close_fd(&lock_fd);
	return job.status;
}
