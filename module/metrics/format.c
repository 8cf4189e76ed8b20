/* Prometheus's text format. */
#include "metrics.h"

#include <penstock/control.h>
#include <penstock/env.h>
#include <string.h>

#define LABELS_KEY " labels" /* where an object keeps its own, once they have been spelled */

static bool ends_with(const char *text, const char *end)
{
	return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

/* Returns the end. `to` has room for twice what text_escape() makes of it. */
static char *put_text(char *to, const char *text)
{
	size_t size = strlen(text) * TEXT_ESCAPE_GROWTH + 1;
	AUTO_FREE char *shown = zalloc(size);

	text_escape(shown, size, text);
	for (const char *c = shown; *c; c++) {
		if (*c == '\\' || *c == '"')
			*to++ = '\\';
		*to++ = *c;
	}
	return to;
}

/* The format has a spelling for the newline, and for no other control character. */
static char *spell(const json_t *value)
{
	if (json_is_integer(value))
		return string_printf("%lld", json_integer_value(value));

	AUTO_FREE char *text = string_copy(json_string_value(value) ?: "");
	char *spelled = zalloc(strlen(text) * 2 * TEXT_ESCAPE_GROWTH + 1), *end = spelled;

	for (char *rest = text; rest;) {
		end = put_text(end, strsep(&rest, "\n"));
		end = stpcpy(end, rest ? "\\n" : "");
	}
	return spelled;
}

char *metrics_labels(const struct label *labels, const json_t *object)
{
	char *text = string_copy("");

	for (const struct label *label = labels; label->name; label++) {
		AUTO_FREE char *value = spell(json_object_get(object, label->field)), *start = text;

		text = string_printf("%s%s%s=\"%s\"", start, *start ? "," : "", label->name, value);
	}
	return text;
}

double metrics_seconds(const json_t *ticks)
{
	return json_number_value(ticks) / (double)env_ticks_per_second();
}

void metrics_write_heading(FILE *out, const char *name, const char *type, const char *help)
{
	fprintf(out, "# HELP penstock_%s %s\n# TYPE penstock_%s %s\n", name, help, name, type);
}

static void write_sample(FILE *out, const char *name, const struct series *series,
			 const json_t *object)
{
	const json_t *value = json_object_get(object, series->field);

	if (!value)
		return;
	fprintf(out, "penstock_%s{%s%s%s", name,
		json_string_value(json_object_get(object, LABELS_KEY)), series->label ? "," : "",
		series->label ?: "");
	if (json_is_string(value)) {
		AUTO_FREE char *word = spell(value);

		fprintf(out, "=\"%s\"} 1\n", word);
	} else if (json_integer_value(value) && ends_with(name, "_seconds_total")) {
		fprintf(out, "} %.9f\n", metrics_seconds(value));
	} else {
		fprintf(out, "} %lld\n", json_integer_value(value));
	}
}

void metrics_write_table_wait(FILE *out, const struct metric_table *table, const json_t *objects)
{
	json_t *object;
	size_t i;

	json_array_foreach(objects, i, object) {
		AUTO_FREE char *labels = metrics_labels(table->labels, object);

		json_object_set_new(object, LABELS_KEY, json_string_nocheck(labels));
		fiber_share_wait();
	}
	for (const struct metric *metric = table->metrics; metric->name; metric++) {
		metrics_write_heading(out, metric->name,
				      ends_with(metric->name, "_total") ? "counter" : "gauge",
				      metric->help);
		json_array_foreach(objects, i, object) {
			for (const struct series *series = metric->series; series->field; series++)
				write_sample(out, metric->name, series, object);
			fiber_share_wait();
		}
	}
}
