/* The log: one line a message on standard error, from any thread. */
#pragma once

#include <penstock/list.h>

enum log_level {
	LOG_LEVEL_ERROR,
	LOG_LEVEL_WARNING,
	LOG_LEVEL_NOTICE,
	LOG_LEVEL_INFO,
	LOG_LEVEL_DEBUG
};

/* Messages less urgent than this level are dropped. The default is LOG_LEVEL_NOTICE. */
void log_set_level(enum log_level level);
enum log_level log_get_level(void);

/*
 * A line for which standard error has no room is dropped, and the next says how many were. This
 * extends that to a terminal, and to a pipe that other processes fill too.
 */
void log_never_block(void);
uint64_t log_dropped_lines(void);

/* Control characters, which a peer may have chosen, are escaped. Keeps errno. */
void log_write(enum log_level level, const char *format, ...) PRINTF_LIKE(2, 3);

#define log_error(...) log_write(LOG_LEVEL_ERROR, __VA_ARGS__)
#define log_warning(...) log_write(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_notice(...) log_write(LOG_LEVEL_NOTICE, __VA_ARGS__)
#define log_info(...) log_write(LOG_LEVEL_INFO, __VA_ARGS__)

/*
 * For messages that a guest or a failing device can cause at will: a short burst, then one every
 * few seconds, which says how many were dropped. One for each object; all zeros to begin with.
 */
struct log_limit {
	uint64_t next_ms;
	uint32_t dropped;
};

void log_limited(struct log_limit *limit, enum log_level level, const char *format, ...)
	PRINTF_LIKE(3, 4);

/* A topic of debug messages, which -L and log_set_flag turn on whatever the level. */
struct log_flag {
	const char *name;
	bool enabled;
	struct list link;
};

extern struct list log_flags;

#define LOG_FLAG(topic)                                             \
	static struct log_flag log_flag_##topic = {.name = #topic}; \
	static CONSTRUCTOR void add_log_flag_##topic(void)          \
	{                                                           \
		list_append(&log_flags, &log_flag_##topic.link);    \
	}

#define log_debug(topic, ...)                                      \
	do {                                                       \
		if (unlikely(load_once(log_flag_##topic.enabled))) \
			log_topic(&log_flag_##topic, __VA_ARGS__); \
	} while (0)

void log_topic(const struct log_flag *flag, const char *format, ...) PRINTF_LIKE(2, 3);

/* "all" names every topic. Returns -ENOENT for a name that is none. */
int log_set_flag(const char *name, bool enabled);
