/* The flags that every program shares, which are SPDK's. Tables serve parsing and the help. */
#include <penstock/flags.h>

#include <getopt.h>
#include <penstock/env.h>
#include <penstock/log.h>
#include <penstock/pci.h>
#include <stdio.h>
#include <string.h>

#define MAX_FLAGS 96

/* What getopt_long() returns for the long name of flag i is this plus i. */
#define LONG_NAME_BASE 1024

enum {
	KEY_INTERRUPT_MODE = FLAG_FIRST_LONG,
	KEY_JSON,
	KEY_LCORES,
	KEY_NO_HUGE,
	KEY_POLL_ALWAYS,
	KEY_RPCS_ALLOWED,
	KEY_SILENCE,
	KEY_SKIP_ERRORS,
	KEY_TUNING,
};

static const struct flag shared[] = {
	{'m', "cpumask", "CORES", "run reactors on these: 0x5 or [0,2-3] (default: the first)"},
	{'p', "main-core", "CORE", "must be one of those; has no other effect"},
	{'c', "config", "FILE", "load this JSON configuration"},
	{KEY_JSON, "json", "FILE", "the same as -c"},
	{KEY_SKIP_ERRORS, "json-ignore-init-errors", NULL, "log and skip its calls that fail"},
	{KEY_INTERRUPT_MODE, "interrupt-mode", NULL, "stop polling a silent queue sooner"},
	{KEY_POLL_ALWAYS, "poll-always", NULL, "never stop polling, and never sleep"},
	{KEY_NO_HUGE, "no-huge", NULL, "use no huge pages, even where some are free"},
	{'u', "no-pci", NULL, "refuse to attach any PCI device"},
	{'A', "pci-allowed", "ADDRESS", "attach only the PCI devices named so; may be repeated"},
	{'B', "pci-blocked", "ADDRESS", "refuse to attach this PCI device; may be repeated"},
	{'L', "logflag", "TOPIC", "log this topic's debug messages; may be repeated"},
	{KEY_SILENCE, "silence-noticelog", NULL, "log only warnings and errors"},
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

struct parser {
	const struct command_line *own;
	struct app_options *app;
	struct flag flags[MAX_FLAGS]; /* the program's own, then those that are shared */
	bool ignored[MAX_FLAGS];
	size_t count;
	const char *main_core;
	bool wants_help, wants_version;
};

static char *spell(const struct flag *flag)
{
	if (flag->key < FLAG_FIRST_LONG)
		return string_printf("-%c/--%s", flag->key, flag->name);
	return string_printf("--%s", flag->name);
}

static void print_flags(const struct parser *parser, bool ignored)
{
	for (const struct flag *flag = parser->flags; flag < parser->flags + parser->count;
	     flag++) {
		AUTO_FREE char *usage = flag->value
						? string_printf("--%s %s", flag->name, flag->value)
						: string_printf("--%s", flag->name);

		if (ignored != !flag->help)
			continue;
		if (flag->key < FLAG_FIRST_LONG)
			printf("  -%c, ", flag->key);
		else
			printf("      ");
		printf("%-*s%s\n", ignored ? 0 : 27, usage, ignored ? "" : flag->help);
	}
}

static void print_help(const struct parser *parser)
{
	const struct log_flag *topic;

	printf("Usage: %s [FLAG]...\n%s\n\n", parser->app->name, parser->own->purpose);
	print_flags(parser, false);
	puts("\nSPDK's flags that are accepted, and have no effect:");
	print_flags(parser, true);
	printf("\nTopics for -L: all");
	list_for_each(topic, &log_flags, link)
		printf(", %s", topic->name);
	putchar('\n');
}

/* The size is not used, but a flag that is taken for it by mistake would be lost. */
static int check_size(const char *text, struct error *err)
{
	size_t digits = strspn(text, "0123456789");

	if (!digits || text[digits + strspn(text + digits, "kKmMgGiB")])
		return error_set(err, -EINVAL, "'%s' is not a size such as 1024 or 2G", text);
	return 0;
}

static int apply_shared(struct parser *parser, int key, const char *value, struct error *err)
{
	struct app_options *app = parser->app;

	switch (key) {
	case 'm':
		return env_parse_cores(value, &app->reactors.cores, err);
	case 'p':
		parser->main_core = value;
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
	case 'L':
		if (app_set_log_topic(value, true))
			return error_set(err, -EINVAL, "there is no topic '%s'; --help lists them",
					 value);
		break;
	case KEY_SILENCE:
		log_set_level(LOG_LEVEL_WARNING);
		break;
	case 'v':
		parser->wants_version = true;
		break;
	case 'h':
		parser->wants_help = true;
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
static const struct flag *find(const struct parser *parser, int code)
{
	if (code >= LONG_NAME_BASE)
		return &parser->flags[code - LONG_NAME_BASE];
	for (size_t i = 0; i < parser->count; i++)
		if (parser->flags[i].key == code)
			return &parser->flags[i];
	return NULL;
}

static int take(struct parser *parser, int code, const char *word, struct error *err)
{
	const struct flag *flag = find(parser, code == ':' || code == '?' ? optopt : code);

	if (!flag && optopt)
		return error_set(err, -EINVAL, "unknown flag -%c; --help lists the flags", optopt);
	if (!flag)
		return error_set(err, -EINVAL, "unknown flag %s; --help lists the flags", word);

	AUTO_FREE char *name = spell(flag);

	if (code == '?')
		return error_set(err, -EINVAL, "%s takes no value", name);
	if (code == ':' || (flag->value && !*optarg))
		return error_set(err, -EINVAL, "%s needs a value: %s", name, flag->value);

	const struct command_line *own = parser->own;
	size_t index = flag - parser->flags;
	int rc = index < own->flag_count ? own->apply(own->arg, flag->key, optarg, err)
					 : apply_shared(parser, flag->key, optarg, err);

	parser->ignored[index] = !flag->help;
	return rc ? error_prefix(err, "%s", name) : 0;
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

	for (size_t i = 0; i < parser->count && used < sizeof(names); i++)
		if (parser->ignored[i])
			used += snprintf(names + used, sizeof(names) - used, " --%s",
					 parser->flags[i].name);
	if (used)
		log_notice("ignoring SPDK's flags that have no effect here:%s", names);
}

int flags_flush_output(struct error *err)
{
	return fflush(stdout) || ferror(stdout) ? error_set(err, -EIO, "cannot print: %m") : 0;
}

static int finish(const struct parser *parser, struct error *err)
{
	struct app_options *app = parser->app;

	if (app->reactors.poll_always && app->reactors.park_early)
		return error_set(err, -EINVAL, "give --poll-always or --interrupt-mode, not both");
	if (parser->main_core && check_main_core(parser->main_core, &app->reactors.cores, err))
		return err->code;
	report_ignored(parser);
	if (parser->wants_help)
		print_help(parser);
	else if (parser->wants_version)
		puts("Penstock v" PENSTOCK_VERSION);
	else
		return 0;
	return flags_flush_output(err) ?: FLAGS_ANSWERED;
}

int flags_parse(int argc, char **argv, const struct command_line *own, struct app_options *app,
		struct error *err)
{
	struct option names[MAX_FLAGS + 1] = {0};
	char letters[2 * MAX_FLAGS + 2] = ":", *letter = letters + 1;
	struct parser parser = {
		.own = own, .app = app, .count = own->flag_count + ARRAY_SIZE(shared)};
	int code;

	assert(parser.count <= MAX_FLAGS);
	for (size_t i = 0; i < parser.count; i++) {
		struct flag flag =
			i < own->flag_count ? own->flags[i] : shared[i - own->flag_count];

		parser.flags[i] = flag;
		names[i] = (struct option){flag.name, flag.value ? required_argument : no_argument,
					   NULL, LONG_NAME_BASE + i};
		if (flag.key >= FLAG_FIRST_LONG)
			continue;
		*letter++ = flag.key;
		if (flag.value)
			*letter++ = ':';
	}

	while ((code = getopt_long(argc, argv, letters, names, NULL)) != -1)
		if (take(&parser, code, argv[optind - 1], err))
			return err->code;
	if (optind < argc)
		return error_set(err, -EINVAL,
				 "unexpected argument '%s'; a configuration file goes after -c",
				 argv[optind]);
	return finish(&parser, err);
}
