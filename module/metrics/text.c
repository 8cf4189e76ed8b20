/* Metrics are the replies of the statistics methods, rewritten, so the two cannot disagree. */
#include "metrics.h"

#include <inttypes.h>
#include <penstock/app.h>
#include <penstock/env.h>
#include <penstock/log.h>
#include <penstock/rpc_runtime.h>
#include <string.h>

#define MAX_SERIES 5

/* Each object of a reply gives a sample for each of a metric's fields. */
struct metric {
	const char *name, *help;
	struct series {
		const char *field, *label;
	} series[MAX_SERIES + 1];
};

/* clang-format off */
#define OP(name, field) {field, "op=\"" #name "\""}

static const struct metric bdev_metrics[] = {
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
	{"bdev_errors_total", "Requests that failed.", {{.field = "errors"}}},
	{0},
};

static const struct metric queue_metrics[] = {
	{"queue_requests_total", "Requests taken from a guest's queue.", {{.field = "requests"}}},
	{"queue_kicks_total", "Times that the guest woke the queue.", {{.field = "kicks"}}},
	{"queue_interrupts_total", "Interrupts sent to the guest.", {{.field = "interrupts"}}},
	{"queue_moves_total", "Times that the queue changed reactor.", {{.field = "moves"}}},
	{"queue_depth", "Requests taken and not yet answered.", {{.field = "depth"}}},
	{"queue_core", "The core whose reactor serves the queue.", {{.field = "lcore"}}},
	{0},
};

static const struct metric reactor_metrics[] = {
	{"reactor_seconds_total", "A reactor's time. Polling in vain counts as idle.",
	 {{"busy", "state=\"busy\""}, {"idle", "state=\"idle\""}}},
	{0},
};
/* clang-format on */

static bool ends_with(const char *text, const char *end)
{
	return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

static void write_text(FILE *out, const char *text)
{
	size_t size = strlen(text) * TEXT_ESCAPE_GROWTH + 1;
	AUTO_FREE char *shown = zalloc(size);

	text_escape(shown, size, text);
	for (const char *c = shown; *c; c++) {
		if (*c == '\\' || *c == '"')
			fputc('\\', out);
		fputc(*c, out);
	}
}

/* The format has a spelling for the newline, and for no other control character. */
static void write_label(FILE *out, const char *name, const json_t *value)
{
	AUTO_FREE char *text = string_copy(json_string_value(value) ?: "");

	fprintf(out, "%s=\"", name);
	if (json_is_integer(value))
		fprintf(out, "%lld", json_integer_value(value));
	for (char *rest = text; rest;) {
		write_text(out, strsep(&rest, "\n"));
		fputs(rest ? "\\n" : "\"", out);
	}
}

/* An object's "labels" tell it from the others. Times are in ticks. */
static void write_sample(FILE *out, const char *name, const struct series *series, json_t *object)
{
	const json_t *number = json_object_get(object, series->field);
	const char *label, *separator = "";
	json_t *value;

	if (!number)
		return;
	fprintf(out, "penstock_%s{", name);
	json_object_foreach(json_object_get(object, "labels"), label, value) {
		fputs(separator, out);
		write_label(out, label, value);
		separator = ",";
	}
	fprintf(out, "%s%s} ", series->label ? "," : "", series->label ?: "");
	if (ends_with(name, "_seconds_total"))
		fprintf(out, "%.9f\n", json_number_value(number) / (double)env_ticks_per_second());
	else
		fprintf(out, "%lld\n", json_integer_value(number));
}

static void write_metrics(FILE *out, const struct metric *metrics, const json_t *objects)
{
	json_t *object;
	size_t i;

	for (const struct metric *metric = metrics; metric->name; metric++) {
		fprintf(out, "# HELP penstock_%s %s\n", metric->name, metric->help);
		fprintf(out, "# TYPE penstock_%s %s\n", metric->name,
			ends_with(metric->name, "_total") ? "counter" : "gauge");
		json_array_foreach(objects, i, object)
			for (const struct series *series = metric->series; series->field; series++)
				write_sample(out, metric->name, series, object);
	}
}

static void add_label(json_t *object, const char *label, json_t *value)
{
	if (!json_object_get(object, "labels"))
		json_object_set_new(object, "labels", json_object());
	json_object_set(json_object_get(object, "labels"), label, value);
}

static void write_bdevs(FILE *out, const json_t *reply)
{
	json_t *bdevs = json_object_get(reply, "bdevs"), *bdev, *count;
	const char *kind;
	size_t i;

	json_array_foreach(bdevs, i, bdev) {
		json_int_t errors = 0;

		json_object_foreach(json_object_get(bdev, "io_error"), kind, count)
			errors += json_integer_value(count);
		json_object_set_new(bdev, "errors", json_integer(errors));
		add_label(bdev, "bdev", json_object_get(bdev, "name"));
	}
	write_metrics(out, bdev_metrics, bdevs);
}

static void write_queues(FILE *out, const json_t *controllers)
{
	json_auto_t *queues = json_array();
	json_t *controller, *queue;
	size_t i, j;

	json_array_foreach(controllers, i, controller) {
		json_array_foreach(json_object_get(controller, "queues"), j, queue) {
			add_label(queue, "controller", json_object_get(controller, "ctrlr"));
			add_label(queue, "queue", json_object_get(queue, "index"));
			json_array_append(queues, queue);
		}
	}
	write_metrics(out, queue_metrics, queues);
}

static void write_reactors(FILE *out, const json_t *reply)
{
	json_t *reactors = json_object_get(reply, "reactors"), *reactor;
	size_t i;

	json_array_foreach(reactors, i, reactor)
		add_label(reactor, "core", json_object_get(reactor, "lcore"));
	write_metrics(out, reactor_metrics, reactors);
}

int metrics_write_wait(FILE *out, struct error *err)
{
	static const struct {
		const char *method;
		void (*write)(FILE *out, const json_t *reply);
	} sources[] = {
		{"bdev_get_iostat", write_bdevs},
		{"queue_get_stats", write_queues},
		{"framework_get_reactors", write_reactors},
	};

	fputs("# HELP penstock_build_info The release that is running.\n"
	      "# TYPE penstock_build_info gauge\n"
	      "penstock_build_info{version=\"" PENSTOCK_VERSION "\"} 1\n",
	      out);
	fprintf(out,
		"# HELP penstock_log_dropped_lines_total Lines for which standard error had no room.\n"
		"# TYPE penstock_log_dropped_lines_total counter\n"
		"penstock_log_dropped_lines_total %" PRIu64 "\n",
		log_dropped_lines());
	for (size_t i = 0; i < ARRAY_SIZE(sources); i++) {
		json_auto_t *reply = NULL;

		if (rpc_call_wait(sources[i].method, NULL, &reply, err))
			return err->code;
		sources[i].write(out, reply);
	}
	return 0;
}
