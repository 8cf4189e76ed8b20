/* Progress and results, as a table and as JSON. The table is printed from the JSON. */
#include "perf.h"

#include <math.h>
#include <penstock/env.h>
#include <stdio.h>
#include <string.h>

static const struct {
	const char *name;
	double percent;
} percentiles[] = {{"p50", 50}, {"p90", 90}, {"p99", 99}, {"p99.9", 99.9}, {"p99.99", 99.99}};

static bool prints_only_json(void)
{
	return options.json_path && !strcmp(options.json_path, "-");
}

static double mib_per_second(double iops)
{
	return options.workload->op == BDEV_FLUSH ? 0 : iops * (double)options.io_bytes / MiB;
}

void report_progress(double seconds, double iops)
{
	FILE *stream = prints_only_json() ? stderr : stdout;

	fprintf(stream, "%7.1f s %12.0f IOPS %10.1f MiB/s\n", seconds, iops, mib_per_second(iops));
	fflush(stream);
}

static double seconds_of(uint64_t ticks)
{
	return (double)ticks / (double)env_ticks_per_second();
}

static json_t *microseconds(uint64_t ticks, uint64_t divisor)
{
	return json_real(seconds_of(ticks) * 1e6 / (double)MAX(divisor, 1U));
}

static double iops_of(const struct result *result)
{
	return (double)result->latency.count / seconds_of(MAX(result->ticks, 1U));
}

static json_t *describe(const char *name, const struct result *result, double iops)
{
	const struct latency *latency = &result->latency;
	json_t *times = json_pack("{s:o, s:o}", "mean", microseconds(latency->sum, latency->count),
				  "min", microseconds(latency->min, 1));

	for (size_t i = 0; i < ARRAY_SIZE(percentiles); i++)
		json_object_set_new(
			times, percentiles[i].name,
			microseconds(latency_percentile(latency, percentiles[i].percent), 1));
	json_object_set_new(times, "max", microseconds(latency->max, 1));
	return json_pack("{s:o, s:f, s:I, s:I, s:f, s:f, s:o}", "name",
			 json_string(name) ?: json_string("?"), "seconds",
			 seconds_of(result->ticks), "requests", (json_int_t)latency->count,
			 "errors", (json_int_t)result->errors, "iops", iops, "mib_per_second",
			 mib_per_second(iops), "latency_us", times);
}

static json_t *collect(void)
{
	AUTO_FREE struct result *total = zalloc(sizeof(*total));
	json_t *jobs = json_array();
	const struct disk *disk;
	double iops = 0;

	list_for_each(disk, &options.disks, link) {
		for (const struct job *job = disk->jobs; job < disk->jobs + disk->job_count;
		     job++) {
			json_t *row = describe(disk->name, &job->result, iops_of(&job->result));

			json_object_set_new(row, "core", json_integer(reactor_core(job->reactor)));
			json_array_append_new(jobs, row);
			iops += iops_of(&job->result);
			total->errors += job->result.errors;
			total->ticks = MAX(total->ticks, job->result.ticks);
			latency_merge(&total->latency, &job->result.latency);
		}
	}
	return json_pack("{s:s, s:i, s:I, s:o, s:o}", "workload", options.workload->name, "depth",
			 options.depth, "io_size", (json_int_t)options.io_bytes, "jobs", jobs,
			 "total", describe("Total", total, iops));
}

static const char *const latency_columns[] = {"mean", "p50", "p99", "p99.9", "max"};

static double number_at(const json_t *object, const char *key)
{
	return json_number_value(json_object_get(object, key));
}

#define SHOWN_NAME_BYTES 256

/* As it may be shown on a terminal. */
static const char *name_of(const json_t *row, char shown[SHOWN_NAME_BYTES])
{
	text_escape(shown, SHOWN_NAME_BYTES, json_string_value(json_object_get(row, "name")));
	return shown;
}

static void print_row(const json_t *row, int name_width)
{
	char name[SHOWN_NAME_BYTES];

	printf("%-*s ", name_width, name_of(row, name));
	if (json_object_get(row, "core"))
		printf("%4.0f", number_at(row, "core"));
	else
		printf("%4s", "");
	printf(" %11.0f %10.1f %7.0f", number_at(row, "iops"), number_at(row, "mib_per_second"),
	       number_at(row, "errors"));
	for (size_t i = 0; i < ARRAY_SIZE(latency_columns); i++)
		printf(" %9.2f", number_at(json_object_get(row, "latency_us"), latency_columns[i]));
	putchar('\n');
}

static void print_table(const json_t *results)
{
	const json_t *jobs = json_object_get(results, "jobs"),
		     *total = json_object_get(results, "total"), *row;
	char name[SHOWN_NAME_BYTES];
	int width = strlen(name_of(total, name));
	size_t index;

	json_array_foreach(jobs, index, row)
		width = MAX(width, (int)strlen(name_of(row, name)));
	printf("\n%-*s %4s %11s %10s %7s", width, "Disk", "Core", "IOPS", "MiB/s", "Errors");
	for (size_t i = 0; i < ARRAY_SIZE(latency_columns); i++)
		printf(" %6s us", latency_columns[i]);
	putchar('\n');
	json_array_foreach(jobs, index, row)
		print_row(row, width);
	print_row(total, width);
	if (json_object_get(results, "cpu_percent"))
		printf("\nProcess %u used %.1f%% of a core.\n", options.watched_pid,
		       number_at(results, "cpu_percent"));
}

int report_results(double watched_cores, struct error *err)
{
	size_t format = JSON_INDENT(2) | JSON_REAL_PRECISION(9);
	json_auto_t *results = collect();

	if (!isnan(watched_cores))
		json_object_set_new(results, "cpu_percent", json_real(100 * watched_cores));
	if (prints_only_json()) {
		json_dumpf(results, stdout, format);
		putchar('\n');
	} else {
		print_table(results);
		if (options.json_path && json_dump_file(results, options.json_path, format))
			return error_set(err, -EIO, "cannot write %s: %m", options.json_path);
	}
	return flags_flush_output(err);
}
