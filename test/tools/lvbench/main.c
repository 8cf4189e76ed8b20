/* lvbench [NAME]: runs that benchmark, or all of them. Its file goes in $TMPDIR. */
#include "bench.h"

#include "support/test.h"

#include <inttypes.h>
#include <penstock/app.h>
#include <penstock/env.h>
#include <penstock/log.h>
#include <penstock/rpc_runtime.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define GRANULE_SIZE (16 * KiB)

static struct error err;

_Noreturn void die(const char *message)
{
	fprintf(stderr, "lvbench: %s\n", message);
	_exit(EXIT_FAILURE);
}

double seconds_since(uint64_t ticks)
{
	return (double)env_ticks_to_ns(env_ticks() - ticks) / 1e9;
}

static void check(int rc)
{
	if (rc < 0)
		die(err.message);
}

void call_wait(const char *method, json_t *params)
{
	json_auto_t *result = NULL;

	check(rpc_call_wait(method, params, &result, &err));
	json_decref(params);
	/* As the server does, which frees a long list an item at a time. */
	for (size_t i = json_array_size(result); i--; fiber_share_wait())
		json_array_remove(result, i);
}

struct bdev_desc *open_bdev_wait(const char *name, enum bdev_access access)
{
	struct bdev *bdev = bdev_get(name, &err);
	struct bdev_desc *desc = NULL;

	check(bdev ? bdev_open_wait(bdev, &(struct bdev_open_options){.access = access}, &desc,
				    &err)
		   : -ENODEV);
	return desc;
}

static struct lvstore *create_store_wait(const char *base)
{
	struct lvstore_options options = {.name = "bench",
					  .cluster_size = LVSTORE_DEFAULT_CLUSTER_SIZE};
	struct lvstore *store;

	check(lvstore_create_wait(bdev_find(base), &options, &store, &err));
	return store;
}

static struct lvol *create_volume_wait(struct lvstore *store, const char *name, uint64_t size)
{
	struct lvol *volume;

	check(lvol_create_wait(store, name, size, true, &volume, &err));
	return volume;
}

static struct lvstore *create_malloc_store_wait(uint64_t size)
{
	call_wait("bdev_malloc_create", json_pack("{s:s, s:o, s:i}", "name", "base", "num_blocks",
						  rpc_json_u64(size / 512), "block_size", 512));
	return create_store_wait("base");
}

static void close_wait(struct lvstore *store)
{
	lvstore_close_wait(store);
	lvstore_unlock(store);
}

static void remove_wait(struct lvstore *store, const char *base)
{
	close_wait(store);
	bdev_unregister_wait(bdev_find(base));
}

static double open_wait(const char *base, struct lvstore **store)
{
	uint64_t start_ticks = env_ticks();

	check(lvstore_open_wait(bdev_find(base), LVSTORE_SERVE, store, &err));
	return seconds_since(start_ticks);
}

static uint64_t used_clusters(const struct lvstore *store)
{
	return lvstore_info(store).total_clusters - lvstore_info(store).free_clusters;
}

static void inject_wait(const char *io_type)
{
	call_wait("bdev_error_inject_error",
		  json_pack("{s:s, s:s, s:s, s:i}", "name", "EE_file", "io_type", io_type,
			    "error_type", "failure", "num", 1000));
}

static void recover_small_wait(void)
{
	AUTO_FREE char *path = string_printf("%s/lvbench-XXXXXX", getenv("TMPDIR") ?: "/var/tmp");
	int fd = mkstemp(path);

	if (fd < 0 || ftruncate(fd, 200 * GiB) < 0)
		die("cannot make a sparse file of 200 GiB");
	close_fd(&fd);
	call_wait("bdev_uring_create", json_pack("{s:s, s:s}", "name", "file", "filename", path));
	unlink(path);
	call_wait("bdev_error_create", json_pack("{s:s}", "base_name", "file"));

	struct lvstore *store = create_store_wait("EE_file");

	write_wait(create_volume_wait(store, "v", 100 * GiB),
		   &(struct writes){
			   .block_size = 4 * KiB, .count = 1000, .stride = 100 * MiB, .depth = 1});
	inject_wait("all"); /* so that closing writes no checkpoint */
	close_wait(store);
	inject_wait("clear");

	double seconds = open_wait("EE_file", &store);

	printf("200 GiB file, %" PRIu64
	       " clusters in use, %u journal blocks: recovered in %.3f s\n",
	       used_clusters(store), lvstore_info(store).replayed_blocks, seconds);
	remove_wait(store, "file");
}

static double resident_mib(void)
{
	FILE *file = fopen("/proc/self/statm", "re");
	char line[128], *resident;

	if (!file || !fgets(line, sizeof(line), file) || !(resident = strchr(line, ' ')))
		die("cannot read /proc/self/statm");
	fclose(file);
	return strtod(resident, NULL) * getpagesize() / MiB;
}

