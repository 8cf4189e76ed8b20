/*
 * The log. A line is built on the stack and goes out in one write(), so threads neither interleave
 * nor allocate. No thread waits for whoever reads it: a line that does not fit is dropped and
 * counted.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <penstock/log.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <syslog.h>
#include <time.h>
#include <unistd.h>

#define MESSAGE_SIZE 1024
#define LINE_SIZE PIPE_BUF /* a pipe that polls as writable has room for this much */
#define LINE_TAIL_SIZE 64
#define LIMIT_BURST 5
#define LIMIT_PERIOD_MS 5000

struct list log_flags = LIST_INIT(log_flags);

static enum log_level threshold = LOG_LEVEL_NOTICE;

/* The lock keeps the room that one thread has found from going to another. */
static struct {
	pthread_mutex_t lock;
	uint64_t dropped, reported; /* lines */
	bool in_line;		    /* a terminal took only part of the last */
} output = {.lock = PTHREAD_MUTEX_INITIALIZER};

static const char *const level_names[] = {"error", "warning", "notice", "info", "debug"};

static const int priorities[] = {LOG_ERR, LOG_WARNING, LOG_NOTICE, LOG_INFO, LOG_DEBUG};
static bool goes_to_journal;

/* The variable is inherited by programs whose standard error has since been sent elsewhere. */
static CONSTRUCTOR void look_for_journal(void)
{
	const char *stream = getenv("JOURNAL_STREAM");
	struct stat file;
	char ours[48];

	if (!stream || fstat(STDERR_FILENO, &file))
		return;
	snprintf(ours, sizeof(ours), "%ju:%ju", (uintmax_t)file.st_dev, (uintmax_t)file.st_ino);
	goes_to_journal = !strcmp(stream, ours);
}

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

/* The journal keeps the time itself, and takes a priority off the start of a line. */
static size_t begin_line(char *to, size_t size, enum log_level level)
{
	struct timespec now;
	struct tm local;
	size_t length;

	if (goes_to_journal)
		return snprintf(to, size, "<%d>", priorities[level]);
	clock_gettime(CLOCK_REALTIME, &now);
	length = strftime(to, size, "[%F %T", localtime_r(&now.tv_sec, &local));
	return length + snprintf(to + length, size - length, ".%06ld] ", now.tv_nsec / 1000);
}

/* Not by setting O_NONBLOCK, which would be set for everybody who shares the descriptor. */
void log_never_block(void)
{
	struct stat file;

	if (fstat(STDERR_FILENO, &file) || !(S_ISFIFO(file.st_mode) || isatty(STDERR_FILENO)))
		return;

	int fd = open("/proc/self/fd/2", O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);

	if (fd >= 0)
		dup2(fd, STDERR_FILENO);
	close_fd(&fd);
}

uint64_t log_dropped_lines(void)
{
	return load_once(output.dropped);
}

static bool write_if_room(const char *line, size_t length)
{
	struct pollfd probe = {.fd = STDERR_FILENO, .events = POLLOUT};
	ssize_t written = poll(&probe, 1, 0) == 1 ? write(STDERR_FILENO, line, length) : 0;

	if (written > 0)
		output.in_line = line[written - 1] != '\n';
	return written == (ssize_t)length;
}

static bool report_dropped_lines(void)
{
	char line[256] = "\n";
	size_t length = output.in_line;

	length += begin_line(line + length, 64, LOG_LEVEL_WARNING);
	length += sprintf(line + length,
			  "warning: %" PRIu64
			  " lines of the log were dropped, as nothing read them\n",
			  output.dropped - output.reported);
	if (!write_if_room(line, length))
		return false;
	output.reported = output.dropped;
	return true;
}

static void write_line(enum log_level level, const char *label, uint32_t dropped,
		       const char *format, va_list args)
{
	char message[MESSAGE_SIZE] = "", line[LINE_SIZE];
	int saved_errno = errno;
	size_t length;

	vsnprintf(message, sizeof(message), format, args);
	length = begin_line(line, 64, level);
	length += sprintf(line + length, "%.64s: ", label);
	length += text_escape(line + length, sizeof(line) - length - LINE_TAIL_SIZE, message);
	if (dropped)
		length += sprintf(line + length, " (%u like it were dropped)", dropped);
	line[length++] = '\n';

	pthread_mutex_lock(&output.lock);
	if ((output.dropped != output.reported && !report_dropped_lines()) ||
	    !write_if_room(line, length))
		store_once(output.dropped, output.dropped + 1);
	pthread_mutex_unlock(&output.lock);
	errno = saved_errno;
}

void log_write(enum log_level level, const char *format, ...)
{
	va_list args;

	if (level > log_get_level())
		return;
	va_start(args, format);
	write_line(level, level_names[level], 0, format, args);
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
	write_line(level, level_names[level],
		   __atomic_exchange_n(&limit->dropped, 0, __ATOMIC_RELAXED), format, args);
	va_end(args);
}

void log_topic(const struct log_flag *flag, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	write_line(LOG_LEVEL_DEBUG, flag->name, 0, format, args);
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
