/* The daemon's flags, which are SPDK's and a few more. One table serves parsing and the help. */
#include "flags.h"

#include <getopt.h>
#include <penstock/env.h>
#include <penstock/log.h>
#include <penstock/pci.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define DEFAULT_RPC_SOCKET "/var/tmp/spdk.sock"

/* A flag's key is its letter or, where it has none, one of these. */
enum {
	KEY_FIRST_LONG = 256,
	KEY_INTERRUPT_MODE = KEY_FIRST_LONG,
	KEY_JSON,
	KEY_LCORES,
	KEY_NO_HUGE,
	KEY_NO_RPC_SERVER,
	KEY_POLL_ALWAYS,
	KEY_RPC_SCHEMA,
	KEY_RPCS_ALLOWED,
	KEY_SILENCE,
	KEY_SKIP_ERRORS,
	KEY_STATE_FILE,
	KEY_TUNING,
	KEY_WAIT_FOR_RPC,
};

static const struct flag {
	int key;
	const char *name;
	const char *value; /* what the help calls it; NULL if the flag takes none */
	const char *help;  /* NULL for a flag that is ignored */
} table[] = {
	{'m', "cpumask", "CORES", "run reactors on these: 0x5 or [0,2-3] (default: the first)"},
	{'p', "main-core", "CORE", "must be one of those; has no other effect"},
	{'S', "socket-dir", "DIR", "put the guests' sockets here (default: the current folder)"},
	{'r', "rpc-socket", "PATH", "serve JSON-RPC here (default: " DEFAULT_RPC_SOCKET ")"},
	{KEY_NO_RPC_SERVER, "no-rpc-server", NULL, "serve no JSON-RPC"},
	{'c', "config", "FILE", "load this JSON configuration"},
	{KEY_JSON, "json", "FILE", "the same as -c"},
	{KEY_SKIP_ERRORS, "json-ignore-init-errors", NULL, "log and skip its calls that fail"},
	{KEY_STATE_FILE, "state-file", "FILE", "save every change here, and load it at start"},
	{KEY_WAIT_FOR_RPC, "wait-for-rpc", NULL, "stay in start-up until framework_start_init"},
	{KEY_INTERRUPT_MODE, "interrupt-mode", NULL, "stop polling a silent queue sooner"},
	{KEY_POLL_ALWAYS, "poll-always", NULL, "never stop polling, and never sleep"},
	{KEY_NO_HUGE, "no-huge", NULL, "use no huge pages, even where some are free"},
	{'u', "no-pci", NULL, "Refuse to attach any PCI device"},
	{'A', "pci-allowed", "ADDRESS", "Attach only the PCI devices named so; may be repeated"},
	{'B', "pci-blocked", "ADDRESS", "Refuse to attach this PCI device; may be repeated"},
	{'f', "pid-file", "FILE", "keep the process id here while running"},
	{'L', "logflag", "TOPIC", "log this topic's debug messages; may be repeated"},
	{KEY_SILENCE, "silence-noticelog", NULL, "log only warnings and errors"},
	{KEY_RPC_SCHEMA, "rpc-schema", NULL, "print the RPC methods and parameters as JSON"},
	{'v', "version", NULL, "print the version"},
	{'h', "help", NULL, "print this help"},

	{KEY_LCORES, "lcores", "LIST", "not supported: use -m"},
	{KEY_RPCS_ALLOWED, "rpcs-allowed", "LIST", "not supported"},

	{'s', "mem-size", "SIZE", NULL},
	{'n', "mem-channels", "COUNT", NULL},
	{'g', "single-file-segments", NULL, NULL},
	{'R', "huge-unlink", NULL, NULL},
	{'i', "shm-id", "ID", NULL},
	{'d', "limit-coredump", NULL, NULL},
	{'e', "tpoint-group", "GROUP", NULL},
	{KEY_TUNING, "base-virtaddr", "ADDRESS", NULL},
	{KEY_TUNING, "disable-cpumask-locks", NULL, NULL},
	{KEY_TUNING, "enforce-numa", NULL, NULL},
	{KEY_TUNING, "env-context", "TEXT", NULL},
	{KEY_TUNING, "huge-dir", "DIR", NULL},
	{KEY_TUNING, "iova-mode", "MODE", NULL},
	{KEY_TUNING, "msg-mempool-size", "COUNT", NULL},
	{KEY_TUNING, "num-trace-entries", "COUNT", NULL},
	{KEY_TUNING, "num-trace-threads", "COUNT", NULL},
	{KEY_TUNING, "vfio-vf-token", "UUID", NULL},
};

