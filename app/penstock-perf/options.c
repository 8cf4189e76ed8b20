/* The load generator's own flags: bdevperf's, and a few more. */
#include "perf.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#define US_PER_S 1000000
#define MAX_SECONDS 1e7
#define MIN_RATE 0.001
#define MAX_RATE 1e8
#define MAX_QUEUES 256
#define UNSET UINT32_MAX

struct options options;

static const struct workload workloads[] = {
	{"read", .op = BDEV_READ},
	{"write", .op = BDEV_WRITE},
	{"rw", .op = BDEV_WRITE, .mixed = true},
	{"randread", .op = BDEV_READ, .random = true},
	{"randwrite", .op = BDEV_WRITE, .random = true},
	{"randrw", .op = BDEV_WRITE, .random = true, .mixed = true},
	{"verify", .op = BDEV_WRITE, .verifies = true},
	{"unmap", .op = BDEV_UNMAP},
	{"write_zeroes", .op = BDEV_WRITE_ZEROES},
	{"flush", .op = BDEV_FLUSH},
};

enum {
	KEY_CPU_OF = FLAG_FIRST_LONG,
	KEY_DIRECT,
	KEY_DISK_DEPTH,
	KEY_DISK_RATE,
	KEY_INTERRUPTS,
	KEY_NVME,
	KEY_OUTPUT_JSON,
	KEY_PACKED,
	KEY_QUEUES,
	KEY_RATE,
	KEY_SCATTER,
	KEY_SPAN,
	KEY_VHOST_BLK,
	KEY_VHOST_SCSI,
	KEY_WARMUP,
	KEY_IGNORED,
};

static const struct flag table[] = {
	{'q', "depth", "COUNT", "requests in flight in each job"},
	{'o', "io-size", "BYTES", "the size of each: 4096, 4K, 1M"},
	{'w', "workload", "NAME",
	 "[rand]read, [rand]write, [rand]rw, verify, unmap, write_zeroes, flush"},
	{'M', "read-percent", "PERCENT", "the share of reads in rw and randrw"},
	{'t', "time", "SECONDS", "measure for this long; may have a fraction"},
	{KEY_WARMUP, "warmup", "SECONDS", "run for this long first"},
	{KEY_SPAN, "span", "BYTES", "use only this much of each disk"},
	{KEY_SCATTER, "scatter", "BYTES",
	 "send data in segments of this size, which do not adjoin"},
	{KEY_RATE, "rate", "IOPS",
	 "each job offers this many a second, at random times, and sleeps"},
	{KEY_INTERRUPTS, "interrupts", NULL, "sleep until requests finish, rather than poll"},
	{'T', "bdev", "NAME", "load this bdev (default: every one that is unclaimed)"},
	{KEY_VHOST_BLK, "vhost-blk", "SOCKET", "load a vhost-user-blk back end"},
	{KEY_VHOST_SCSI, "vhost-scsi", "SOCKET", "load target 0 of a vhost-user-scsi back end"},
	{KEY_PACKED, "packed", NULL, "use packed rings for those two"},
	{KEY_DIRECT, "direct-descriptors", NULL, "and no indirect tables, unlike Linux"},
	{KEY_NVME, "nvme", "ADDRESS", "load a PCI drive or a vfio-user folder, with no bdev layer"},
	{KEY_DISK_DEPTH, "disk-depth", "COUNT", "less than -q, for the disk that was named last"},
	{KEY_DISK_RATE, "disk-rate", "IOPS", "--rate, for the disk that was named last"},
	{'C', "every-core", NULL, "give each disk a job on every core, not on one"},
	{KEY_QUEUES, "queues", "COUNT", "give each disk this many jobs, each with its own queue"},
	{KEY_CPU_OF, "cpu-of", "PID", "report how much of a core this process uses meanwhile"},
	{'f', "continue-on-failure", NULL, "count failed requests, and go on"},
	{'k', "stall-timeout", "SECONDS",
	 "give up on a job that stands still (default: 60; 0: never)"},
	{'S', "progress", "SECONDS", "print the rate this often (default: 1; 0: never)"},
	{KEY_OUTPUT_JSON, "output-json", "FILE", "write the results there too; - prints only them"},
	{'r', "rpc-socket", "PATH", "serve JSON-RPC here meanwhile"},

	{'l', "latency-histogram", NULL, NULL},
	{'E', "share-threads", NULL, NULL},
	{'H', "small-page-buffers", NULL, NULL},
	{'N', "hide-metadata", NULL, NULL},
	{'P', "average-periods", "COUNT", NULL},
	{KEY_IGNORED, "no-rpc-server", NULL, NULL},
};

