/* What a declaration gives its handler, and the order in which subsystems start and stop. */
#include "support/test.h"

#include <penstock/rpc_runtime.h>
#include <stdio.h>
#include <string.h>

static struct toy_args {
	const char *label, *trtype;
	bool enabled, count_given;
	int32_t node;
	uint32_t count;
	uint64_t size;
	enum { MODE_READ, MODE_WRITE } mode;
	uuid_t uuid;
	json_t *extra;
} seen;

static int toy(const void *data, json_t **result, struct error *err)
{
	(void)result, (void)err;
	seen = *(const struct toy_args *)data;
	return seen.enabled ? 0 : -ENODEV;
}

RPC_METHOD(toy, toy, struct toy_args, RPC_ANYTIME, "", RPC_OPTIONAL(label, "", RPC_DEFAULT("x")),
	   RPC_OPTIONAL(trtype, "", RPC_CHOICES("PCIe", "TCP")),
	   RPC_OPTIONAL(enabled, "", RPC_DEFAULT(true)), RPC_OPTIONAL(node, "", RPC_DEFAULT(-1)),
	   RPC_OPTIONAL(count, "", RPC_DEFAULT(0), RPC_RANGE(1, 8), RPC_GIVEN(count_given)),
	   RPC_OPTIONAL(size, "", RPC_DEFAULT(8 * GiB), RPC_RANGE(1, UINT64_MAX)),
	   RPC_OPTIONAL(mode, "", RPC_CHOICES("read", "write"), RPC_DEFAULT("write")),
	   RPC_OPTIONAL(uuid, ""), RPC_OPTIONAL(extra, ""), RPC_ONLY(transport, "user"),
	   RPC_UNSUPPORTED(key));
RPC_METHOD_LIKE(twin, toy, toy, "");

static struct error error;

/* The parameters are kept until the next call, since `seen` points into them. */
static int call_wait(const char *method, const char *text)
{
	static json_t *params;
	json_auto_t *result = NULL;

	json_decref(params);
	params = json_loads(text, 0, NULL);
	CHECK(params);
	return rpc_call_wait(method, params, &result, &error);
}

TEST(absent_parameters_take_their_defaults)
{
	CHECK_EQ(call_wait("toy", "{\"count\": null}"), 0);
	CHECK_TEXT(seen.label, "x");
	CHECK(seen.enabled && !seen.count_given && !seen.trtype && !seen.extra);
	CHECK_EQ(seen.node, -1);
	CHECK_EQ(seen.size, 8 * GiB);
	CHECK_EQ(seen.mode, MODE_WRITE);
	CHECK(uuid_is_null(seen.uuid));
}

TEST(given_parameters_reach_their_fields)
{
	CHECK_EQ(call_wait("twin",
			   "{\"label\": \"y\", \"trtype\": \"pcie\", \"node\": -2147483648,"
			   "\"count\": 8, \"size\": 9223372036854775807, \"mode\": \"READ\","
			   "\"uuid\": \"000000AB-0000-0000-0000-000000000000\","
			   "\"extra\": [1, 2], \"transport\": \"user\"}"),
		 0);
	CHECK_TEXT(seen.label, "y");
	CHECK_TEXT(seen.trtype, "PCIe");
	CHECK_EQ(seen.node, INT32_MIN);
	CHECK(seen.count == 8 && seen.count_given);
	CHECK_EQ(seen.size, INT64_MAX);
	CHECK_EQ(seen.mode, MODE_READ);
	CHECK_EQ(seen.uuid[3], 0xab);
	CHECK_EQ(json_array_size(seen.extra), 2);
}

TEST(unsupported_parameters_are_refused_without_showing_their_values)
{
	CHECK_EQ(call_wait("toy", "{\"transport\": \"pci\"}"), RPC_INVALID_PARAMS);
	CHECK_CONTAINS(error.message, "set it to \"user\"");
	CHECK_EQ(call_wait("toy", "{\"key\": \"secret\"}"), RPC_INVALID_PARAMS);
	CHECK(strstr(error.message, "'key'") && !strstr(error.message, "secret"));
}

TEST(a_failure_always_has_a_message)
{
	CHECK_EQ(call_wait("toy", "{\"enabled\": false}"), -ENODEV);
	CHECK_TEXT(error.message, strerror(ENODEV));
}

TEST(text_that_is_not_utf8_is_mended)
{
	json_auto_t *text = rpc_json_text("é\xff€\xed\xa0\x80z\xe2\x82");

	CHECK_TEXT(json_string_value(text), "é?€\?\?\?z\?\?");
}

static struct condition never;
static int outcome = 1;

static void outwait_wait(void *arg)
{
	(void)arg;
	outcome = rpc_condition_wait(&never, WAIT_FOREVER);
}

TEST(a_stop_ends_waits)
{
	test_spawn(outwait_wait, NULL);
	CHECK_EQ(rpc_condition_wait(&never, 1000), -ETIMEDOUT);
	CHECK_EQ(outcome, 1);
	rpc_cancel_waits();
	WAIT_UNTIL(outcome == -ECANCELED);
	CHECK_EQ(rpc_condition_wait(&never, WAIT_FOREVER), -ECANCELED);
}

static char events[64];
static const char *failing = "";

static int record(const char *event, const char *name, struct error *err)
{
	size_t used = strlen(events);

	snprintf(events + used, sizeof(events) - used, "%s%s", event, name);
	return strcmp(name, failing) ? 0 : error_set(err, -EIO, "broken");
}

#define TOY_SUBSYSTEM(id, ...)                   \
	static int start_##id(struct error *err) \
	{                                        \
		return record("+", #id, err);    \
	}                                        \
	static void stop_##id(void)              \
	{                                        \
		record("-", #id, NULL);          \
	}                                        \
	RPC_SUBSYSTEM(id, .init_wait = start_##id, .shutdown_wait = stop_##id, __VA_ARGS__)

TOY_SUBSYSTEM(a, .depends_on = {"d", "absent"});
TOY_SUBSYSTEM(d, .depends_on = {"c"});
TOY_SUBSYSTEM(c, .depends_on = {NULL});
TOY_SUBSYSTEM(b, .depends_on = {NULL});

TEST(subsystems_start_after_their_dependencies_and_stop_before_them)
{
	CHECK_EQ(rpc_subsystems_start_wait(&error), 0);
	CHECK_EQ(rpc_phase(), RPC_RUNTIME);

	json_auto_t *list = rpc_subsystems_describe();
	AUTO_FREE char *last = json_dumps(json_array_get(list, 3), JSON_COMPACT);

	CHECK_TEXT(last, "{\"subsystem\":\"a\",\"depends_on\":[\"d\"]}");
	rpc_subsystems_stop_wait();
	CHECK_TEXT(events, "+b+c+d+a-a-d-c-b");
}

TEST(only_subsystems_that_started_are_stopped)
{
	failing = "d";
	CHECK_EQ(rpc_subsystems_start_wait(&error), -EIO);
	CHECK_TEXT(error.message, "cannot start subsystem d: broken");
	rpc_subsystems_stop_wait();
	CHECK_TEXT(events, "+b+c+d-c-b");
}
