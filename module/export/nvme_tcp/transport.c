/* The transport's limits, its ports, and the subsystems' listeners on those. */
#include "tcp.h"

#include <netinet/tcp.h>
#include <penstock/take_over.h>
#include <sys/socket.h>

#define MAX_HANDSHAKES 256 /* at once, on one port */
#define HANDSHAKE_GRACE_US 200000
#define HANDSHAKE_RECHECK_US 500
#define LEAST_TRANSFER NVME_TCP_ADMIN_CAPSULE_DATA

struct tcp_listener {
	struct nvmf_listener base;
	struct tcp_port *port;
	char *name;
};

static struct nvmf_transport transport;
static struct list ports = LIST_INIT(ports);
static unsigned handshake_count; /* with those that have been dropped, until they end */

static struct {
	struct nvmet_limits limits;
	uint32_t capsule_data_bytes;
	bool merges_success;
} settings;

/* Ports. */

static struct tcp_connection *new_connection(struct tcp_port *port)
{
	struct tcp_connection *connection = zalloc_aligned(sizeof(*connection));

	connection->port = port;
	connection->pair.ops = &tcp_pair_ops;
	return connection;
}

static void hang_up(struct tcp_connection *connection)
{
	struct tcp_port *port = connection->port;

	if (connection->fault.why)
		log_limited(&port->log_limit, LOG_LEVEL_WARNING,
			    "NVMe port %s: dropped a connection from %s: %s", port->name,
			    connection->pair.peer.traddr, connection->fault.why);
	shutdown(connection->fd, SHUT_RDWR);
	tcp_connection_free(connection);
}

/* The host learns of the end only when none of its commands can still reach a disk. */
static void serve_wait(int fd, void *arg)
{
	struct tcp_port *port = arg;
	struct tcp_connection *connection = new_connection(port);
	struct newcomer newcomer = {0};
	struct error err;

	connection->fd = fd;
	if (lobby_enter(&port->handshakes, &newcomer, fd, MAX_HANDSHAKES))
		log_limited(&port->log_limit, LOG_LEVEL_WARNING,
			    "NVMe port %s: dropped a host: it was the slowest of %d to connect",
			    port->name, MAX_HANDSHAKES);
	handshake_count++;

	int rc = tcp_handshake_wait(connection, &err);

	handshake_count--;
	lobby_leave(&port->handshakes, &newcomer);
	if (!rc)
		nvmf_pair_serve_wait(&connection->pair);
	if (rc && rc != -ECONNRESET)
		log_limited(&port->log_limit, LOG_LEVEL_WARNING, "NVMe port %s: %s", port->name,
			    err.message);
	hang_up(connection);
}

static void serve_adopted_wait(int fd, void *arg)
{
	struct tcp_connection *connection = arg;

	(void)fd;
	take_over_yield_wait(TAKE_OVER_CONNECTIONS);
	nvmf_pair_serve_wait(&connection->pair);
	hang_up(connection);
}

static struct nvmf_pair *adopt_pair(const struct nvmf_port *fabric, const json_t *state,
				    struct error *err)
{
	struct tcp_port *port = container_of(fabric, struct tcp_port, fabric);
	struct tcp_connection *connection = new_connection(port);

	tcp_adopt(connection, state);
	if (!listener_serve(port->socket, connection->fd, serve_adopted_wait, connection))
		return &connection->pair;
	free(connection);
	error_set(err, -ENOMEM, "there is no memory for another connection");
	return NULL;
}

static void drop_newcomers(void)
{
	const struct newcomer *newcomer;
	struct tcp_port *port;

	list_for_each(port, &ports, link)
		if (port->handshakes.count)
			list_for_each(newcomer, &port->handshakes.newcomers, link)
				shutdown(newcomer->fd, SHUT_RDWR);
}

