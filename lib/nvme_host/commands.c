/*
 * The commands that the control thread sends: fibers' own, keep-alives and requests for events.
 *
 * One that is late fails the association. Nothing is received after a failure, so a fiber can then
 * leave with its buffer.
 */
#include "internal.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/epoll.h>

#define PERIODS_PER_TIMEOUT 2

/* Their addresses are the tags. */
static char keep_alive_tag, event_tag;

int nvme_host_fail(struct nvme_host *host, int code, const char *format, ...)
{
	va_list arguments;

	ASSERT_CONTROL_THREAD();
	if (host->failure.code)
		return host->failure.code;
	va_start(arguments, format);
	vsnprintf(host->failure.message, sizeof(host->failure.message), format, arguments);
	va_end(arguments);
	/* That code would pass for the refusal of one command. */
	host->failure.code = code == -EREMOTEIO ? -EIO : code;
	watch_stop(&host->admin.watch);
	timer_stop(&host->keep_alive);
	if (host->dialing_fd >= 0)
		shutdown(host->dialing_fd, SHUT_RDWR);
	condition_broadcast(&host->answered);
	condition_broadcast(host->changed);
	return host->failure.code;
}

static unsigned news_of(uint32_t event)
{
	if (NVME_GET(NVME_EVENT_TYPE, event) != NVME_EVENT_NOTICE)
		return 0;
	switch (NVME_GET(NVME_EVENT_INFO, event)) {
	case NVME_NOTICE_NAMESPACES:
		return NVME_HOST_NAMESPACES;
	case NVME_NOTICE_ANA:
		return NVME_HOST_ANA;
	case NVME_NOTICE_DISCOVERY:
		return NVME_HOST_DISCOVERY;
	default:
		return 0;
	}
}

static void completed(void *arg, void *tag, uint16_t status, uint64_t value)
{
	struct nvme_host *host = arg;

	condition_broadcast(&host->answered);
	if (tag == &keep_alive_tag) {
		host->unanswered_periods = 0;
	} else if (tag != &event_tag) {
		struct host_command *command = tag;

		command->is_answered = true;
		command->status = status;
		command->value = value;
	} else if (!status) { /* a controller that refuses the request is not asked again */
		host->news |= news_of(value);
		host->owes_event_request = true;
		condition_broadcast(host->changed);
	}
}

/* This ends, since no command is added meanwhile, and the target can only answer what it has. */
static void pump(struct nvme_host_driver *driver)
{
	struct nvme_connection *connection = driver->connection;
	struct nvme_host *host = driver->host;

	for (bool goes_on = !host->failure.code; goes_on;) {
		goes_on = nvme_connection_send(connection);
		goes_on |= nvme_connection_receive(connection, completed, host);
	}
	if (nvme_connection_fault(connection))
		nvme_host_fail(host, -ECONNRESET, "%s", nvme_connection_fault(connection));
}

static void became_ready(struct watch *watch, uint32_t events)
{
	(void)events;
	pump(container_of(watch, struct nvme_host_driver, watch));
}

int host_drive(struct nvme_host_driver *driver, struct nvme_host *host,
	       struct nvme_connection *connection)
{
	*driver = (struct nvme_host_driver){{.ready = became_ready}, host, connection};
	if (watch_start(&driver->watch, nvme_connection_fd(connection),
			EPOLLIN | EPOLLOUT | EPOLLET))
		return nvme_host_fail(host, -ENOMEM, "there is no memory to watch a connection");
	return 0;
}

/* Goes with the next command, so a controller cannot keep us busy with events alone. */
static void renew_event_request(struct nvme_host *host)
{
	struct nvme_command *command =
		host->owes_event_request
			? nvme_connection_add(host->admin.connection, NULL, 0, 0, &event_tag)
			: NULL;

	if (command) {
		command->opcode = NVME_ADMIN_ASYNC_EVENT;
		host->owes_event_request = false;
	}
}