void disk_add(const struct disk_ops *ops, const char *name)
{
	struct disk *disk = zalloc(sizeof(*disk));

	disk->ops = ops;
	disk->name = string_copy(name);
	list_append(&options.disks, &disk->link);
}

static int parse_count(const char *text, unsigned min, unsigned max, unsigned *count,
		       struct error *err)
{
	char *end;
	unsigned long value = strtoul(text, &end, 10);

	if (!isdigit((unsigned char)*text) || *end || value < min || value > max)
		return error_set(err, -EINVAL, "'%s' is not a number from %u to %u", text, min,
				 max);
	*count = value;
	return 0;
}

static int parse_bytes(const char *text, uint64_t max, uint64_t *bytes, struct error *err)
{
	static const char units[] = "KMGT";
	char *end;
	uint64_t value = strtoull(text, &end, 10);
	const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
	unsigned shift = unit ? 10 * (unit - units + 1) : 0;

	if (!isdigit((unsigned char)*text) || end[unit != NULL] || !value)
		return error_set(err, -EINVAL, "'%s' is not a size such as 4096 or 64K", text);
	if (value > max >> shift)
		return error_set(err, -ERANGE, "%" PRIu64 " bytes is the most", max);
	*bytes = value << shift;
	return 0;
}

static int parse_seconds(const char *text, uint64_t *us, struct error *err)
{
	char *end;
	double seconds = strtod(text, &end);

	if (*end || !(seconds >= 0 && seconds <= MAX_SECONDS))
		return error_set(err, -EINVAL, "'%s' is not a time in seconds such as 10 or 0.5",
				 text);
	*us = (uint64_t)(seconds * US_PER_S);
	return 0;
}

static int parse_rate(const char *text, double *rate, struct error *err)
{
	char *end;

	*rate = strtod(text, &end);
	if (*end || !(*rate >= MIN_RATE && *rate <= MAX_RATE))
		return error_set(err, -EINVAL, "'%s' is not a rate from %g to %.0f", text, MIN_RATE,
				 MAX_RATE);
	return 0;
}

static int parse_process(const char *text, struct error *err)
{
	if (parse_count(text, 1, INT32_MAX, &options.watched_pid, err))
		return err->code;
	if (clock_getcpuclockid((pid_t)options.watched_pid, &options.watched_clock))
		return error_set(err, -ESRCH, "there is no process %s", text);
	return 0;
}

static int parse_workload(const char *name, struct error *err)
{
	for (size_t i = 0; i < ARRAY_SIZE(workloads); i++) {
		options.workload = &workloads[i];
		if (!strcmp(name, workloads[i].name))
			return 0;
	}
	return error_set(err, -EINVAL, "there is no workload '%s'; --help lists them", name);
}

static int name_disk(const struct disk_ops *ops, const char *name, struct error *err)
{
	const struct disk *disk;

	list_for_each(disk, &options.disks, link)
		if (!strcmp(disk->name, name))
			return error_set(err, -EEXIST, "%s is named twice; -C gives it more jobs",
					 name);
	disk_add(ops, name);
	return 0;
}

static int apply_to_disk(int key, const char *value, struct error *err)
{
	if (list_is_empty(&options.disks))
		return error_set(err, -EINVAL, "it must follow the flag that names a disk");

	struct disk *disk = container_of(options.disks.prev, struct disk, link);

	return key == KEY_DISK_RATE ? parse_rate(value, &disk->rate, err)
				    : parse_count(value, 1, MAX_DEPTH, &disk->depth, err);
}

