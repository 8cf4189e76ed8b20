/* The VFIOUSER transport, an NVMe controller as a PCI function: lib/vfio_user on lib/nvme_rings. */
#include <penstock/nvme_rings.h>
#include <penstock/nvmf.h>
#include <penstock/rpc.h>
#include <penstock/vfio_user.h>
#include <penstock/vfio_user_wire.h>
#include <string.h>

/* Nobody's: the ID that emulators use for devices of their own, and "PS". */
#define VENDOR_ID 0x1234
#define DEVICE_ID 0x5053
#define BAR_SIZE (16 * KiB)

/* A listener, which has a controller while it has a client. */
struct endpoint {
	struct nvmf_listener listener;
	struct vfio_user_server server;
	struct nvme_rings_host host;
	struct nvme_rings *controller;
	char *traddr, *trsvcid;
};

static struct nvmf_transport transport;
static bool maps_doorbells, shadows_doorbells;

static struct endpoint *endpoint_of(const struct vfio_user_server *server)
{
	return container_of(server, struct endpoint, server);
}

static const struct vfio_user_server *server_of(const struct nvme_rings_host *host)
{
	return &container_of(host, struct endpoint, host)->server;
}

static void interrupt(const struct nvme_rings_host *host, unsigned vector)
{
	vfio_user_interrupt(server_of(host), vector);
}

/* A client lowers INTx when the guest touches the BAR, which shadow doorbells would spare it. */
static bool may_shadow_doorbells(const struct nvme_rings_host *host)
{
	return shadows_doorbells && !vfio_user_uses_intx(server_of(host));
}

static int connect_wait(struct vfio_user_server *server, const json_t *saved, struct error *err)
{
	struct endpoint *endpoint = endpoint_of(server);

	endpoint->host = (struct nvme_rings_host){
		.name = server->path,
		.group = &endpoint->listener.group,
		.ana_states = endpoint->listener.ana_states,
		.vendor_id = server->vendor_id,
		.memory = server->memory,
		.doorbells = server->mapped,
		.may_shadow_doorbells = may_shadow_doorbells,
		.interrupt = interrupt,
	};
	endpoint->controller =
		nvme_rings_create_wait(endpoint->listener.target, &endpoint->host, saved, err);
	return endpoint->controller ? 0 : err->code;
}

static void disconnect_wait(struct vfio_user_server *server)
{
	struct nvme_rings *controller = endpoint_of(server)->controller;

	endpoint_of(server)->controller = NULL;
	nvme_rings_destroy_wait(controller);
}

static void read_bar(struct vfio_user_server *server, uint64_t offset, void *to, size_t length)
{
	nvme_rings_read(endpoint_of(server)->controller, offset, to, length);
}

static void write_bar(struct vfio_user_server *server, uint64_t offset, const void *from,
		      size_t length)
{
	nvme_rings_write(endpoint_of(server)->controller, offset, from, length);
}

static bool reset_wait(struct vfio_user_server *server)
{
	return nvme_rings_reset_wait(endpoint_of(server)->controller);
}

static void pause_wait(struct vfio_user_server *server)
{
	nvme_rings_pause_wait(endpoint_of(server)->controller);
}

static void resume_wait(struct vfio_user_server *server)
{
	nvme_rings_resume_wait(endpoint_of(server)->controller);
}

static void release_wait(struct vfio_user_server *server, struct peer_mapping *mapping)
{
	nvme_rings_release_wait(endpoint_of(server)->controller, mapping);
}

static bool intx_asserted(struct vfio_user_server *server)
{
	return nvme_rings_interrupt_asserted(endpoint_of(server)->controller);
}

static int hold_wait(struct vfio_user_server *server, struct error *err)
{
	return nvme_rings_hold_wait(endpoint_of(server)->controller, err);
}

static json_t *save_function(struct vfio_user_server *server)
{
	return nvme_rings_save(endpoint_of(server)->controller);
}

static json_t *save_positions(struct vfio_user_server *server)
{
	return nvme_rings_save_positions(endpoint_of(server)->controller);
}

static int adopt_positions(struct vfio_user_server *server, const json_t *state, struct error *err)
{
	return nvme_rings_adopt_positions(endpoint_of(server)->controller, state, err);
}

static const struct vfio_user_ops function_ops = {
	.connect_wait = connect_wait,
	.disconnect_wait = disconnect_wait,
	.read = read_bar,
	.write = write_bar,
	.reset_wait = reset_wait,
	.pause_wait = pause_wait,
	.resume_wait = resume_wait,
	.release_wait = release_wait,
	.intx_asserted = intx_asserted,
	.hold_wait = hold_wait,
	.save = save_function,
	.save_positions = save_positions,
	.adopt_positions = adopt_positions,
};

static const char *group_state(const struct queue_group *group)
{
	const struct endpoint *endpoint = container_of(group, struct endpoint, listener.group);

	return endpoint->controller ? nvme_rings_state(endpoint->controller) : "listening";
}

/* Listeners. */

static struct endpoint *endpoint_at(const struct nvmf_listener *listener)
{
	return container_of(listener, struct endpoint, listener);
}

static void free_endpoint(struct endpoint *endpoint)
{
	nvmf_listener_destroy(&endpoint->listener);
	free((char *)endpoint->server.path);
	free(endpoint->traddr);
	free(endpoint->trsvcid);
	free(endpoint);
}