static void await_answer_wait(struct nvme_host_driver *driver, struct host_command *command)
{
	struct nvme_host *host = driver->host;
	uint64_t timeout_us = host->options.admin_timeout_us, start_ticks = env_ticks();
	struct nvme_command *queued = NULL;

	while (!host->failure.code && !command->is_answered) {
		uint64_t spent_us = env_ticks_to_ns(env_ticks() - start_ticks) / 1000;

		renew_event_request(host);
		if (!queued && (queued = nvme_connection_add(driver->connection, &command->data, 1,
							     command->data.iov_len, command)))
			*queued = command->command;
		pump(driver);
		if (host->failure.code || command->is_answered)
			break;
		if (spent_us >= timeout_us)
			nvme_host_fail(host, -ETIMEDOUT,
				       "it did not answer %s within %" PRIu64 " ms", command->name,
				       timeout_us / 1000);
		else
			condition_wait(&host->answered, timeout_us - spent_us);
	}
}

int host_run_wait(struct nvme_host *host, struct host_command *command, struct error *err)
{
	struct nvme_host_driver own = {0};

	fiber_share_wait();
	if (!command->queue)
		await_answer_wait(&host->admin, command);
	else if (!host_drive(&own, host, command->queue))
		await_answer_wait(&own, command);
	watch_stop(&own.watch);
	if (!command->is_answered)
		return error_set(err, host->failure.code, "%s", host->failure.message);
	if (command->status)
		return error_set(err, -EREMOTEIO, "it refused %s: %s (status %#x)", command->name,
				 nvme_status_text(command->status), command->status);
	return 0;
}

static void start_period(struct nvme_host *host)
{
	uint64_t us = host->options.keep_alive_timeout_ms * UINT64_C(1000) / PERIODS_PER_TIMEOUT;

	if (!host->failure.code)
		timer_start(&host->keep_alive, env_ticks() + env_ticks_from_us(us));
}

static void keep_alive(struct timer *timer)
{
	struct nvme_host *host = container_of(timer, struct nvme_host, keep_alive);
	struct nvme_command *command;

	/* It may be we that have stood still, with the answer waiting. */
	if (host->unanswered_periods)
		pump(&host->admin);
	renew_event_request(host);
	if (host->unanswered_periods >= PERIODS_PER_TIMEOUT) {
		nvme_host_fail(host, -ETIMEDOUT, "it did not answer a keep-alive within %u ms",
			       host->options.keep_alive_timeout_ms);
	} else if (host->unanswered_periods) {
		host->unanswered_periods++;
	} else if ((command = nvme_connection_add(host->admin.connection, NULL, 0, 0,
						  &keep_alive_tag))) {
		command->opcode = NVME_ADMIN_KEEP_ALIVE;
		host->unanswered_periods = 1;
	}
	pump(&host->admin);
	start_period(host);
}

void host_start_keep_alive(struct nvme_host *host)
{
	host->keep_alive.expired = keep_alive;
	start_period(host);
}

void host_start_events(struct nvme_host *host)
{
	host->owes_event_request = true;
	renew_event_request(host);
	pump(&host->admin);
}

int nvme_host_ping_wait(struct nvme_host *host)
{
	struct host_command ping = {"Keep Alive", .command = {.opcode = NVME_ADMIN_KEEP_ALIVE}};

	return unless_refused(host_run_wait(host, &ping, NULL));
}

int nvme_host_read_wait(struct nvme_host *host, const struct nvme_namespace *ns, uint64_t offset,
			void *data, uint32_t length)
{
	struct host_command read = {"Read", .command = {.opcode = NVME_IO_READ, .nsid = ns->id},
				    .data = {data, length}, .queue = host->queues[0]};

	read.command.slba = offset >> ns->block_shift;
	read.command.cdw12 = (length >> ns->block_shift) - 1;
	return unless_refused(host_run_wait(host, &read, NULL)) ?: read.status;
}

int nvme_host_flush_wait(struct nvme_host *host, uint32_t nsid)
{
	struct host_command flush = {"Flush", .command = {.opcode = NVME_IO_FLUSH, .nsid = nsid},
				     .queue = host->queues[0]};

	return unless_refused(host_run_wait(host, &flush, NULL)) ?: flush.status;
}
