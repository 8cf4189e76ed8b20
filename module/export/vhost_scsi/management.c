/*
 * The control queue (virtio 1.2, 5.6.6.2).
 *
 * Task management runs in a fiber. Whoever drains this ring waits for that fiber with the device
 * locked, so it must not need the lock, nor anything of a ring that is paused.
 */
#include "controller.h"

#define FUNCTION_COMPLETE VIRTIO_SCSI_S_OK

static struct scsi_request *request_of(struct message *message)
{
	return container_of(message, struct scsi_request, management.message);
}

static void reply(struct scsi_request *request, const void *response, size_t size)
{
	vhost_ring_complete(request->ring, &request->request,
			    chain_reply(&request->request, response, size));
}

static void fetch_waiting(void *arg)
{
	struct vhost_ring *ring = arg;
	struct poller *poller = &ring->queue.poller;

	queue_wake(&ring->queue);
	for (unsigned fetched = 0, count = 1;
	     ring->queue.attached && count && fetched < ring->virtq.size; fetched += count)
		count = poller->poll(poller);
}

/* A command that is still in its ring must not run after the guest has been told it is gone. */
static void fetch_all_waiting_wait(const struct vhost_device *device)
{
	for (unsigned i = FIRST_REQUEST_RING; i < VHOST_MAX_RINGS; i++) {
		struct vhost_ring *ring = vhost_device_ring(device, i);

		if (ring && ring->running)
			queue_call_wait(&ring->queue, fetch_waiting, ring);
	}
}

/* Commands end with their own status, so that an abort or a query finds none of them left. */
static uint8_t manage_wait(const struct vhost_device *device,
			   const struct virtio_scsi_ctrl_tmf_req *request)
{
	enum scsi_management function = SCSI_FINISH_TASKS;

	fetch_all_waiting_wait(device);

	struct scsi_lun *lun = target_at(controller_of(device), request->lun);

	if (!lun)
		return VIRTIO_SCSI_S_BAD_TARGET;
	if (request->subtype == VIRTIO_SCSI_T_TMF_I_T_NEXUS_RESET)
		function = SCSI_RESET_NEXUS;
	else if (!is_lun_0(request->lun))
		return VIRTIO_SCSI_S_INCORRECT_LUN;
	else if (request->subtype == VIRTIO_SCSI_T_TMF_LOGICAL_UNIT_RESET)
		function = SCSI_RESET_LUN;
	else if (request->subtype == VIRTIO_SCSI_T_TMF_CLEAR_ACA ||
		 request->subtype > VIRTIO_SCSI_T_TMF_QUERY_TASK_SET)
		return VIRTIO_SCSI_S_FUNCTION_REJECTED;
	scsi_lun_manage_wait(lun, function);
	return FUNCTION_COMPLETE;
}

static void back_on_reactor(struct message *message)
{
	struct scsi_request *request = request_of(message);

	request->ring->fetch_limit++;
	/* The next function would fetch the commands that a bar is keeping in their rings. */
	if (!queue_heed_bar(&request->ring->queue))
		queue_wake(&request->ring->queue);
	reply(request, &request->management.response, sizeof(request->management.response));
}

static void run_wait(struct message *message)
{
	struct scsi_request *request = request_of(message);

	request->management.response =
		manage_wait(request->ring->device, &request->management.request);
	message->deliver = back_on_reactor;
	reactor_post(request->management.reactor, message);
}

/* A disk has no asynchronous notifications to offer. */
static void answer_notification(struct scsi_request *request)
{
	const struct virtq_request *chain = &request->request;
	struct virtio_scsi_ctrl_an_req query;
	struct virtio_scsi_ctrl_an_resp response = {0};

	if (iov_gather(chain->iov, chain->readable_count, 0, &query, sizeof(query)) < sizeof(query))
		response.response = VIRTIO_SCSI_S_FAILURE;
	else if (!target_at(controller_of(request->ring->device), query.lun))
		response.response = VIRTIO_SCSI_S_BAD_TARGET;
	else if (!is_lun_0(query.lun))
		response.response = VIRTIO_SCSI_S_INCORRECT_LUN;
	reply(request, &response, sizeof(response));
}

static void serve_one(struct scsi_request *request)
{
	const struct virtq_request *chain = &request->request;
	struct virtio_scsi_ctrl_tmf_req *header = &request->management.request;
	size_t size = iov_gather(chain->iov, chain->readable_count, 0, header, sizeof(*header));

	if (size >= sizeof(header->type) && (header->type == VIRTIO_SCSI_T_AN_QUERY ||
					     header->type == VIRTIO_SCSI_T_AN_SUBSCRIBE)) {
		answer_notification(request);
	} else if (size < sizeof(*header) || header->type != VIRTIO_SCSI_T_TMF ||
		   !chain->writable_bytes) {
		reply(request, &(uint8_t){VIRTIO_SCSI_S_FAILURE}, 1);
	} else {
		request->ring->fetch_limit--; /* which bounds the fibers that a guest can start */
		request->management.reactor = reactor_self();
		request->management.message.deliver_wait = run_wait;
		control_post(&request->management.message);
	}
}

void serve_management(struct vhost_ring *ring, struct virtq_request **requests, unsigned count)
{
	for (unsigned i = 0; i < count; i++) {
		struct scsi_request *request =
			container_of(requests[i], struct scsi_request, request);

		request->ring = ring;
		serve_one(request);
	}
}