/* What getopt_long() returns for the long name of table[i] is this plus i. */
#define LONG_NAME_BASE 1024

struct parser {
	struct flags *flags;
	const char *main_core;
	bool no_rpc_server;
	bool ignored[ARRAY_SIZE(table)];
};

static char *spell(const struct flag *flag)
{
	if (flag->key < KEY_FIRST_LONG)
		return string_printf("-%c/--%s", flag->key, flag->name);
	return string_printf("--%s", flag->name);
}

void flags_print_help(void)
{
	const struct log_flag *topic;

	puts("Usage: penstock [FLAG]...\nServes disks to virtual machines.\n");
	for (const struct flag *flag = table; flag < table + ARRAY_SIZE(table); flag++) {
		AUTO_FREE char *usage = flag->value
						? string_printf("--%s %s", flag->name, flag->value)
						: string_printf("--%s", flag->name);

		if (!flag->help && flag[-1].help)
			puts("\nSPDK's flags that are accepted, and have no effect:");
		if (flag->key < KEY_FIRST_LONG)
			printf("  -%c, ", flag->key);
		else
			printf("      ");
		printf("%-*s%s\n", flag->help ? 27 : 0, usage, flag->help ? flag->help : "");
	}
	printf("\nTopics for -L: all");
	list_for_each(topic, &log_flags, link)
		printf(", %s", topic->name);
	putchar('\n');
}

static int check_folder(const char *path, struct error *err)
{
	struct stat status;

	if (stat(path, &status))
		return error_set(err, -errno, "cannot use the folder %s: %m%s", path,
				 errno == ENOENT ? "; create it first" : "");
	return S_ISDIR(status.st_mode) ? 0 : error_set(err, -ENOTDIR, "%s is not a folder", path);
}

/* The size is not used, but a flag that is taken for it by mistake would be lost. */
static int check_size(const char *text, struct error *err)
{
	size_t digits = strspn(text, "0123456789");

	if (!digits || text[digits + strspn(text + digits, "kKmMgGiB")])
		return error_set(err, -EINVAL, "'%s' is not a size such as 1024 or 2G", text);
	return 0;
}

static int apply(struct parser *parser, int key, const char *value, struct error *err)
{
	struct flags *flags = parser->flags;
	struct app_options *app = &flags->app;

	switch (key) {
	case 'm':
		return env_parse_cores(value, &app->reactors.cores, err);
	case 'p':
		parser->main_core = value;
		break;
	case 'S':
		flags->socket_dir = value;
		return check_folder(value, err);
	case 'r':
		app->rpc_socket = value;
		break;
	case KEY_NO_RPC_SERVER:
		parser->no_rpc_server = true;
		break;
	case 'c':
	case KEY_JSON:
		if (app->config_path)
			return error_set(err, -EINVAL, "only one configuration file can be loaded");
		app->config_path = value;
		break;
	case KEY_SKIP_ERRORS:
		app->skip_config_errors = true;
		break;
	case KEY_STATE_FILE:
		app->state_path = value;
		break;
	case KEY_WAIT_FOR_RPC:
		app->wait_for_rpc = true;
		break;
	case KEY_INTERRUPT_MODE:
		app->reactors.park_early = true;
		break;
	case KEY_POLL_ALWAYS:
		app->reactors.poll_always = true;
		break;
	case KEY_NO_HUGE:
		app->no_huge = true;
		break;
	case 'u':
		pci_forbid_all();
		break;
	case 'A':
	case 'B':
		return pci_add_rule(value, key == 'A', err);
	case 'f':
		app->pid_path = value;
		break;
	case 'L':
		if (app_set_log_topic(value, true))
			return error_set(err, -EINVAL, "there is no topic '%s'; --help lists them",
					 value);
		break;
	case KEY_SILENCE:
		log_set_level(LOG_LEVEL_WARNING);
		break;
	case KEY_RPC_SCHEMA:
		flags->action = ACTION_SCHEMA;
		break;
	case 'v':
		flags->action = ACTION_VERSION;
		break;
	case 'h':
		flags->action = ACTION_HELP;
		break;
	case KEY_LCORES:
		return error_set(err, -ENOTSUP, "not supported; name the cores with -m");
	case KEY_RPCS_ALLOWED:
		return error_set(err, -ENOTSUP,
				 "not supported; the socket's owner may call every method");
	case 's':
		return check_size(value, err);
	}
	return 0;
}

