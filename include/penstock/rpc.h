/*
 * The management interface: JSON-RPC methods, the subsystems whose state they build, and the
 * server. Everything here is for the control thread only.
 *
 * A method is declared once, beside its handler. Decoding, the messages for bad parameters and
 * doc/rpc.md all come from the declaration:
 *
 *	struct create_args {
 *		const char *name;
 *		uint32_t block_size;
 *	};
 *
 *	static int create_wait(const void *data, json_t **result, struct error *err)
 *	{
 *		const struct create_args *args = data;
 *		...
 *	}
 *
 *	RPC_METHOD(bdev_toy_create, create_wait, struct create_args,
 *		   RPC_RUNTIME | RPC_MAKES(bdev_kind, "name"),
 *		   "Creates a toy bdev, and returns its name.",
 *		   RPC_REQUIRED(name, "The new bdev's name"),
 *		   RPC_OPTIONAL(block_size, "In bytes", RPC_DEFAULT(512), RPC_RANGE(512, 4096)),
 *		   RPC_ONLY(md_size, 0), RPC_IGNORED(numa_id));
 */
#pragma once

#include <penstock/config.h>
#include <penstock/control.h>
#include <sched.h>
#include <uuid/uuid.h>

/* JSON-RPC's error codes. A handler may return these as well as negative errno values. */
enum {
	RPC_PARSE_ERROR = -32700,
	RPC_INVALID_REQUEST = -32600,
	RPC_METHOD_NOT_FOUND = -32601,
	RPC_INVALID_PARAMS = -32602,
	RPC_INTERNAL_ERROR = -32603,
	RPC_INVALID_STATE = -1,
};

/* Parameters */

enum rpc_type {
	RPC_TYPE_STRING, /* const char *, NULL if absent */
	RPC_TYPE_BOOL,
	RPC_TYPE_INT32,
	RPC_TYPE_UINT32,
	RPC_TYPE_UINT64,
	RPC_TYPE_UUID, /* uuid_t, all zeros if absent */
	RPC_TYPE_JSON, /* json_t *, borrowed, NULL if absent */
};

enum rpc_use {
	RPC_USE_OPTIONAL,
	RPC_USE_REQUIRED,
	RPC_USE_IGNORED,
	RPC_USE_UNSUPPORTED,
	RPC_USE_SAVED,
};

#define RPC_MAX_CHOICES 12

struct rpc_param {
	const char *name, *help;
	enum rpc_use use;
	enum rpc_type type;
	size_t offset;
	size_t given_end; /* where the flag of RPC_GIVEN() ends; 0 without one */
	bool has_default, has_range, is_secret;
	int64_t default_number, min, max;
	const char *default_text;
	const char *neutral; /* as JSON */
	const char *choices[RPC_MAX_CHOICES + 1];
};

/*
 * A parameter has the name and type of a field of the handler's arguments. One that is absent or
 * null leaves the field zero. After the help may come any of the options below.
 */
#define RPC_REQUIRED(field, ...) RPC_FIELD(field, RPC_USE_REQUIRED, __VA_ARGS__)
#define RPC_OPTIONAL(field, ...) RPC_FIELD(field, RPC_USE_OPTIONAL, __VA_ARGS__)

/* An optional one that the daemon writes into its state file, and that no client needs. */
#define RPC_SAVED(field, ...) RPC_FIELD(field, RPC_USE_SAVED, __VA_ARGS__)

/* A number, a truth value or a string. */
#define RPC_DEFAULT(value) \
	.has_default = true, .default_number = _Generic((value), char *: 0, default: (value)), \
	.default_text = _Generic((value), char *: (value), default: NULL)

/* Both ends are allowed. */
#define RPC_RANGE(low, high) .has_range = true, .min = (low), .max = (high)

/* Strings, matched in any case. A string field gets our spelling, and an enum field the index. */
#define RPC_CHOICES(...) .choices = {__VA_ARGS__}

/* Names a bool field that says whether the caller gave the parameter. */
#define RPC_GIVEN(flag) .given_end = offsetof(rpc_args, flag) + sizeof(bool)

/* A key: neither an error nor the list of pending calls shows it. */
#define RPC_SECRET .is_secret = true

/* These need no field. One that only tunes SPDK: any value is accepted, with one notice. */
#define RPC_IGNORED(key) RPC_PARAM(.name = #key, .use = RPC_USE_IGNORED)

/* A feature that we lack: refused by name, except at its neutral value, which is a JSON literal. */
#define RPC_ONLY(key, value) RPC_PARAM(.name = #key, .use = RPC_USE_UNSUPPORTED, .neutral = #value)
#define RPC_UNSUPPORTED(key) RPC_PARAM(.name = #key, .use = RPC_USE_UNSUPPORTED)

