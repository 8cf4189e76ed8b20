/*
 * What a client or a configuration file can say: the reader of requests, the reader of files, and
 * the parameters of every method. Calls are only decoded. No handler runs.
 */
#include "lib/rpc/internal.h"
#include "support/fuzz.h"

#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#define MAX_TEXT 48

static json_t *any_text(struct fuzz_input *input)
{
	char text[MAX_TEXT + 1] = {0};

	fuzz_bytes(input, text, fuzz_below(input, MAX_TEXT));
	return rpc_json_text(text);
}

static json_t *any_value(struct fuzz_input *input, const struct rpc_param *param)
{
	char text[MAX_TEXT] = "01234567-89ab-cdef-0123-456789abcdef";
	size_t length;

	switch (fuzz_below(input, 7)) {
	case 0:
		return json_integer((json_int_t)fuzz_mostly(input, param->min));
	case 1:
		return json_integer((json_int_t)fuzz_mostly(input, param->max));
	case 2:
		return json_boolean(fuzz_below(input, 2));
	case 3:
		return any_text(input);
	case 4:
		return json_string(param->choices[fuzz_below(input, RPC_MAX_CHOICES)] ?: "");
	case 5:
		fuzz_bytes(input, &text[fuzz_below(input, MAX_TEXT - 2)], fuzz_below(input, 2));
		return rpc_json_text(text);
	default:
		length = fuzz_below(input, MAX_TEXT);
		fuzz_bytes(input, text, length);
		return json_loadb(text, length, JSON_DECODE_ANY, NULL) ?: json_null();
	}
}

/* What a handler takes for granted. */
static void check_decoded(const struct rpc_param *param, const json_t *value, const void *field)
{
	int64_t number;

	if (!value || json_is_null(value)) {
		FUZZ_CHECK(param->use != RPC_USE_REQUIRED);
		return;
	}
	if (param->use == RPC_USE_IGNORED || param->use == RPC_USE_UNSUPPORTED || param->choices[0])
		return;
	switch (param->type) {
	case RPC_TYPE_STRING:
		FUZZ_CHECK(!strcmp(*(const char *const *)field, json_string_value(value)));
		return;
	case RPC_TYPE_INT32:
		number = *(const int32_t *)field;
		break;
	case RPC_TYPE_UINT32:
		number = *(const uint32_t *)field;
		break;
	case RPC_TYPE_UINT64:
		number = *(const int64_t *)field;
		FUZZ_CHECK(number >= 0);
		break;
	default:
		return;
	}
	FUZZ_CHECK(!json_is_integer(value) || number == json_integer_value(value));
	FUZZ_CHECK(!param->has_range || (number >= param->min && number <= param->max));
}

static void decode_call(const char *name, json_t *params)
{
	const struct rpc_method *method;
	struct error err = {0};
	int rc = rpc_check(name, params, &method, &err);

	if (rc) {
		FUZZ_CHECK((rc == RPC_INVALID_PARAMS || rc == RPC_METHOD_NOT_FOUND) &&
			   *err.message);
		return;
	}
	if (!method->run_wait)
		return;
	method = rpc_signature(method);

	AUTO_FREE char *args = zalloc(method->args_size);

	FUZZ_CHECK(!rpc_decode(method->params, params, args, &err));
	for (const struct rpc_param *param = method->params; param->name; param++)
		check_decoded(param, json_object_get(params, param->name), args + param->offset);
}

static void decode_parameters(struct fuzz_input *input)
{
	json_auto_t *params = json_object();
	struct list *node = rpc_methods.next;

	for (unsigned skip = fuzz_below(input, 256); skip; skip--)
		node = node->next == &rpc_methods ? rpc_methods.next : node->next;

	const struct rpc_method *method = container_of(node, struct rpc_method, link);

	for (const struct rpc_param *param = rpc_signature(method)->params; param->name; param++)
		if (fuzz_below(input, 2))
			json_object_set_new(params, param->name, any_value(input, param));
	if (fuzz_below(input, 16) == 1) {
		json_auto_t *key = any_text(input);

		json_object_set_new(params, json_string_value(key), json_true());
	}
	decode_call(method->name, params);
}

static void read_requests_wait(const struct fuzz_input *input)
{
	struct error err;
	json_t *request;
	int pair[2];

	FUZZ_CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair));
	FUZZ_CHECK(write(pair[1], input->data, input->size) >= 0);
	close(pair[1]);

	struct rpc_reader reader = {.fd = pair[0]};

	while (!rpc_read_wait(&reader, &request, &err)) {
		decode_call(json_string_value(json_object_get(request, "method")) ?: "",
			    json_object_get(request, "params"));
		json_decref(request);
	}
	close(pair[0]);
}

static void read_file(struct fuzz_input *input)
{
	static const char opening[] = "{\"subsystems\":[{\"subsystem\":\"bdev\",\"config\":[";
	AUTO_FREE char *path = string_printf("%s/config.json", fuzz_folder());
	uint8_t choices = fuzz_number(input, 1);
	struct iovec parts[] = {{(void *)opening, choices & 1 ? strlen(opening) : 0},
				{(void *)input->data, input->size},
				{"]}]}", choices & 1 ? 4 : 0}};
	int fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);
	struct rpc_config *config;
	struct error err = {0};

	FUZZ_CHECK(fd >= 0 && writev(fd, parts, ARRAY_SIZE(parts)) >= 0);
	close(fd);
	if (rpc_config_read(path, false, &config, &err))
		FUZZ_CHECK(strstr(err.message, path));
	else
		rpc_config_free(config);
	unlink(path);
}

static int walk(struct config_cursor *cursor, const char *key, void *arg, struct error *err)
{
	unsigned levels = *(unsigned *)arg;
	int first = cursor_peek(cursor);

	(void)key;
	return (first == '{' || first == '[') && levels--
		       ? cursor_for_each(cursor, walk, &levels, err)
		       : cursor_skip(cursor, err);
}

/* The cursor takes exactly the texts that jansson takes whole. */
static void compare_parsers(const struct fuzz_input *input)
{
	struct config_text text = {(char *)input->data, MIN(input->size, 2000)};
	struct config_cursor cursor = {.text = &text};
	json_auto_t *whole =
		json_loadb(text.bytes, text.length, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, NULL);
	struct error err;
	bool is_valid = !walk(&cursor, NULL, &(unsigned){4}, &err) && !cursor_finish(&cursor, &err);

	/* jansson overlooks a zero byte after a number or a word. */
	FUZZ_CHECK(is_valid == (whole != NULL) || memchr(text.bytes, 0, text.length));
}

void fuzz_one_wait(struct fuzz_input *input)
{
	switch (fuzz_below(input, 4)) {
	case 0:
		read_requests_wait(input);
		break;
	case 1:
		compare_parsers(input);
		read_file(input);
		break;
	default:
		decode_parameters(input);
	}
}
