/*
 * Many vhost-user-blk guests in one thread, each with a load of its own.
 *
 *	crowd [SETTING=N | SOCKET]...
 *
 * A setting holds for the sockets after it: queues, depth, bytes, segments, writes, think_us.
 * The load begins at once. Each line on standard input then prints, as JSON, what each guest has
 * done since the line before. The line "rest" also ends the load; the guests stay connected until
 * the input ends.
 */
#include "guest.h"

#include <err.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define MAX_RINGS 8192
#define SPIN_NS 50000 /* without an answer, before it waits for an interrupt */
#define LOOK_PERIOD_NS 1000000

static struct ring rings[MAX_RINGS];
static struct tally tallies[MAX_RINGS];
static unsigned ring_count, guest_count;
static bool loading = true, anyone_thinks;
static int epoll_fd;

static uint64_t now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

static void change(struct workload *workload, const char *name, unsigned value)
{
	if (strcmp(name, "queues") == 0)
		workload->queues = value;
	else if (strcmp(name, "depth") == 0 && value <= RING_SIZE)
		workload->depth = value;
	else if (strcmp(name, "bytes") == 0)
		workload->bytes = value;
	else if (strcmp(name, "segments") == 0 && value && value <= MAX_DATA_SEGMENTS)
		workload->segments = value;
	else if (strcmp(name, "writes") == 0)
		workload->writes = value;
	else if (strcmp(name, "think_us") == 0)
		workload->think_ns = value * UINT64_C(1000);
	else
		errx(2, "there is no setting %s=%u", name, value);
}

static void watch(int fd, uint32_t edge)
{
	struct epoll_event event = {.events = EPOLLIN | edge, .data.fd = fd};

	if (epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event) < 0)
		err(1, "cannot watch descriptor %d", fd);
}

static void add_guest(const char *path, const struct workload *workload)
{
	if (!workload->queues || workload->queues > MAX_RINGS - ring_count)
		errx(2, "each guest needs a queue, and there can be %d in all", MAX_RINGS);
	guest_attach(path, workload, &rings[ring_count]);
	for (unsigned i = 0; i < workload->queues; i++, ring_count++) {
		rings[ring_count].tally = &tallies[guest_count];
		watch(rings[ring_count].call_fd, EPOLLET);
	}
	anyone_thinks |= workload->think_ns > 0;
	guest_count++;
}

static unsigned serve_all(void)
{
	uint64_t now = now_ns();
	unsigned answers = 0;

	for (unsigned i = 0; i < ring_count; i++)
		answers += ring_serve(&rings[i], now, loading);
	return answers;
}

static void set_interrupts(bool wanted)
{
	for (unsigned i = 0; i < ring_count; i++)
		store_once(rings[i].vring.avail->flags, wanted ? 0 : VRING_AVAIL_F_NO_INTERRUPT);
	full_barrier();
}

static void report(void)
{
	static uint64_t last_ns;
	uint64_t now = now_ns();

	printf("{\"ns\": %" PRIu64 ", \"guests\": [", now - last_ns);
	for (unsigned i = 0; i < guest_count; i++) {
		printf("%s{\"count\": %" PRIu64 ", \"total_ns\": %" PRIu64 ", \"max_ns\": %" PRIu64
		       "}",
		       i ? ", " : "", tallies[i].count, tallies[i].total_ns, tallies[i].max_ns);
		tallies[i] = (struct tally){0};
	}
	puts("]}");
	fflush(stdout);
	last_ns = now;
}

static void obey(void)
{
	char line[16];

	if (!fgets(line, sizeof(line), stdin))
		exit(0);
	if (strcmp(line, "rest\n") == 0)
		loading = false;
	for (unsigned i = 0; !loading && i < ring_count; i++)
		while (!ring_is_empty(&rings[i]))
			if (!serve_all())
				usleep(1000);
	serve_all();
	report();
}

static void look(int timeout_ms)
{
	struct epoll_event events[64];
	int count = epoll_wait(epoll_fd, events, ARRAY_SIZE(events), timeout_ms);

	for (int i = 0; i < count; i++)
		if (events[i].data.fd == STDIN_FILENO)
			obey();
}

static _Noreturn void run(void)
{
	uint64_t answer_ns = 0, look_ns = 0;

	for (;;) {
		uint64_t now = now_ns();

		if (serve_all()) {
			answer_ns = now;
		} else if (now - answer_ns > SPIN_NS) {
			set_interrupts(true);
			if (!serve_all())
				look(anyone_thinks && loading ? 1 : -1);
			set_interrupts(false);
			answer_ns = now_ns();
		}
		if (now - look_ns > LOOK_PERIOD_NS) {
			look(0);
			look_ns = now;
		}
	}
}

int main(int argc, char **argv)
{
	struct workload workload = {.queues = 1, .depth = 1, .bytes = 4096, .segments = 1};
	struct rlimit files;

	getrlimit(RLIMIT_NOFILE, &files);
	files.rlim_cur = files.rlim_max;
	setrlimit(RLIMIT_NOFILE, &files);
	setvbuf(stdin, NULL, _IONBF, 0);
	epoll_fd = epoll_create1(0);
	watch(STDIN_FILENO, 0);

	for (int i = 1; i < argc; i++) {
		char *equals = strchr(argv[i], '/') ? NULL : strchr(argv[i], '=');

		if (equals) {
			*equals = '\0';
			change(&workload, argv[i], strtoul(equals + 1, NULL, 10));
		} else {
			add_guest(argv[i], &workload);
		}
	}
	set_interrupts(false);
	run();
}