/*
 * Decodes the members of a parameter that is an object into `args`, which is all zeros. The table
 * ends with an entry that has no name, and the macros above take the type from a typedef rpc_args.
 */
int rpc_decode_object(const char *name, const struct rpc_param *members, json_t *object, void *args,
		      struct error *err);

/* Methods */

enum rpc_flags {
	RPC_STARTUP = 1, /* allowed before framework_start_init */
	RPC_RUNTIME = 2, /* allowed after it */
	/*
	 * Builds a long list, with waits in between. Calls without a `name` take turns, so that
	 * many clients do not each hold a list that is half built.
	 */
	RPC_LISTS = 8,
	RPC_GUARDED = 16, /* takes `force`, and --protect may refuse it; see guard.h */
	RPC_CAUTIOUS = 32 | RPC_GUARDED, /* refused so without --protect too, and from a -c file */
	RPC_ANYTIME = RPC_STARTUP | RPC_RUNTIME,
	RPC_CHANGES = 4, /* may change the configuration, so its answer waits for the state file */
};

enum rpc_verb { RPC_VERB_NONE, RPC_VERB_MAKE, RPC_VERB_SET, RPC_VERB_UNSET, RPC_VERB_DELETE };

/*
 * What a call does to an object of the configuration. It is how a pending call is understood, when
 * there is no object to ask. Fields that end in _param name a parameter, or "outer.inner".
 */
struct rpc_effect {
	enum rpc_verb verb;
	const struct config_kind *kind;
	const char *name_param;	       /* NULL where there is only one of the kind */
	const char *part, *part_param; /* a kind of part, such as "target", and which of them */
	/* May be NULL. Tells apart two calls whose part_param is the same. */
	bool (*is_same_part)(const json_t *params, const json_t *others);

	const char *disk_param;		 /* the bdevs that it needs; it takes CONFIG_IDENTITY */
	bool for_guest;			 /* a guest may write that bdev, */
	const char *read_only_param;	 /* unless this is true, */
	const char *writable_param;	 /* or this is not */
	const struct config_kind *needs; /* another object, if needs_param is given */
	const char *needs_param;
	bool opens_socket; /* so it needs every earlier call for the object */

	/* May be NULL. Whether it waits for a peer, which may be down for any length of time. */
	bool (*is_remote)(const json_t *params);
};

/* These go last among the flags, in place of RPC_CHANGES. More fields may follow name_param. */
#define RPC_MAKES(kind, ...) RPC_EFFECT(RPC_VERB_MAKE, kind, __VA_ARGS__)
#define RPC_SETS(kind, ...) RPC_EFFECT(RPC_VERB_SET, kind, __VA_ARGS__)
#define RPC_UNSETS(kind, ...) RPC_EFFECT(RPC_VERB_UNSET, kind, __VA_ARGS__)
#define RPC_DELETES(kind, ...) RPC_EFFECT(RPC_VERB_DELETE, kind, __VA_ARGS__)

/* From a remote call: the peer has answered, so the call is not tried again until somebody asks. */
#define RPC_PEER_LACKS_IT (-ENOMEDIUM)

bool rpc_always_remote(const json_t *params);

/*
 * Runs in a fiber, beside other calls. The strings and JSON in `args` live until it returns.
 * Returns 0, having stored a new reference in *result or left it NULL to answer `true`; or the
 * reply's error code, with its message in `err`.
 */
typedef int rpc_handler(const void *args, json_t **result, struct error *err);

struct rpc_method {
	const char *name, *help;
	rpc_handler *run_wait; /* NULL where the method only tunes SPDK */
	unsigned flags;
	struct rpc_effect effect;
	size_t args_size;
	const struct rpc_param *params; /* ends with one that has no name */
	struct mutex *turn;		/* for RPC_LISTS */
	const struct rpc_method *like;	/* has the flags, size and parameters in its place */
	struct list link;
};

/* The parameters follow the help. For a method without any, `type` is RPC_NO_ARGS. */
#define RPC_METHOD(method, handler, type, method_flags, text, ...)                     \
	RPC_DEFINE(method, type, (__VA_ARGS__), .run_wait = (handler), .help = (text), \
		   .flags = method_flags)
#define RPC_NO_ARGS char

