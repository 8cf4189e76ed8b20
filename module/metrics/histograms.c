/* The latency histograms that the operator has turned on, in few buckets and the same for all. */
#include "metrics.h"

#include <penstock/rpc_runtime.h>

#define NAME "bdev_request_seconds"

static const int borders_us[] = {50,	100,   250,    500,    1000,	2500,	 5000,
				 10000, 25000, 100000, 250000, 1000000, 5000000, 30000000};

static void write_histogram(FILE *out, const json_t *reply)
{
	static const struct label names[] = {{"bdev", "name"}, {"op", "opc"}, {0}};
	AUTO_FREE char *labels = metrics_labels(names, reply);
	const json_t *counts = json_object_get(reply, "borders_count");
	json_int_t total = json_integer_value(json_array_get(counts, ARRAY_SIZE(borders_us)));

	for (size_t i = 0; i < ARRAY_SIZE(borders_us); i++)
		fprintf(out, "penstock_" NAME "_bucket{%s,le=\"%g\"} %lld\n", labels,
			borders_us[i] / 1e6, json_integer_value(json_array_get(counts, i)));
	fprintf(out, "penstock_" NAME "_bucket{%s,le=\"+Inf\"} %lld\n", labels, total);
	fprintf(out, "penstock_" NAME "_sum{%s} %.9f\n", labels,
		metrics_seconds(json_object_get(reply, "total_ticks")));
	fprintf(out, "penstock_" NAME "_count{%s} %lld\n", labels, total);
}

void metrics_write_histograms_wait(FILE *out, const json_t *bdevs)
{
	json_auto_t *borders = json_array();
	const json_t *bdev;
	size_t i;

	for (i = 0; i < ARRAY_SIZE(borders_us); i++)
		json_array_append_new(borders, json_integer(borders_us[i]));
	metrics_write_heading(out, NAME, "histogram",
			      "How long requests took, where bdev_enable_histogram has asked.");
	json_array_foreach(bdevs, i, bdev) {
		json_t *name = json_object_get(bdev, "name");
		json_auto_t *params = json_pack("{sO sO}", "name", name, "borders", borders);
		json_auto_t *reply = NULL;
		struct error err;

		fiber_share_wait();
		if (rpc_call_wait("bdev_get_histogram_borders", params, &reply, &err))
			continue; /* it has none, or has gone */
		json_object_update_missing_new(reply,
					       json_pack("{sO ss}", "name", name, "opc", "all"));
		write_histogram(out, reply);
	}
}