static int apply(void *arg, int key, const char *value, struct error *err)
{
	(void)arg;
	switch (key) {
	case 'q':
		return parse_count(value, 1, MAX_DEPTH, &options.depth, err);
	case 'o':
		return parse_bytes(value, GiB, &options.io_bytes, err);
	case 'w':
		return parse_workload(value, err);
	case 'M':
		return parse_count(value, 0, 100, &options.read_percent, err);
	case 't':
		return parse_seconds(value, &options.run_us, err);
	case KEY_WARMUP:
		return parse_seconds(value, &options.warmup_us, err);
	case KEY_SPAN:
		return parse_bytes(value, INT64_MAX, &options.span_bytes, err);
	case KEY_SCATTER:
		return parse_bytes(value, GiB, &options.segment_bytes, err);
	case KEY_RATE:
		options.interrupts = true;
		return parse_rate(value, &options.rate, err);
	case KEY_INTERRUPTS:
		options.interrupts = true;
		break;
	case KEY_DISK_DEPTH:
	case KEY_DISK_RATE:
		return apply_to_disk(key, value, err);
	case KEY_QUEUES:
		return parse_count(value, 1, MAX_QUEUES, &options.queues, err);
	case KEY_CPU_OF:
		return parse_process(value, err);
	case KEY_DIRECT:
		options.direct_descriptors = true;
		break;
	case 'T':
		return name_disk(&bdev_disk, value, err);
	case KEY_VHOST_BLK:
		return name_disk(&vhost_blk_disk, value, err);
	case KEY_VHOST_SCSI:
		return name_disk(&vhost_scsi_disk, value, err);
	case KEY_NVME:
		return name_disk(&nvme_disk, value, err);
	case KEY_PACKED:
		options.packed_ring = true;
		break;
	case 'C':
		options.every_core = true;
		break;
	case 'f':
		options.survive_errors = true;
		break;
	case 'k':
		return parse_seconds(value, &options.stall_us, err);
	case 'S':
		return parse_seconds(value, &options.progress_us, err);
	case KEY_OUTPUT_JSON:
		options.json_path = value;
		break;
	case 'r':
		options.app.rpc_socket = value;
		break;
	}
	return 0;
}

static int check(struct error *err)
{
	const char *missing = !options.depth	  ? "-q"
			      : !options.io_bytes ? "-o"
			      : !options.workload ? "-w"
			      : !options.run_us	  ? "-t"
						  : NULL;
	const struct disk *disk;

	if (missing)
		return error_set(err, -EINVAL,
				 "%s is needed, as in: -q 32 -o 4096 -w randread -t 10", missing);
	if (options.workload->mixed && options.read_percent == UNSET)
		return error_set(err, -EINVAL, "-w %s needs -M, the percentage of reads",
				 options.workload->name);
	if (!options.app.config_path && list_is_empty(&options.disks))
		return error_set(
			err, -EINVAL,
			"there is nothing to load; give -c, --vhost-blk, --vhost-scsi or --nvme");
	if (job_buffer_bytes() > GiB)
		return error_set(err, -ERANGE, "a job's buffers may take 1 GiB; lower -q or -o");
	options.segment_bytes = options.segment_bytes ?: options.io_bytes;
	if (div_round_up(options.io_bytes, options.segment_bytes) > MAX_SEGMENTS)
		return error_set(err, -ERANGE, "a request may have %d segments; raise --scatter",
				 MAX_SEGMENTS);
	list_for_each(disk, &options.disks, link)
		if (disk->depth > options.depth)
			return error_set(err, -ERANGE, "the --disk-depth of %s is more than -q",
					 disk->name);
	if (!options.workload->mixed)
		options.read_percent = workload_writes() ? 0 : 100;
	options.stall_us = options.stall_us ?: UINT64_MAX;
	return 0;
}

int options_parse(int argc, char **argv, struct error *err)
{
	struct command_line own = {
		"Measures bdevs, and vhost-user or NVMe targets. A workload that writes destroys their data.",
		table, ARRAY_SIZE(table), apply, NULL};

	options = (struct options){.app = {.name = "penstock-perf", .stop_on_signals = true},
				   .read_percent = UNSET,
				   .progress_us = US_PER_S,
				   .stall_us = 60 * US_PER_S};
	list_init(&options.disks);
	return flags_parse(argc, argv, &own, &options.app, err) ?: check(err);
}
