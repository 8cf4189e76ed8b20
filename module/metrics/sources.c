/*
 * What the metrics are. They are the replies of methods, rewritten, so the two cannot disagree, and
 * no module needs to know of them.
 */
#include "metrics.h"

#include <inttypes.h>
#include <penstock/app.h>
#include <penstock/log.h>
#include <penstock/rpc_runtime.h>
#include <penstock/take_over.h>

/* clang-format off */
#define METRICS(...) (const struct metric[]){__VA_ARGS__, {0}}
#define FIELD(name) {{.field = (name)}}
#define WORD(label, field) {{field, #label}}
#define OP(name, field) {field, "op=\"" #name "\""}
#define CAUSE(name, field) {field, "cause=\"" #name "\""}

static const struct metric_table bdev_table = {{{"bdev", "name"}}, METRICS(
	{"bdev_info", "The name by which people know a bdev, such as pool/vm1.",
	 WORD(name, "alias")},
	{"bdev_requests_total", "Requests that succeeded.",
	 {OP(read, "num_read_ops"), OP(write, "num_write_ops"), OP(flush, "num_flush_ops"),
	  OP(unmap, "num_unmap_ops"), OP(write_zeroes, "num_write_zeroes_ops")}},
	{"bdev_bytes_total", "Bytes in those requests.",
	 {OP(read, "bytes_read"), OP(write, "bytes_written"), OP(unmap, "bytes_unmapped"),
	  OP(write_zeroes, "bytes_zeroed")}},
	{"bdev_latency_seconds_total", "Time that those requests took.",
	 {OP(read, "read_latency_ticks"), OP(write, "write_latency_ticks"),
	  OP(flush, "flush_latency_ticks"), OP(unmap, "unmap_latency_ticks"),
	  OP(write_zeroes, "write_zeroes_latency_ticks")}},
	{"bdev_errors_total", "Requests that failed.", FIELD("errors")},
	{"bdev_depth", "Requests that have come and not yet ended.", FIELD("num_in_flight")},
	{"bdev_wait_seconds_total", "Time that requests have waited for a rate limit or for space.",
	 {CAUSE(limit, "limit_wait_ticks"), CAUSE(space, "space_wait_ticks")}}
)};

static const struct metric_table controller_table = {{{"controller", "ctrlr"}}, METRICS(
	{"controller_state", "A controller's state.", WORD(state, "state")}
)};

static const struct metric_table disk_table = {
	{{"controller", "ctrlr"}, {"number", "number"}, {"bdev", "bdev_name"}}, METRICS(
	{"controller_disk_info", "A disk that a controller serves, or waits for.",
	 WORD(name, "alias")}
)};

static const struct metric_table queue_table = {
	{{"controller", "ctrlr"}, {"queue", "index"}}, METRICS(
	{"queue_requests_total", "Requests taken from a guest's queue.", FIELD("requests")},
	{"queue_kicks_total", "Times that the guest woke the queue.", FIELD("kicks")},
	{"queue_interrupts_total", "Interrupts sent to the guest.", FIELD("interrupts")},
	{"queue_moves_total", "Times that the queue changed reactor.", FIELD("moves")},
	{"queue_depth", "Requests taken and not yet answered.", FIELD("depth")},
	{"queue_core", "The core whose reactor serves the queue.", FIELD("lcore")}
)};

static const struct metric_table reactor_table = {{{"core", "lcore"}}, METRICS(
	{"reactor_seconds_total", "A reactor's time. Polling in vain counts as idle.",
	 {{"busy", "state=\"busy\""}, {"idle", "state=\"idle\""}}}
)};

static const struct metric_table store_table = {{{"store", "name"}}, METRICS(
	{"store_state", "Whether a volume store takes writes, and if not, why.", WORD(state, "state")},
	{"store_warning_percent", "How full the log has said that it is: 0, 80 or 95.",
	 FIELD("fill_warning")},
	{"store_size_bytes", "The space that a store has for data.", FIELD("size_bytes")},
	{"store_free_bytes", "The part of that which no volume has taken.", FIELD("free_bytes")}
)};

static const struct metric_table mirror_table = {{{"bdev", "name"}}, METRICS(
	{"mirror_state", "A mirror's health.", WORD(state, "health")}
)};

