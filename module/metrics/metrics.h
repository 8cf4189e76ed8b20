/* The daemon's counters, in Prometheus's text format. */
#pragma once

#include <jansson.h>
#include <penstock/util.h>
#include <stdio.h>

#define MAX_LABELS 4
#define MAX_SERIES 5

/* A counter if its name ends in _total. One of seconds comes from fields in ticks. */
struct metric {
	const char *name, *help;
	/*
	 * Each object gives a sample for each of these fields that it has. A field that is a word
	 * gives 1, with the word as the value of `label`.
	 */
	struct series {
		const char *field, *label;
	} series[MAX_SERIES + 1];
};

/* The metrics of one kind of object, and the fields that tell those objects apart. */
struct metric_table {
	struct label {
		const char *name, *field;
	} labels[MAX_LABELS + 1];
	const struct metric *metrics; /* ends with one that has no name */
};

/* format.c. Names lack "penstock_". */
void metrics_write_heading(FILE *out, const char *name, const char *type, const char *help);
char *metrics_labels(const struct label *labels, const json_t *object); /* the caller frees it */
double metrics_seconds(const json_t *ticks);
void metrics_write_table_wait(FILE *out, const struct metric_table *table, const json_t *objects);

/* histograms.c: for those of `bdevs` that have one. */
void metrics_write_histograms_wait(FILE *out, const json_t *bdevs);

/* sources.c */
int metrics_write_wait(FILE *out, struct error *err);