/* By what getopt_long() returns for it. */
static const struct flag *find(int code)
{
	if (code >= LONG_NAME_BASE)
		return &table[code - LONG_NAME_BASE];
	for (const struct flag *flag = table; flag < table + ARRAY_SIZE(table); flag++)
		if (flag->key == code)
			return flag;
	return NULL;
}

static int take(struct parser *parser, int code, const char *word, struct error *err)
{
	const struct flag *flag = find(code == ':' || code == '?' ? optopt : code);

	if (!flag && optopt)
		return error_set(err, -EINVAL, "unknown flag -%c; --help lists the flags", optopt);
	if (!flag)
		return error_set(err, -EINVAL, "unknown flag %s; --help lists the flags", word);

	AUTO_FREE char *name = spell(flag);

	if (code == '?')
		return error_set(err, -EINVAL, "%s takes no value", name);
	if (code == ':' || (flag->value && !*optarg))
		return error_set(err, -EINVAL, "%s needs a value: %s", name, flag->value);
	parser->ignored[flag - table] = !flag->help;
	return apply(parser, flag->key, optarg, err) ? error_prefix(err, "%s", name) : 0;
}

static int check_main_core(const char *text, cpu_set_t *cores, struct error *err)
{
	char *end;
	unsigned long core = strtoul(text, &end, 10);

	if (*end || core >= CPU_SETSIZE)
		return error_set(err, -EINVAL, "-p/--main-core: '%s' is not a core's number", text);
	if (!CPU_COUNT(cores))
		CPU_SET(core, cores);
	if (!CPU_ISSET(core, cores))
		return error_set(err, -EINVAL, "-p/--main-core: core %lu is not in the mask of -m",
				 core);
	return 0;
}

static void report_ignored(const struct parser *parser)
{
	char names[512] = "";
	size_t used = 0;

	for (size_t i = 0; i < ARRAY_SIZE(table) && used < sizeof(names); i++)
		if (parser->ignored[i])
			used += snprintf(names + used, sizeof(names) - used, " --%s",
					 table[i].name);
	if (used)
		log_notice("ignoring SPDK's flags that have no effect here:%s", names);
}

static int finish(const struct parser *parser, struct error *err)
{
	struct app_options *app = &parser->flags->app;

	if (app->reactors.poll_always && app->reactors.park_early)
		return error_set(err, -EINVAL, "give --poll-always or --interrupt-mode, not both");
	if (parser->no_rpc_server && app->wait_for_rpc)
		return error_set(err, -EINVAL, "give --wait-for-rpc or --no-rpc-server, not both");
	if (parser->main_core && check_main_core(parser->main_core, &app->reactors.cores, err))
		return err->code;
	if (parser->no_rpc_server)
		app->rpc_socket = NULL;
	report_ignored(parser);
	return 0;
}

int flags_parse(int argc, char **argv, struct flags *flags, struct error *err)
{
	struct option names[ARRAY_SIZE(table) + 1] = {0};
	char letters[2 * ARRAY_SIZE(table) + 2] = ":", *letter = letters + 1;
	struct parser parser = {.flags = flags};
	int code;

	for (size_t i = 0; i < ARRAY_SIZE(table); i++) {
		names[i] = (struct option){table[i].name,
					   table[i].value ? required_argument : no_argument, NULL,
					   LONG_NAME_BASE + i};
		if (table[i].key >= KEY_FIRST_LONG)
			continue;
		*letter++ = table[i].key;
		if (table[i].value)
			*letter++ = ':';
	}

	*flags = (struct flags){.app = {.name = "penstock",
					.rpc_socket = DEFAULT_RPC_SOCKET,
					.stop_on_signals = true}};
	while ((code = getopt_long(argc, argv, letters, names, NULL)) != -1)
		if (take(&parser, code, argv[optind - 1], err))
			return err->code;
	if (optind < argc)
		return error_set(err, -EINVAL,
				 "unexpected argument '%s'; a configuration file goes after -c",
				 argv[optind]);
	return finish(&parser, err);
}
