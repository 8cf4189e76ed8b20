/* An NVMe controller as a PCI function: what joins lib/vfio_user to lib/nvme_target. */
#include "export.h"

#include <penstock/nvme_spec.h>
#include <penstock/vfio_user_wire.h>

/* Nobody's: the ID that emulators use for devices of their own, and "PS". */
#define VENDOR_ID 0x1234
#define DEVICE_ID 0x5053
#define BAR_SIZE (16 * KiB)

static struct endpoint *endpoint_of(const struct vfio_user_server *server)
{
	return container_of(server, struct endpoint, server);
}

static const struct vfio_user_server *server_of(const struct nvmet_host *host)
{
	return &container_of(host, struct endpoint, host)->server;
}

static void interrupt(const struct nvmet_host *host, unsigned vector)
{
	vfio_user_interrupt(server_of(host), vector);
}

/* A client lowers INTx when the guest touches the BAR, which shadow doorbells would spare it. */
static bool may_shadow_doorbells(const struct nvmet_host *host)
{
	return nvmf_transport.shadows_doorbells && !vfio_user_uses_intx(server_of(host));
}

static int connect_wait(struct vfio_user_server *server, struct error *err)
{
	struct endpoint *endpoint = endpoint_of(server);

	endpoint->host = (struct nvmet_host){
		.name = server->path,
		.group = &endpoint->group,
		.vendor_id = server->vendor_id,
		.memory = server->memory,
		.doorbells = server->mapped,
		.may_shadow_doorbells = may_shadow_doorbells,
		.interrupt = interrupt,
	};
	endpoint->controller = nvmet_controller_create_wait(endpoint->target, &endpoint->host, err);
	return endpoint->controller ? 0 : err->code;
}

static void disconnect_wait(struct vfio_user_server *server)
{
	struct nvmet_controller *controller = endpoint_of(server)->controller;

	endpoint_of(server)->controller = NULL;
	nvmet_controller_destroy_wait(controller);
}

static void read_bar(struct vfio_user_server *server, uint64_t offset, void *to, size_t length)
{
	nvmet_read(endpoint_of(server)->controller, offset, to, length);
}

static void write_bar(struct vfio_user_server *server, uint64_t offset, const void *from,
		      size_t length)
{
	nvmet_write(endpoint_of(server)->controller, offset, from, length);
}

static void reset_wait(struct vfio_user_server *server)
{
	nvmet_reset_wait(endpoint_of(server)->controller);
}

static void pause_wait(struct vfio_user_server *server)
{
	nvmet_pause_wait(endpoint_of(server)->controller);
}

static void resume_wait(struct vfio_user_server *server)
{
	nvmet_resume_wait(endpoint_of(server)->controller);
}

static bool intx_asserted(struct vfio_user_server *server)
{
	return nvmet_interrupt_asserted(endpoint_of(server)->controller);
}

static const struct vfio_user_ops function_ops = {
	.connect_wait = connect_wait,
	.disconnect_wait = disconnect_wait,
	.read = read_bar,
	.write = write_bar,
	.reset_wait = reset_wait,
	.pause_wait = pause_wait,
	.resume_wait = resume_wait,
	.intx_asserted = intx_asserted,
};

static const char *group_state(const struct queue_group *group)
{
	const struct endpoint *endpoint = container_of(group, struct endpoint, group);

	return endpoint->controller ? nvmet_controller_state(endpoint->controller) : "listening";
}

static void free_endpoint(struct endpoint *endpoint)
{
	free((char *)endpoint->server.path);
	free(endpoint->traddr);
	free(endpoint->trsvcid);
	free(endpoint);
}

int nvmf_endpoint_listen(struct endpoint *endpoint, struct error *err)
{
	if (endpoint->server.listener || !nvmet_subsystem_is_complete(endpoint->target))
		return 0;
	return vfio_user_listen(&endpoint->server, err);
}

struct endpoint *nvmf_endpoint_open(struct nvmet_subsystem *target, const char *traddr,
				    const char *trsvcid, struct error *err)
{
	struct endpoint *endpoint = zalloc(sizeof(*endpoint));

	endpoint->server = (struct vfio_user_server){
		.ops = &function_ops,
		.path = string_printf("%s/" VFIO_USER_SOCKET_NAME, traddr),
		.vendor_id = VENDOR_ID,
		.device_id = DEVICE_ID,
		.class_code = NVME_PCI_CLASS,
		.bar_size = BAR_SIZE,
		.mappable_offset = NVME_REG_DOORBELLS,
		.mappable_size = nvmf_transport.maps_doorbells ? NVMET_DOORBELLS_SIZE : 0,
		.vector_count = NVMET_MAX_QUEUES,
	};
	endpoint->target = target;
	endpoint->traddr = string_copy(traddr);
	endpoint->trsvcid = string_copy(trsvcid);
	if (!queue_group_init(&endpoint->group, endpoint->server.path, NULL, err)) {
		endpoint->group.config = target->options.config;
		endpoint->group.state = group_state;
		if (!nvmf_endpoint_listen(endpoint, err))
			return endpoint;
		queue_group_destroy(&endpoint->group);
	}
	free_endpoint(endpoint);
	return NULL;
}

void nvmf_endpoint_close_wait(struct endpoint *endpoint)
{
	list_remove(&endpoint->link);
	config_changed(endpoint->group.config);
	if (endpoint->server.listener)
		vfio_user_close_wait(&endpoint->server);
	queue_group_destroy(&endpoint->group);
	free_endpoint(endpoint);
}

json_t *nvmf_endpoint_address(const struct endpoint *endpoint)
{
	return json_pack("{ss ss ss ss}", "trtype", TRTYPE, "adrfam", "unknown", "traddr",
			 endpoint->traddr, "trsvcid", endpoint->trsvcid);
}