/* A handshake does not pass. Anybody can begin one, so it gets only a moment to end. */
static int hold_wait(struct take_over_part *part, struct error *err)
{
	uint64_t grace_us = MIN(take_over_time_left_us() / 2, HANDSHAKE_GRACE_US);
	uint64_t until_ticks = env_ticks() + env_ticks_from_us(grace_us);

	(void)part;
	while (handshake_count) {
		if (!take_over_time_left_us())
			return error_set(err, -EAGAIN,
					 "a host's Connect is waiting for a slow disk");
		if (env_ticks() > until_ticks)
			drop_newcomers();
		fiber_sleep_wait(HANDSHAKE_RECHECK_US);
	}
	return 0;
}

/* Above lib/nvmf's part, so that a controller which a handshake makes is held with the others. */
TAKE_OVER_PART(nvme_tcp, .kind = "NVMe/TCP handshakes", .rank = TAKE_OVER_QUEUES,
	       .connections.hold_wait = hold_wait)

static int turn_on(int fd, int level, int option)
{
	return setsockopt(fd, level, option, &(int){1}, sizeof(int));
}

/* Connections inherit the options. TCP's own probes find a dead host that has no keep-alive. */
static int listen_at(struct nvme_ip_address *address, struct error *err)
{
	int fd = nvme_ip_socket(address);

	if (fd >= 0 && !turn_on(fd, SOL_SOCKET, SO_REUSEADDR) &&
	    !turn_on(fd, SOL_SOCKET, SO_KEEPALIVE) && !turn_on(fd, IPPROTO_TCP, TCP_NODELAY) &&
	    (address->any.sa_family != AF_INET6 || !turn_on(fd, IPPROTO_IPV6, IPV6_V6ONLY)) &&
	    !bind(fd, &address->any, address->length) && !listen(fd, SOMAXCONN) &&
	    !nvme_ip_address_of_socket(fd, false, address))
		return fd;

	int rc = error_set(err, -errno, "cannot listen on port %s of %s: %m", address->trsvcid,
			   address->traddr);

	close_fd(&fd);
	return rc;
}

static char *name_of(const struct nvme_ip_address *address)
{
	return string_printf(address->any.sa_family == AF_INET6 ? "[%s]:%s" : "%s:%s",
			     address->traddr, address->trsvcid);
}

static struct tcp_port *open_port(struct nvme_ip_address address, bool is_secure, struct error *err)
{
	static uint16_t last_id;
	AUTO_FREE char *asked_name = name_of(&address);
	int fd = listener_inherited_fd(asked_name);

	if (fd < 0 && (fd = listen_at(&address, err)) < 0)
		return NULL;

	struct tcp_port *port = zalloc(sizeof(*port));

	port->fabric = (struct nvmf_port){.transport = &transport,
					  .trtype = NVME_TRTYPE_TCP,
					  .id = ++last_id,
					  .address = address,
					  .is_secure = is_secure,
					  .limits = settings.limits,
					  .capsule_data_bytes = settings.capsule_data_bytes};
	port->merges_success = settings.merges_success;
	port->name = name_of(&address);

	struct listener_options options = {
		.path = port->name, .serve_wait = serve_wait, .arg = port};

	if (!listener_adopt(fd, &options, &port->socket, err)) {
		list_append(&ports, &port->link);
		return port;
	}
	free(port->name);
	free(port);
	return NULL;
}

static struct tcp_port *join_port(const struct nvmf_subsystem *subsystem,
				  const struct nvme_ip_address *address, bool is_secure,
				  struct error *err)
{
	struct tcp_port *port;

	list_for_each(port, &ports, link) {
		if (!nvme_ip_address_equal(&port->fabric.address, address))
			continue;
		if (nvmf_listener_on(subsystem, &port->fabric))
			error_set(err, -EEXIST, "it listens at %s already", port->name);
		else if (port->fabric.is_secure != is_secure)
			error_set(
				err, -EINVAL,
				"%s is in use %s secure_channel; choose another port for this one",
				port->name, is_secure ? "without" : "with");
		else
			return port;
		return NULL;
	}
	return open_port(*address, is_secure, err);
}

static void leave_port_wait(struct tcp_port *port)
{
	if (--port->listener_count)
		return;
	list_remove(&port->link);
	listener_close_wait(port->socket);
	free(port->name);
	free(port);
}

