/* Having a reactor do something, while a fiber waits. */
#include "internal.h"

struct call {
	struct message message;
	void (*run)(void *arg);
	void *arg;
	struct completion completion;
};

static void run_call(struct message *message)
{
	struct call *call = container_of(message, struct call, message);

	call->run(call->arg);
	completion_signal(&call->completion);
}

void reactor_call_wait(struct reactor *reactor, void (*run)(void *arg), void *arg)
{
	struct call call = {.message.deliver = run_call, .run = run, .arg = arg};

	reactor_post(reactor, &call.message);
	completion_wait(&call.completion);
}

void reactors_call_wait(void (*run)(void *arg), void *arg)
{
	for (unsigned i = 0; i < reactor_count(); i++)
		reactor_call_wait(reactor_at(i), run, arg);
}

struct drain {
	struct message message; /* first the request, and then the gate's report */
	struct gate *gate;
	struct completion completion;
};

static void finish_drain(struct message *message)
{
	completion_signal(&container_of(message, struct drain, message)->completion);
}

static void begin_drain(struct message *message)
{
	struct gate *gate = container_of(message, struct drain, message)->gate;

	assert(!gate->drained);
	message->deliver = finish_drain;
	gate->drained = message;
	gate_report_drained(gate);
}

void gate_drain_wait(struct reactor *reactor, struct gate *gate)
{
	struct drain drain = {.message.deliver = begin_drain, .gate = gate};

	reactor_post(reactor, &drain.message);
	completion_wait(&drain.completion);
}
