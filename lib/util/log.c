/*
 * The log. A line is built on the stack and goes out in one write(), so threads neither interleave
 * nor allocate.
 */
#include <penstock/log.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MESSAGE_SIZE 1024
#define ESCAPE_LENGTH 4
#define LIMIT_BURST 5
#define LIMIT_PERIOD_MS 5000

struct list log_flags = LIST_INIT(log_flags);

static enum log_level threshold = LOG_LEVEL_NOTICE;

static const char *const level_names[] = {"error", "warning", "notice", "info", "debug"};

/* Loading the time zone allocates, so it must not be left to a reactor's first message. */
static CONSTRUCTOR void load_time_zone(void)
{
	tzset();
}

void log_set_level(enum log_level level)
{
	store_once(threshold, level);
}

enum log_level log_get_level(void)
{
	return load_once(threshold);
}

static size_t format_time(char *to, size_t size)
{
	struct timespec now;
	struct tm local;
	size_t length;

	clock_gettime(CLOCK_REALTIME, &now);
	length = strftime(to, size, "[%F %T", localtime_r(&now.tv_sec, &local));
	return length + snprintf(to + length, size - length, ".%06ld]", now.tv_nsec / 1000);
}

static size_t escape(char *to, const char *text)
{
	unsigned char previous = 0;
	char *end = to;

	for (const unsigned char *c = (const unsigned char *)text; *c; previous = *c++) {
		/* Terminals also obey U+0080 to U+009F. */
		bool c1 = (*c == 0xc2 && (c[1] & 0xe0) == 0x80) ||
			  (previous == 0xc2 && (*c & 0xe0) == 0x80);

		if (*c < ' ' || *c == 0x7f || c1)
			end += sprintf(end, "\\x%02x", *c);
		else
			*end++ = *c;
	}
	return end - to;
}

static void write_line(const char *label, uint32_t dropped, const char *format, va_list args)
{
	char message[MESSAGE_SIZE] = "", line[MESSAGE_SIZE * ESCAPE_LENGTH + 256];
	int saved_errno = errno;
	size_t length;

	vsnprintf(message, sizeof(message), format, args);
	length = format_time(line, 64);
	length += sprintf(line + length, " %.64s: ", label);
	length += escape(line + length, message);
	if (dropped)
		length += sprintf(line + length, " (%u like it were dropped)", dropped);
	line[length++] = '\n';
	while (write(STDERR_FILENO, line, length) < 0 && errno == EINTR)
		;
	errno = saved_errno;
}

void log_write(enum log_level level, const char *format, ...)
{
	va_list args;

	if (level > log_get_level())
		return;
	va_start(args, format);
	write_line(level_names[level], 0, format, args);
	va_end(args);
}

/* Each message moves `next_ms` a period on, and it may run a burst ahead of the clock. */
static bool limit_allows(struct log_limit *limit)
{
	uint64_t now_ms, next_ms = load_once(limit->next_ms);
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
	now_ms = now.tv_sec * UINT64_C(1000) + now.tv_nsec / 1000000;
	if (next_ms > now_ms + (LIMIT_BURST - 1) * LIMIT_PERIOD_MS)
		return false;
	store_once(limit->next_ms, MAX(next_ms, now_ms) + LIMIT_PERIOD_MS);
	return true;
}

void log_limited(struct log_limit *limit, enum log_level level, const char *format, ...)
{
	va_list args;

	if (level > log_get_level())
		return;
	if (!limit_allows(limit)) {
		__atomic_fetch_add(&limit->dropped, 1, __ATOMIC_RELAXED);
		return;
	}
	va_start(args, format);
	write_line(level_names[level], __atomic_exchange_n(&limit->dropped, 0, __ATOMIC_RELAXED),
		   format, args);
	va_end(args);
}

void log_topic(const struct log_flag *flag, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	write_line(flag->name, 0, format, args);
	va_end(args);
}

int log_set_flag(const char *name, bool enabled)
{
	bool all = !strcmp(name, "all"), found = all;

	for (struct list *node = log_flags.next; node != &log_flags; node = node->next) {
		struct log_flag *flag = container_of(node, struct log_flag, link);

		if (all || !strcmp(name, flag->name)) {
			store_once(flag->enabled, enabled);
			found = true;
		}
	}
	return found ? 0 : -ENOENT;
}