/* Listeners. */

static int parse_address(const struct nvmf_address *given, struct nvme_ip_address *address,
			 struct error *err)
{
	if (!*given->trsvcid)
		return error_set(err, -EINVAL, "trsvcid must give the port, such as 4420");
	return nvme_ip_address_parse(given->adrfam, given->traddr, given->trsvcid, address, err);
}

static struct nvmf_listener *open_listener(struct nvmf_subsystem *subsystem,
					   const struct nvmf_address *given, bool secure_channel,
					   struct error *err)
{
	struct nvme_ip_address address;
	struct tcp_port *port = parse_address(given, &address, err)
					? NULL
					: join_port(subsystem, &address, secure_channel, err);

	if (!port)
		return NULL;

	struct tcp_listener *listener = zalloc(sizeof(*listener));

	port->listener_count++;
	listener->port = port;
	listener->name = string_printf("%s@%s", nvmf_subsystem_nqn(subsystem), port->name);
	nvmf_listener_init(&listener->base, &transport, subsystem, listener->name);
	listener->base.port = &port->fabric;
	return &listener->base;
}

static void close_wait(struct nvmf_listener *base)
{
	struct tcp_listener *listener = container_of(base, struct tcp_listener, base);

	nvmf_drop_hosts_wait(base);
	nvmf_listener_destroy(base);
	leave_port_wait(listener->port);
	free(listener->name);
	free(listener);
}

static bool is_at(const struct nvmf_listener *listener, const struct nvmf_address *given)
{
	struct nvme_ip_address address;
	struct error err;

	return !parse_address(given, &address, &err) &&
	       nvme_ip_address_equal(&listener->port->address, &address);
}

static json_t *address_of(const struct nvmf_listener *listener)
{
	return nvmf_address_json(listener->port, &listener->port->address);
}

static void save(const struct nvmf_listener *listener, json_t *calls)
{
	nvmf_listener_save(listener, address_of(listener), listener->group.name, NULL, calls);
}

/* The transport. Hosts learn its limits from the controller, so any value can be made to fit. */

static uint32_t clamp(uint32_t value, uint32_t least, uint32_t most)
{
	return MIN(MAX(value, least), most);
}

static void create(const struct nvmf_transport_params *params)
{
	uint32_t transfer = clamp(params->max_io_size, LEAST_TRANSFER, NVMET_MAX_TRANSFER);

	settings.limits = (struct nvmet_limits){
		.queue_count = 1 + clamp(params->max_io_qpairs_per_ctrlr, 1, NVMET_MAX_QUEUES - 1),
		.queue_size = clamp(params->max_queue_depth, 2, NVMET_MAX_QUEUE_SIZE),
		.transfer_bytes = BIT(31 - __builtin_clz(transfer)),
	};
	settings.capsule_data_bytes =
		round_down(MIN(params->in_capsule_data_size, settings.limits.transfer_bytes),
			   NVMF_CAPSULE_UNIT);
	settings.merges_success = params->c2h_success;
}

static json_t *describe(bool for_saving)
{
	json_t *object =
		json_pack("{si si si si sb}", "max_queue_depth", settings.limits.queue_size,
			  "max_io_qpairs_per_ctrlr", settings.limits.queue_count - 1,
			  "in_capsule_data_size", settings.capsule_data_bytes, "max_io_size",
			  settings.limits.transfer_bytes, "c2h_success", settings.merges_success);

	if (!for_saving)
		json_object_update_new(
			object, json_pack("{si sb sb}", "max_aq_depth", NVMF_MAX_ADMIN_QUEUE_SIZE,
					  "dif_insert_or_strip", false, "zcopy", false));
	return object;
}

static struct nvmf_transport transport = {
	.trtype = "TCP",
	.is_fabric = true,
	.create = create,
	.describe = describe,
	.open = open_listener,
	.close_wait = close_wait,
	.is_at = is_at,
	.address = address_of,
	.save = save,
	.adopt_pair = adopt_pair,
};

static CONSTRUCTOR void register_transport(void)
{
	nvmf_transport_register(&transport);
}