static int listen_if_complete(struct nvmf_listener *listener, struct error *err)
{
	struct vfio_user_server *server = &endpoint_at(listener)->server;

	if (server->listener ||
	    (!nvmet_subsystem_is_complete(listener->target) && !vfio_user_is_inherited(server)))
		return 0;
	return vfio_user_listen(server, err);
}

static int check_listener(const struct nvmf_subsystem *subsystem,
			  const struct nvmf_address *address, bool secure_channel,
			  struct error *err)
{
	if (!strcmp(nvmf_subsystem_nqn(subsystem), NVME_DISCOVERY_NQN))
		return error_set(err, -EINVAL, "discovery is only for TCP");
	if (secure_channel)
		return error_set(err, -EINVAL, "secure_channel is only for TCP");
	return *address->traddr ? 0 : error_set(err, -EINVAL, "traddr must name a folder");
}

static struct nvmf_listener *open_listener(struct nvmf_subsystem *subsystem,
					   const struct nvmf_address *address, bool secure_channel,
					   struct error *err)
{
	if (check_listener(subsystem, address, secure_channel, err))
		return NULL;

	struct endpoint *endpoint = zalloc(sizeof(*endpoint));

	endpoint->server = (struct vfio_user_server){
		.ops = &function_ops,
		.path = string_printf("%s/" VFIO_USER_SOCKET_NAME, address->traddr),
		.vendor_id = VENDOR_ID,
		.device_id = DEVICE_ID,
		.class_code = NVME_PCI_CLASS,
		.bar_size = BAR_SIZE,
		.mappable_offset = NVME_REG_DOORBELLS,
		.mappable_size = maps_doorbells ? NVME_RINGS_DOORBELLS_SIZE : 0,
		.doorbell_offset = NVME_REG_DOORBELLS,
		.vector_count = NVME_RINGS_VECTORS,
	};
	endpoint->traddr = string_copy(address->traddr);
	endpoint->trsvcid = string_copy(address->trsvcid);
	nvmf_listener_init(&endpoint->listener, &transport, subsystem, endpoint->server.path);
	endpoint->listener.group.state = group_state;
	endpoint->server.pins_memory = endpoint->listener.target->options.pins_memory;
	if (!listen_if_complete(&endpoint->listener, err))
		return &endpoint->listener;
	free_endpoint(endpoint);
	return NULL;
}

static void close_wait(struct nvmf_listener *listener)
{
	struct endpoint *endpoint = endpoint_at(listener);

	if (endpoint->server.listener)
		vfio_user_close_wait(&endpoint->server);
	free_endpoint(endpoint);
}

static void outlast_self_wait(struct nvmf_listener *listener)
{
	if (endpoint_at(listener)->server.listener)
		listener_outlast_self_wait(endpoint_at(listener)->server.listener);
}

static bool is_at(const struct nvmf_listener *listener, const struct nvmf_address *address)
{
	AUTO_FREE char *wanted = path_absolute(address->traddr);
	AUTO_FREE char *folder = path_absolute(endpoint_at(listener)->traddr);

	return *address->traddr && !strcmp(folder, wanted);
}

static json_t *address_of(const struct nvmf_listener *listener)
{
	const struct endpoint *endpoint = endpoint_at(listener);

	return json_pack("{ss ss ss ss}", "trtype", transport.trtype, "adrfam", "unknown", "traddr",
			 endpoint->traddr, "trsvcid", endpoint->trsvcid);
}

static void save(const struct nvmf_listener *listener, json_t *calls)
{
	const struct endpoint *endpoint = endpoint_at(listener);
	AUTO_FREE char *socket = path_absolute(endpoint->server.path);
	json_t *address = address_of(listener);

	json_object_set_new(address, "traddr", rpc_json_path(endpoint->traddr));
	nvmf_listener_save(listener, address, socket,
			   endpoint->server.listener ? NULL : "it waits for its namespaces' disks",
			   calls);
}

static json_t *list_controllers(const struct nvmf_listener *listener)
{
	const struct nvme_rings *controller = endpoint_at(listener)->controller;

	return controller ? json_pack("[o]", nvme_rings_describe(controller)) : json_array();
}

static json_t *list_pairs(const struct nvmf_listener *listener)
{
	const struct nvme_rings *controller = endpoint_at(listener)->controller;

	return controller ? nvme_rings_list_pairs(controller) : json_array();
}

/* The transport, which decides how guests ring their doorbells. */

static void create(const struct nvmf_transport_params *params)
{
	maps_doorbells = !params->disable_mappable_bar0;
	shadows_doorbells = !params->disable_shadow_doorbells;
}

static json_t *describe(bool for_saving)
{
	json_t *object = json_pack("{sb sb}", "disable_mappable_bar0", !maps_doorbells,
				   "disable_shadow_doorbells", !shadows_doorbells);

	if (!for_saving)
		json_object_update_new(
			object, json_pack("{si si si}", "max_queue_depth", NVMET_MAX_QUEUE_SIZE,
					  "max_io_qpairs_per_ctrlr", NVMET_MAX_QUEUES - 1,
					  "max_io_size", (int)NVMET_MAX_TRANSFER));
	return object;
}

static struct nvmf_transport transport = {
	.trtype = "VFIOUSER",
	.create = create,
	.describe = describe,
	.open = open_listener,
	.close_wait = close_wait,
	.is_at = is_at,
	.address = address_of,
	.save = save,
	.completed = listen_if_complete,
	.outlast_self_wait = outlast_self_wait,
	.list_controllers = list_controllers,
	.list_pairs = list_pairs,
};

static CONSTRUCTOR void register_transport(void)
{
	nvmf_transport_register(&transport);
}