static const struct metric_table leg_table = {
	{{"bdev", "mirror"}, {"number", "place"}, {"leg", "missing_name"}}, METRICS(
	{"mirror_leg_state", "The state of one of a mirror's copies.", WORD(state, "state")},
	{"mirror_leg_errors_total", "Requests that failed on that copy.",
	 {OP(read, "read_errors"), OP(write, "write_errors")}}
)};

static const struct metric_table path_table = {
	{{"controller", "name"}, {"address", "traddr"}, {"port", "trsvcid"}, {"source", "addr"}},
	METRICS(
	{"nvme_path_state", "The state of a path to an NVMe drive or target.", WORD(state, "state")},
	{"nvme_path_commands_total", "Commands that the path has been given.", FIELD("commands")},
	{"nvme_path_retries_total", "Commands that it has handed back, to be sent again.",
	 FIELD("retries")},
	{"nvme_path_resets_total", "Times that it has gone down or been reset.", FIELD("resets")}
)};

static const struct metric_table job_table = {
	{{"id", "id"}, {"kind", "kind"}, {"source", "src_name"}, {"destination", "dst_name"}},
	METRICS(
	{"job_state", "The state of a job that runs, or is among the latest to end.",
	 WORD(state, "state")},
	{"job_size_bytes", "What the job has to do.", FIELD("bytes_total")},
	{"job_done_bytes", "What it has done.", FIELD("bytes_done")}
)};
/* clang-format on */

/* Gives `to` a field that it lacks. */
static void copy_field(json_t *to, const char *key, const json_t *from, const char *field)
{
	if (!json_object_get(to, key))
		json_object_set(to, key, json_object_get(from, field));
}

/* The objects in each owner's array `list`. Each gets its `place`, and its owner's `name` as `key`.
 */
static json_t *parts_of(const json_t *owners, const char *list, const char *name, const char *key)
{
	json_t *parts = json_array(), *owner, *part;
	size_t i, place;

	json_array_foreach(owners, i, owner) {
		json_array_foreach(json_object_get(owner, list), place, part) {
			/* Two controllers of one subsystem share their disks' objects. */
			json_t *copy = json_copy(part);

			copy_field(copy, key, owner, name);
			json_object_set_new(copy, "place", json_integer((json_int_t)place));
			json_array_append_new(parts, copy);
		}
	}
	return parts;
}

static void write_bdevs_wait(FILE *out, const json_t *reply)
{
	json_t *bdevs = json_object_get(reply, "bdevs"), *bdev, *count;
	const char *kind;
	size_t i;

	json_array_foreach(bdevs, i, bdev) {
		json_int_t errors = 0;

		json_object_foreach(json_object_get(bdev, "io_error"), kind, count)
			errors += json_integer_value(count);
		json_object_set_new(bdev, "errors", json_integer(errors));
		copy_field(bdev, "alias", bdev, "name");
	}
	metrics_write_table_wait(out, &bdev_table, bdevs);
	metrics_write_histograms_wait(out, bdevs);
}

static void write_controllers_wait(FILE *out, const json_t *controllers)
{
	json_auto_t *disks = parts_of(controllers, "disks", "ctrlr", "ctrlr");
	json_t *disk;
	size_t i;

	json_array_foreach(disks, i, disk)
		copy_field(disk, "alias", disk, "bdev_name");
	metrics_write_table_wait(out, &controller_table, controllers);
	metrics_write_table_wait(out, &disk_table, disks);
}

static void write_queues_wait(FILE *out, const json_t *controllers)
{
	json_auto_t *queues = parts_of(controllers, "queues", "ctrlr", "ctrlr");

	metrics_write_table_wait(out, &queue_table, queues);
}

static void write_reactors_wait(FILE *out, const json_t *reply)
{
	metrics_write_table_wait(out, &reactor_table, json_object_get(reply, "reactors"));
}

static json_t *bytes_in(const json_t *store, const char *clusters)
{
	return json_integer(json_integer_value(json_object_get(store, clusters)) *
			    json_integer_value(json_object_get(store, "cluster_size")));
}

static json_t *state_of_store(const json_t *store)
{
	if (json_is_true(json_object_get(store, "damaged")))
		return json_string("damaged");
	if (json_is_true(json_object_get(store, "read_only")))
		return json_string("read_only");
	return json_incref(json_object_get(store, "space_state"));
}