static void recover_large_wait(void)
{
	struct lvstore *store =
		create_store_wait(hollow_create_wait("hollow", 8 * TiB + 8 * GiB)->name);

	write_wait(create_volume_wait(store, "v", 8 * TiB),
		   &(struct writes){
			   .block_size = MiB, .count = 8 * TiB / MiB, .stride = MiB, .depth = 128});
	hollow_cut_off(bdev_find("hollow"));
	close_wait(store);

	double before_mib = resident_mib(), seconds = open_wait("hollow", &store);

	printf("8 TiB, simulated, %" PRIu64
	       " clusters in use, %u journal blocks: recovered in %.3f s, %.1f MiB for each TiB\n",
	       used_clusters(store), lvstore_info(store).replayed_blocks, seconds,
	       (resident_mib() - before_mib) / 8);
	remove_wait(store, "hollow");
}

static void many_volumes_wait(void)
{
	struct lvstore *store = create_malloc_store_wait(256 * MiB);
	uint64_t start_ticks = env_ticks();
	size_t served = 0;

	for (unsigned i = 0; i < 10000; i++) {
		AUTO_FREE char *name = string_printf("v%u", i);

		create_volume_wait(store, name, 10 * GiB);
	}

	double creating = seconds_since(start_ticks);

	close_wait(store);

	double opening = open_wait("base", &store);

	while (lvstore_volume_at(store, served) && lvol_bdev(lvstore_volume_at(store, served)))
		served++;
	printf("%zu volumes: created in %.2f s, reopened in %.3f s\n", served, creating, opening);
	remove_wait(store, "base");
}

static uint64_t bytes_written_wait(void)
{
	struct bdev_stats stats;

	bdev_stats_wait(bdev_find("base"), &stats, BDEV_STATS_RESET_ALL);
	return stats.op[BDEV_WRITE].bytes;
}

static void after_snapshot_wait(void)
{
	struct lvstore *store = create_malloc_store_wait(256 * MiB);
	struct lvol *volume = create_volume_wait(store, "v", MiB), *snapshot;
	uint64_t most = 0;

	write_wait(volume, &(struct writes){.block_size = MiB, .count = 1, .depth = 1});
	for (uint64_t i = 0; i < 64; i++) {
		AUTO_FREE char *name = string_printf("s%" PRIu64, i);
		uint64_t offset = i * GRANULE_SIZE + i % 4 * 4 * KiB;

		check(lvol_snapshot_wait(volume, name, &snapshot, &err));
		bytes_written_wait();
		write_wait(volume, &(struct writes){.block_size = 4 * KiB,
						    .count = 1,
						    .offsets = &offset,
						    .depth = 1});
		check(lvstore_settle_wait(store, &err));

		uint64_t bytes = bytes_written_wait();

		most = MAX(most, bytes);
	}
	printf("4 KiB after each of 64 snapshots of one cluster: at most %" PRIu64
	       " KiB written, with the commit\n",
	       most / KiB);
	remove_wait(store, "base");
}

static void first_writes_wait(void)
{
	enum { ROUNDS = 5, COUNT = 960 * MiB / GRANULE_SIZE };
	static uint64_t offsets[COUNT];
	struct writes writes = {
		.block_size = GRANULE_SIZE, .count = COUNT, .offsets = offsets, .depth = 32};
	struct lvstore *store = create_malloc_store_wait(GiB);
	double first = 0, again = 0;

	for (unsigned i = 0; i < COUNT; i++) {
		uint64_t other = random_below(i + 1);

		offsets[i] = offsets[other];
		offsets[other] = i * GRANULE_SIZE;
	}
	for (unsigned round = 0; round < ROUNDS; round++) {
		struct lvol *volume = create_volume_wait(store, "v", COUNT * GRANULE_SIZE);

		first += write_wait(volume, &writes);
		again += write_wait(volume, &writes);
		check(lvol_delete_wait(volume, &err));
	}
	printf("random 16 KiB at depth 32 on malloc: %.0f first writes/s, %.0f overwrites/s, ratio %.2f\n",
	       ROUNDS * COUNT / first, ROUNDS * COUNT / again, again / first);
	remove_wait(store, "base");
}

static const struct {
	const char *name;
	void (*run_wait)(void);
} benchmarks[] = {
	{"recover-small", recover_small_wait}, {"recover-large", recover_large_wait},
	{"many-volumes", many_volumes_wait},   {"after-snapshot", after_snapshot_wait},
	{"first-writes", first_writes_wait},   {"neighbours", .run_wait = neighbours_wait},
};

static int run_wait(void *name, struct error *failure)
{
	bool found = false;

	for (size_t i = 0; i < ARRAY_SIZE(benchmarks); i++) {
		if (name && strcmp(name, benchmarks[i].name) != 0)
			continue;
		benchmarks[i].run_wait();
		fflush(stdout);
		found = true;
	}
	return found ? 0
		     : error_set(failure, -EINVAL, "there is no benchmark '%s'; see doc/lvol.md",
				 (char *)name);
}

int main(int argc, char **argv)
{
	struct app_options options = {
		.name = "lvbench", .main_wait = run_wait, .arg = argc > 1 ? argv[1] : NULL};
	struct error failure;

	log_set_level(LOG_LEVEL_WARNING);
	if (app_run(&options, &failure) < 0)
		die(failure.message);
	return EXIT_SUCCESS;
}