/* A second name for the parameters and flags of a method that is declared earlier in the file. */
#define RPC_METHOD_LIKE(method, handler, original, text)                           \
	RPC_DEFINE(method, RPC_NO_ARGS, (), .run_wait = (handler), .help = (text), \
		   .like = &rpc_method_##original)

/* A method that only tunes SPDK: it takes any parameters and answers `true`, with one notice. */
#define RPC_IGNORED_METHOD(method, phases) RPC_DEFINE(method, RPC_NO_ARGS, (), .flags = (phases))

/*
 * condition_wait() for what may never happen, such as a device's arrival. A stop lets running calls
 * finish, so this returns -ECANCELED once one has been asked for.
 */
int rpc_condition_wait(struct condition *condition, uint64_t timeout_us);

/* The same for a call that changes nothing. It also ends when nobody is left to hear the answer. */
int rpc_query_wait(struct condition *condition, uint64_t timeout_us);

/*
 * Adds words of SPDK's that its clients look for, unless the message has them. Those for a
 * handler's errno value, returned or left in `err`, are added without this.
 */
void rpc_error_mention(struct error *err, const char *phrase);

/*
 * This fiber's call need not be waited for in a take-over: the successor answers it by making this
 * other call, which only waits for the same outcome. Takes over `params`.
 */
void rpc_call_passes_as(const char *method, json_t *params);

/* The id of the request that this fiber is answering, borrowed; or NULL. */
json_t *rpc_call_id(void);

/* Subsystems */

#define RPC_MAX_DEPENDENCIES 4

/* Each callback may be NULL. */
struct rpc_subsystem {
	const char *name;
	/* It starts and is saved after these, and stops before them. Absent ones do not count. */
	const char *depends_on[RPC_MAX_DEPENDENCIES + 1];
	/* Called by framework_start_init, with the reactors running. */
	int (*init_wait)(struct error *err);
	/* Before a change is answered: gives what that has set off a moment to finish. */
	void (*settle_wait)(void);
	/* For framework_retry_state, once the pending calls have been tried. */
	void (*retry_wait)(void);
	/* Called if it was started, beside the others'. A slow method may still be running. */
	void (*shutdown_wait)(void);
	struct list link;
};

/* RPC_SUBSYSTEM(vhost_blk, .depends_on = {"bdev"}, .shutdown_wait = stop); */
#define RPC_SUBSYSTEM(subsystem, ...)                               \
	static struct rpc_subsystem rpc_subsystem_##subsystem;      \
	static CONSTRUCTOR void rpc_add_subsystem_##subsystem(void) \
	{                                                           \
		rpc_subsystem_register(&rpc_subsystem_##subsystem); \
	}                                                           \
	static struct rpc_subsystem rpc_subsystem_##subsystem = {.name = #subsystem, __VA_ARGS__}

/* Values for replies. Each is a new reference, to suit json_pack()'s "o". */

json_t *rpc_json_uuid(const uuid_t uuid);
json_t *rpc_json_thread_name(unsigned reactor_index);
json_t *rpc_json_cores(const cpu_set_t *cores, const char *prefix); /* "0x" or "", then the mask */
json_t *rpc_json_u64(uint64_t value);	 /* stops at INT64_MAX, the most that jansson holds */
json_t *rpc_json_text(const char *text); /* bytes that are not UTF-8 become '?' */
json_t *rpc_json_path(const char *path); /* made absolute; NULL gives NULL */

/* What the macros above are made of. */

void rpc_method_register(struct rpc_method *method);
void rpc_subsystem_register(struct rpc_subsystem *subsystem);

/* clang-format off */
#define RPC_TYPE_OF(field)                      \
	_Generic(&((rpc_args *)0)->field,       \
		 const char **: RPC_TYPE_STRING, \
		 bool *: RPC_TYPE_BOOL,         \
		 int32_t *: RPC_TYPE_INT32,     \
		 uint32_t *: RPC_TYPE_UINT32,   \
		 uint64_t *: RPC_TYPE_UINT64,   \
		 uuid_t *: RPC_TYPE_UUID,       \
		 json_t **: RPC_TYPE_JSON)

#define RPC_PARAM(...) {__VA_ARGS__}

#define RPC_EFFECT(what, of_kind, ...) \
	RPC_CHANGES, .effect = {.verb = (what), .kind = &(of_kind), .name_param = __VA_ARGS__}
/* clang-format on */

#define RPC_FIELD(field, how, ...)                                          \
	RPC_PARAM(.name = #field, .use = (how), .type = RPC_TYPE_OF(field), \
		  .offset = offsetof(rpc_args, field), .help = __VA_ARGS__)

#define RPC_LIST(...) __VA_ARGS__ __VA_OPT__(, )

/* The table is inside the constructor so that its entries can see the type of the arguments. */
#define RPC_DEFINE(method, type, list, ...)                                  \
	static struct rpc_method rpc_method_##method;                        \
	static CONSTRUCTOR void rpc_add_method_##method(void)                \
	{                                                                    \
		typedef type rpc_args;                                       \
		static const struct rpc_param params[] = {RPC_LIST list{0}}; \
		rpc_method_##method.params = params;                         \
		rpc_method_##method.args_size = sizeof(rpc_args);            \
		rpc_method_register(&rpc_method_##method);                   \
	}                                                                    \
	static struct rpc_method rpc_method_##method = {.name = #method, __VA_ARGS__}