static void write_stores_wait(FILE *out, const json_t *stores)
{
	json_t *store;
	size_t i;

	json_array_foreach(stores, i, store) {
		json_object_set_new(store, "state", state_of_store(store));
		json_object_set_new(store, "size_bytes", bytes_in(store, "total_data_clusters"));
		json_object_set_new(store, "free_bytes", bytes_in(store, "free_clusters"));
	}
	metrics_write_table_wait(out, &store_table, stores);
}

static void write_mirrors_wait(FILE *out, const json_t *mirrors)
{
	json_auto_t *legs = parts_of(mirrors, "base_bdevs_list", "name", "mirror");
	json_t *leg;
	size_t i;

	json_array_foreach(legs, i, leg)
		copy_field(leg, "missing_name", leg, "name");
	metrics_write_table_wait(out, &mirror_table, mirrors);
	metrics_write_table_wait(out, &leg_table, legs);
}

static void write_paths_wait(FILE *out, const json_t *controllers)
{
	json_auto_t *paths = parts_of(controllers, "ctrlrs", "name", "name");
	json_t *path;
	size_t i;

	json_array_foreach(paths, i, path) {
		json_object_update_missing(path, json_object_get(path, "trid"));
		json_object_update_missing(path, json_object_get(path, "host"));
		json_object_update_missing(path, json_object_get(path, "counters"));
	}
	metrics_write_table_wait(out, &path_table, paths);
}

static void write_jobs_wait(FILE *out, const json_t *jobs)
{
	metrics_write_table_wait(out, &job_table, jobs);
}

static const struct source {
	const char *method, *params; /* as JSON */
	void (*write_wait)(FILE *out, const json_t *reply);
} sources[] = {
	{"bdev_get_iostat", "{}", .write_wait = write_bdevs_wait},
	{"metrics_get_controllers", "{}", .write_wait = write_controllers_wait},
	{"queue_get_stats", "{}", .write_wait = write_queues_wait},
	{"framework_get_reactors", "{}", .write_wait = write_reactors_wait},
	{"bdev_lvol_get_lvstores", "{}", .write_wait = write_stores_wait},
	{"bdev_raid_get_bdevs", "{\"category\": \"all\"}", .write_wait = write_mirrors_wait},
	{"bdev_nvme_get_controllers", "{}", .write_wait = write_paths_wait},
	{"bdev_get_jobs", "{}", .write_wait = write_jobs_wait},
};

static int write_source_wait(FILE *out, const struct source *source, struct error *err)
{
	json_auto_t *params = json_loads(source->params, 0, NULL), *reply = NULL;

	fiber_share_wait();

	int rc = rpc_call_wait(source->method, params, &reply, err);

	if (rc && rc != RPC_METHOD_NOT_FOUND) /* a module that is left out has no objects */
		return rc;
	source->write_wait(out, reply);
	return 0;
}

static uint64_t inherited_dropped_lines;

static uint64_t dropped_lines(void)
{
	return inherited_dropped_lines + log_dropped_lines();
}

static int save_own(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part, (void)err;
	json_object_set_new(state, "dropped_lines", rpc_json_u64(dropped_lines()));
	return 0;
}

static int adopt_own(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part, (void)err;
	inherited_dropped_lines = json_integer_value(json_object_get(state, "dropped_lines"));
	return 0;
}

TAKE_OVER_PART(metrics, .kind = "metrics", .counters = {.save = save_own, .adopt_wait = adopt_own})

int metrics_write_wait(FILE *out, struct error *err)
{
	int rc = 0;

	metrics_write_heading(out, "build_info", "gauge", "The release that is running.");
	fputs("penstock_build_info{version=\"" PENSTOCK_VERSION "\"} 1\n", out);
	metrics_write_heading(out, "log_dropped_lines_total", "counter",
			      "Lines for which standard error had no room.");
	fprintf(out, "penstock_log_dropped_lines_total %" PRIu64 "\n", dropped_lines());
	for (size_t i = 0; i < ARRAY_SIZE(sources) && !rc; i++)
		rc = write_source_wait(out, &sources[i], err);
	return rc;
}
