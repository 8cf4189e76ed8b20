/* The request queues (virtio 1.2, 5.6.6.1): commands on their way to a LUN and back. */
#include "controller.h"

#define HEADER_SIZE sizeof(struct virtio_scsi_cmd_req)
#define RESPONSE_SIZE sizeof(struct virtio_scsi_cmd_resp)
#define OUTCOME_SIZE offsetof(struct virtio_scsi_cmd_resp, sense)

_Static_assert(VIRTQ_MAX_SEGMENTS <= BDEV_MAX_SEGMENTS, "any chain can be submitted");
_Static_assert(SCSI_MAX_SENSE_SIZE <= VIRTIO_SCSI_SENSE_SIZE, "any sense fits");
_Static_assert(sizeof(struct scsi_request) <= 320, "a request is meant to stay small");

static struct scsi_request *request_of(struct scsi_task *task)
{
	return container_of(task, struct scsi_request, task);
}

static void respond(struct scsi_request *request, const struct virtio_scsi_cmd_resp *response,
		    uint32_t data_bytes)
{
	size_t written = chain_reply(&request->request, response, RESPONSE_SIZE);

	vhost_ring_complete(request->ring, &request->request, written + data_bytes);
}

static __attribute__((noinline)) void respond_in_full(struct scsi_task *task)
{
	struct virtio_scsi_cmd_resp response = {
		.resid = task->buffer_bytes - task->moved_bytes,
		.status = task->status,
	};

	if (task->status == SCSI_CHECK_CONDITION)
		response.sense_len = scsi_task_sense(task, response.sense);
	respond(request_of(task), &response, task->data_out ? 0 : task->moved_bytes);
}

/* A success is all zeros. Its sense is left alone, which spares two of the guest's cache lines. */
static void task_done(struct scsi_task *task)
{
	struct scsi_request *request = request_of(task);

	if (unlikely(task->status || task->moved_bytes != task->buffer_bytes ||
		     !request->response)) {
		respond_in_full(task);
		return;
	}
	memset(request->response, 0, OUTCOME_SIZE);
	vhost_ring_complete(request->ring, &request->request, request->request.writable_bytes);
}

static void describe_buffer(struct scsi_task *task, uint32_t bytes)
{
	struct scsi_request *request = request_of(task);

	task->iov_count = virtq_slice(&request->ring->virtq, &request->request,
				      HEADER_SIZE + (task->data_out ? 0 : RESPONSE_SIZE), bytes,
				      &task->io.iov);
}

static const struct scsi_transport transport = {.done = task_done, .shorten = describe_buffer};

static __attribute__((noinline)) void refuse(struct scsi_request *request, uint8_t reason,
					     uint32_t residual)
{
	respond(request, &(struct virtio_scsi_cmd_resp){.response = reason, .resid = residual}, 0);
}

/* The header may be the guest's own, so what is needed of it is copied before it is looked at. */
static ALWAYS_INLINE void submit(const struct scsi_controller *controller,
				 struct scsi_request *request, const uint8_t *header)
{
	struct scsi_task *task = &request->task;
	uint8_t address[8];

	memcpy(address, header + offsetof(struct virtio_scsi_cmd_req, lun), sizeof(address));
	memcpy(task->cdb, header + offsetof(struct virtio_scsi_cmd_req, cdb), sizeof(task->cdb));
	__atomic_signal_fence(__ATOMIC_SEQ_CST);

	struct scsi_lun *lun = target_at(controller, address);

	task->transport = &transport;
	task->absent_lun = !is_lun_0(address);
	if (likely(lun))
		scsi_submit(lun, task);
	else
		refuse(request, VIRTIO_SCSI_S_BAD_TARGET, task->buffer_bytes);
}

/* The header, data out, the response and data in follow each other, wherever segments divide. */
static __attribute__((noinline)) void serve_any(const struct scsi_controller *controller,
						struct scsi_request *request)
{
	const struct virtq_request *chain = &request->request;
	struct scsi_task *task = &request->task;
	uint8_t header[HEADER_SIZE];

	if (chain->readable_bytes < HEADER_SIZE || chain->writable_bytes < RESPONSE_SIZE) {
		refuse(request, VIRTIO_SCSI_S_FAILURE, 0);
		return;
	}

	const struct iovec *first_writable = &chain->iov[chain->readable_count];
	uint64_t out = chain->readable_bytes - HEADER_SIZE,
		 in = chain->writable_bytes - RESPONSE_SIZE;

	/* We do not offer VIRTIO_SCSI_F_INOUT. */
	if ((out && in) || out + in > UINT32_MAX - RESPONSE_SIZE) {
		refuse(request, VIRTIO_SCSI_S_FAILURE, MIN(out + in, UINT32_MAX));
		return;
	}
	request->response =
		first_writable->iov_len >= OUTCOME_SIZE ? first_writable->iov_base : NULL;
	task->data_out = out;
	task->buffer_bytes = out + in;
	describe_buffer(task, task->buffer_bytes);
	iov_gather(chain->iov, chain->readable_count, 0, header, sizeof(header));
	submit(controller, request, header);
}

/*
 * A command with data, whose header and response are segments of their own. Nothing here branches
 * on its direction, since guests mix them.
 */
static ALWAYS_INLINE bool serve_plain(const struct scsi_controller *controller,
				      struct scsi_request *request)
{
	const struct virtq_request *chain = &request->request;
	unsigned count = chain->count, readable = chain->readable_count;
	unsigned data_out = readable > 1, data_count = count - 2;

	if (unlikely(count < 3 || readable != 1 + data_out * data_count))
		return false;

	const struct iovec *header = chain->iov, *response = header + readable;
	uint64_t length =
		chain->readable_bytes + chain->writable_bytes - HEADER_SIZE - RESPONSE_SIZE;

	if (unlikely(header->iov_len != HEADER_SIZE || response->iov_len != RESPONSE_SIZE ||
		     length > INT32_MAX))
		return false;
	request->response = response->iov_base;
	request->task.data_out = data_out;
	request->task.buffer_bytes = length;
	request->task.io.iov = header + 2 - data_out;
	request->task.iov_count = data_count;
	submit(controller, request, header->iov_base);
	return true;
}

void serve_commands(struct vhost_ring *ring, struct virtq_request **requests, unsigned count)
{
	const struct scsi_controller *controller = controller_of(ring->device);

	for (unsigned i = 0; i < count; i++) {
		struct scsi_request *request =
			container_of(requests[i], struct scsi_request, request);

		request->ring = ring;
		if (unlikely(!serve_plain(controller, request)))
			serve_any(controller, request);
	}
}
