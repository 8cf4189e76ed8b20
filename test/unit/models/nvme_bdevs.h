/* For tests of NVMe bdevs: attaching a model controller, and writing to it from every reactor. */
#pragma once

#include "nvme_model.h"
#include "support/test.h"

#include <penstock/bdev.h>
#include <penstock/rpc_runtime.h>
#include <string.h>

#define BLOCK 4096
#define REQUESTS 600
#define PENDING 1

struct request {
	struct bdev_io io;
	struct iovec iov;
	struct message message;
	struct bdev_desc *desc;
	struct reactor *reactor;
	int status;
};

static struct request requests[REQUESTS];
static char data[REQUESTS][BLOCK];
static struct error err;

static inline int call(const char *method, json_t *params, json_t **result)
{
	json_t *reply = NULL;
	int status = rpc_call_wait(method, params, &reply, &err);

	json_decref(params);
	if (result)
		*result = reply;
	else
		json_decref(reply);
	return status;
}

static inline int attach(const struct nvme_model *model)
{
	if (rpc_phase() == RPC_STARTUP)
		CHECK_EQ(rpc_subsystems_start_wait(&err), 0);
	return call("bdev_nvme_attach_controller",
		    json_pack("{ss ss ss}", "name", model->address, "trtype", "model", "traddr",
			      model->address),
		    NULL);
}

static inline int call_on(const char *method, const char *name)
{
	return call(method, json_pack("{ss}", "name", name), NULL);
}

static inline void shorten_timeout(const char *action)
{
	CHECK_EQ(call("bdev_nvme_set_options",
		      json_pack("{si sI ss}", "timeout_us", 100000, "timeout_admin_us",
				(json_int_t)TEST_PATIENCE_US, "action_on_timeout", action),
		      NULL),
		 0);
}

static inline bool is_in_state(const char *name, const char *wanted)
{
	const char *state = "";
	json_t *reply;

	CHECK_EQ(call("bdev_nvme_get_controllers", json_pack("{ss}", "name", name), &reply), 0);
	CHECK_EQ(json_unpack(reply, "[{s[{ss}]}]", "ctrlrs", "state", &state), 0);

	bool same = !strcmp(state, wanted);

	json_decref(reply);
	return same;
}

static inline struct bdev_desc *open_bdev(const char *name)
{
	struct bdev_desc *desc;

	CHECK(bdev_find(name));
	CHECK_EQ(bdev_open_wait(bdev_find(name),
				&(struct bdev_open_options){.access = BDEV_ACCESS_WRITE}, &desc,
				&err),
		 0);
	return desc;
}

static inline struct bdev_desc *attach_and_open(const struct nvme_model *model)
{
	AUTO_FREE char *name = string_printf("%sn1", model->address);

	CHECK_EQ(attach(model), 0);
	return open_bdev(name);
}

static inline void finish(struct bdev_desc *desc)
{
	bdev_close_wait(desc);
	rpc_subsystems_stop_wait();
}

static inline void request_done(struct bdev_io *io, int status)
{
	struct request *request = container_of(io, struct request, io);

	CHECK(reactor_self() == request->reactor);
	CHECK_EQ(request->status, PENDING);
	store_release(request->status, status);
}

static inline void submit(struct message *message)
{
	struct request *request = container_of(message, struct request, message);

	bdev_submit(bdev_channel(request->desc), &request->io);
}

/* Block after block, from every reactor. */
static inline void begin_writes(struct bdev_desc *desc, unsigned count)
{
	random_fill(data, (size_t)count * BLOCK);
	for (unsigned i = 0; i < count; i++) {
		requests[i] = (struct request){
			.io = {.op = BDEV_WRITE,
			       .offset = (uint64_t)i * BLOCK,
			       .length = BLOCK,
			       .iov = &requests[i].iov,
			       .iov_count = 1,
			       .done = request_done},
			.iov = {data[i], BLOCK},
			.message.deliver = submit,
			.desc = desc,
			.reactor = reactor_at(i % reactor_count()),
			.status = PENDING,
		};
		reactor_post(requests[i].reactor, &requests[i].message);
	}
}

static inline void end_writes(const struct nvme_model *model, unsigned count, int status)
{
	for (unsigned i = 0; i < count; i++) {
		WAIT_UNTIL(load_acquire(requests[i].status) != PENDING);
		CHECK_EQ(requests[i].status, status);
	}
	if (!status)
		CHECK_BYTES(model->disks[1], data, (size_t)count * BLOCK);
}

static inline void check_writes(const struct nvme_model *model, struct bdev_desc *desc, int status)
{
	begin_writes(desc, 8);
	end_writes(model, 8, status);
}
